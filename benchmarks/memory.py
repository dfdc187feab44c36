"""Memory of a run: copies of the data set, growth against steps, and a large model's saves."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks import harness


def peaks(data, workers, epochs):
    """MB of the training images in memory over all ranks, and of the largest rank."""
    command = [*harness.TORCHRUN[:-1], f"--nproc-per-node={workers}", *harness.TRAIN]
    command += ["--recipe", "mnist-mlp", "--data", str(data), "--batch-size", "60"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    images = largest = 0
    with subprocess.Popen([*command, "--epochs", str(epochs)], **quiet) as launcher:
        while launcher.poll() is None:
            time.sleep(0.5)
            with contextlib.suppress(psutil.Error):
                ranks = psutil.Process(launcher.pid).children()
                maps = [m for rank in ranks for m in rank.memory_maps() if "train-images" in m.path]
                images = max(images, sum(m.pss for m in maps))
                largest = max([largest, *(rank.memory_info().rss for rank in ranks)])
    if launcher.returncode:
        sys.exit(f"{command} failed")
    return workers, 1000 * epochs, f"{images / 1e6:.0f}", f"{largest / 1e6:.0f}"


def large_model_peaks(workers):
    """GB of each rank in a launch that saves twice, and in one that resumes and saves again."""
    program = [*harness.TORCHRUN[:-1], f"--nproc-per-node={workers}", *harness.TRAIN]
    flags = ["--recipe", harness.HERE / "large_model.py", "--name", f"large-{workers}"]
    row = [workers]
    for epochs in (2, 3):
        harness.run(*program, *flags, "--epochs", epochs, "--keep-checkpoints", 1)
        found = (int(Path(f"peak-{rank}").read_text()) for rank in range(workers))
        row.append(", ".join(f"{peak / 1e9:.2f}" for peak in found))
    return row


def main():
    parser = harness.parser_for(__doc__)
    parser.add_argument("--only-large", action="store_true", help="only the large model")
    given = parser.parse_args()
    with harness.scratch():
        if not given.only_large:
            rows = [peaks(given.data, *each) for each in ((2, 1), (4, 1), (2, 10))]
            header = ("workers", "steps", "47 MB of images, MB", "largest rank, MB")
            harness.print_table(header, rows)
        rows = [large_model_peaks(workers) for workers in (1, 2)]
        harness.print_table(("workers", "saving, GB a rank", "resuming, GB a rank"), rows)


if __name__ == "__main__":
    main()
