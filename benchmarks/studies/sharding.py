"""Peak memory and speed of each --shard mode: a GPT of 151M parameters with AdamW on 4 workers.

Memory is the largest rank's peak resident size, of which about 0.6 GB is libraries. Under
`optimizer`, that peak is rank 0's during the check, which copies the weights and the gradients.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.job import Job
from benchmarks.workloads import gpt

WORKERS, MODES = 4, ("none", "optimizer", "full")
SIZES = {"symbols": 24_000, "context": 64, "width": 1024, "heads": 16, "layers": 10}


def launch(mode, steps):
    """Returns the largest rank's peak in GB, and the summary."""
    job = Job("gpt-from-config", str(Path.cwd()), 2 * WORKERS, steps, turn=1)
    flags = "--shard", mode, "--name", mode, "--keep-checkpoints", 1
    command = map(str, [*harness.torchrun(WORKERS), *harness.recipe("ported", job), *flags])
    with open("log", "w") as log:
        process = subprocess.Popen(
            command, env=os.environ | job.variables(), stdout=log, stderr=log
        )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"--shard {mode} failed:\n{Path('log').read_text()}")
    return usage.ru_maxrss * 1024 / 1e9, harness.result_of("")


def measure(_args):
    gpt.write_config(Path(), (64, 8), **SIZES)
    rows = []
    for mode in MODES:
        (peak, summary), (resumed, last) = launch(mode, 6), launch(mode, 7)
        shutil.rmtree("runs")
        figures = peak, resumed, summary["samples_per_second"]
        rows.append((f"`{mode}`", *(f"{each:.2f}" for each in figures), f"{last['val_loss']:.5f}"))
    header = "`--shard`", "Peak, GB", "Resuming, GB", "Samples/s", "Loss after 7 steps"
    harness.print_table(header, rows)
