"""Memory of a run: copies of the data set against workers, and growth against steps."""

import contextlib
import subprocess
import sys
import time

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


def main():
    data = harness.parser_for(__doc__).parse_args().data
    with harness.scratch():
        rows = [peaks(data, workers, epochs) for workers, epochs in ((2, 1), (4, 1), (2, 10))]
    harness.print_table(("workers", "steps", "47 MB of images, MB", "largest rank, MB"), rows)


if __name__ == "__main__":
    main()
