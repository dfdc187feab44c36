"""Peak memory and speed of each --shard mode: 151M parameters with AdamW on 4 workers."""

import argparse
import os
import shutil
import sys
import time
from pathlib import Path

from benchmarks import harness

WORKERS, MODES = 4, ("none", "optimizer", "full")


def launch(mode, steps):
    """Returns the largest rank's peak in GB, the summary, and the seconds that it all took."""
    torchrun, started = [*harness.TORCHRUN[:-1], f"--nproc-per-node={WORKERS}"], time.monotonic()
    flags = ["--recipe", "benchmarks.large_gpt", "--shard", mode, "--name", mode, "--steps", steps]
    harness.run(*torchrun, *harness.TRAIN, *flags, "--keep-checkpoints", 1)
    peak = max(int(Path(f"peak-{rank}").read_text()) for rank in range(WORKERS)) / 1e9
    summary = harness.last_json(Path("runs", mode, "summary.json").read_text().replace("\n", ""))
    return peak, summary, time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    rows, unsharded = [], None
    os.environ["PYTHONPATH"] = str(harness.HERE.parent)
    with harness.scratch():
        for mode in parser.parse_args().modes:
            peak, summary, seconds = launch(mode, 6)
            resumed, last, _ = launch(mode, 7)
            shutil.rmtree("runs")
            unsharded = unsharded or peak
            speed, loss = summary["samples_per_second"], last["val_loss"]
            shown = f"{peak:.2f} ({peak / unsharded:.2f})", f"{resumed:.2f}", f"{speed:.2f}"
            rows.append((mode, *shown, f"{seconds:.0f}", f"{loss:.6f}"))
            print(*rows[-1], file=sys.stderr, flush=True)
    header = "--shard", "peak, GB", "resuming, GB", "samples/s", "launch, s", "loss after 7 steps"
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
