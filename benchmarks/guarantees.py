"""What --reproducible costs a run, and what being ready for a rescue costs a step."""

import itertools
import json
import os
import statistics
import sys
import time

from benchmarks import harness

STEPS = {"mnist-mlp": 2500, "mnist-cnn": 250, "cifar10-vgg11": 8}
BLOCK = 10  # steps with the rescue, then as many without, since the machine's speed drifts


def rescue_cost(recipe, data):
    """Returns the median, over pairs of blocks, of the time with the rescue over that without."""
    import ray_ddp
    from ray_ddp.loop.rollback import Rollback

    begin, times = Rollback.begin, []

    def begin_or_not(rollback, hooks, updates):
        block, within = divmod(rollback._run.step, BLOCK)
        if updates and not within:
            times.append(time.perf_counter())
        rollback._engine._passes.pools_metrics = is_on = block % 4 in (0, 3)
        if is_on:
            begin(rollback, hooks, updates)

    Rollback.begin = begin_or_not
    steps = 7500
    ray_ddp.fit(recipe, data=data, steps=steps, eval_every=steps, log_every=BLOCK)
    Rollback.begin = begin
    seconds = [after - before for before, after in itertools.pairwise(times)]
    fours = (seconds[n : n + 4] for n in range(4, len(seconds) - 3, 4))
    return statistics.median((a + d) / (b + c) for a, b, c, d in fours)


def speeds(recipe, data, rounds):
    import ray_ddp

    found = {False: [], True: []}
    for number in range(rounds):
        for flag in (False, True)[:: 1 if number % 2 else -1]:
            result = ray_ddp.fit(recipe, data=data, max_steps=STEPS[recipe], reproducible=flag)
            found[flag].append(result.samples_per_second)
    return found[False], found[True]


def as_rank(what, recipe, data, rounds):
    result = rescue_cost(recipe, data) if what == "rescue" else speeds(recipe, data, int(rounds))
    if os.environ["RANK"] == "0":
        print(json.dumps({"result": result}))


def main():
    parser = harness.parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--only", choices=("rescue", "reproducible"))
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = str(harness.HERE.parent)

    def measure(what, recipe, data, workers=2):
        torchrun = [*harness.TORCHRUN[:-1], f"--nproc-per-node={workers}"]
        output = harness.run(*torchrun, __file__, what, recipe, data, args.rounds)
        return harness.last_json(output)["result"]

    with harness.scratch() as folder:
        if args.only != "reproducible":
            names = ("mnist-mlp", "mnist-cnn")
            rows = [(name, f"{measure('rescue', name, args.data) - 1:.1%}") for name in names]
            harness.print_table(("recipe", "the rescue adds to a step"), rows)
        if args.only != "rescue":
            rows, cifar = [], harness.cifar_slice(args.data, folder, 2560, 100)
            for name, data, workers in [
                ("mnist-cnn", args.data, 2),
                ("cifar10-vgg11", cifar, 2),
                ("mnist-cnn", args.data, 1),
            ]:
                usual, same = measure("reproducible", name, data, workers)
                cost = statistics.median(a / b for a, b in zip(usual, same, strict=True)) - 1
                rows.append((name, workers, *map(harness.spread, (usual, same)), f"{cost:.0%}"))
            header = ("recipe", "workers", "samples/s", "with --reproducible", "added time")
            harness.print_table(header, rows)


if __name__ == "__main__":
    as_rank(*sys.argv[1:]) if "RANK" in os.environ else main()
