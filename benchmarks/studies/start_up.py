"""The seconds of a whole command that takes 5 steps of mnist-mlp on two workers."""

import sys
import time

from benchmarks import harness, turns
from benchmarks.job import Job


def measure(args):
    job = Job("mnist-mlp", str(args.data), batch_size=16, steps=5, turn=5)
    ours = (
        "--recipe",
        job.workload,
        "--data",
        job.data,
        "--num-workers",
        2,
        "--max-steps",
        job.steps,
    )
    commands = {
        "stock Ray Train": ["-m", "benchmarks.contenders.with_ray_train"],
        "ray_ddp": [*harness.TRAIN, *ours],
    }
    seconds = {name: [] for name in commands}
    for _ in range(args.launches):
        for name, command in commands.items():
            began = time.perf_counter()
            harness.run(sys.executable, *command, **job.variables())
            seconds[name].append(time.perf_counter() - began)
    rows = [(name, harness.spread(each, ".1f")) for name, each in seconds.items()]
    harness.print_table(("Start-up", "Seconds"), rows)
    middle, low, high = turns.interval([b / a for a, b in zip(*seconds.values(), strict=True)])
    print(f"\nThat is {middle:.2f} ({low:.2f} to {high:.2f}) of stock Ray Train's time.")
