"""The seconds of a whole command that takes 5 steps of mnist-mlp on two workers."""

import sys
import time
from statistics import fmean

from benchmarks import harness, turns
from benchmarks.job import Job


def measure(args):
    job = Job("mnist-mlp", str(args.data), batch_size=16, steps=5, turn=5)
    ours = "--recipe", job.workload, "--data", job.data, "--max-steps", job.steps
    commands = {
        "stock Ray Train": ["-m", "benchmarks.contenders.with_ray_train"],
        "ray_ddp": [*harness.TRAIN, *ours, "--num-workers", 2],
    }
    seconds = {name: [] for name in commands}
    for _ in range(args.launches):
        for name, command in commands.items():
            began = time.perf_counter()
            harness.run(sys.executable, *command, **job.variables())
            seconds[name].append(time.perf_counter() - began)
    stock, own = seconds.values()
    rows = [
        (name, f"{fmean(each):.1f}", turns.ratio(own, stock) if each is own else "")
        for name, each in seconds.items()
    ]
    harness.print_table(("Start-up", "Seconds", "Of stock Ray Train's time"), rows)
