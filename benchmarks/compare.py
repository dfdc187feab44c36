"""Samples a second on two workers, against the other ways to train. Contenders alternate."""

import collections
import statistics
import sys
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import HERE, TORCHRUN, last_json, print_table, run, spread, train

STEPS = {"mnist-mlp": 1200, "mnist-cnn": 500, "cifar10-vgg11": 11}
OURS, LIMIT = "ray_ddp", "ray_ddp, no communication"
PLAIN = ("plain DDP", "plain DDP, 1 loader worker")
DATA_ONLY, WITH_COMPUTE = "ray_ddp, --sync ddp, untuned", "ray_ddp, --sync ddp"
ACCURACY_MARGIN = 0.03


def contenders(workload, data, steps, gpu):
    theirs = [workload, data, "--steps", steps, *gpu]
    ours = ["--max-steps", steps, *gpu]
    if workload == "cifar10-vgg11":
        ours += ["--data", data / "cifar10-jpeg", "--batch-size", 128]
    else:
        ours += ["--data", data]
    recipe, untuned = (
        ["--recipe", spec] for spec in (workload, f"{HERE}/untuned.py:{workload.replace('-', '_')}")
    )

    def script(name, *more, program=TORCHRUN):
        return lambda: last_json(run(*program, HERE / name, *theirs, *more))

    return {
        PLAIN[0]: script("plain_ddp.py", "--evaluate"),
        OURS: lambda: train(*recipe, *ours, "--num-workers", 2),
        LIMIT: lambda: train(*recipe, *ours, "--num-workers", 2, "--sync", "none"),
        PLAIN[1]: script("plain_ddp.py", "--loader-workers", 1),
        "stock Ray Train": script("plain_ray.py", program=[sys.executable]),
        "Lightning": script("with_lightning.py"),
        "Accelerate": script("with_accelerate.py"),
        DATA_ONLY: lambda: train(*untuned, *ours, "--sync", "ddp", program=TORCHRUN),
        WITH_COMPUTE: lambda: train(*recipe, *ours, "--sync", "ddp", program=TORCHRUN),
    }


def report(workload, results):
    rates = {name: [r["samples_per_second"] for r in each] for name, each in results.items()}
    median = {name: statistics.median(values) for name, values in rates.items()}
    plain = max(median[name] for name in PLAIN)
    rows = [(name, spread(rates[name]), f"{median[name] / plain:.2f}x") for name in rates]
    print_table((workload, "samples/s", "over plain DDP"), rows)
    print(
        f"\nGains: data {median[DATA_ONLY] / plain:.2f}x, "
        f"compute {median[WITH_COMPUTE] / median[DATA_ONLY]:.2f}x, "
        f"sync {median[OURS] / median[WITH_COMPUTE]:.2f}x; "
        f"{median[OURS] / median[LIMIT]:.0%} of the limit."
    )
    for name in (OURS, LIMIT):
        split = {
            p: statistics.median(r[f"{p}_ms"] for r in results[name])
            for p in ("data", "compute", "sync")
        }
        print(f"{name}, ms a step: " + ", ".join(f"{part} {ms:.2f}" for part, ms in split.items()))
    ours, theirs = results[OURS][0]["val_accuracy"], results[PLAIN[0]][0]["accuracy"]
    print(f"Accuracy after these steps: {ours:.2%}; plain DDP {theirs:.2%}.", flush=True)
    # A few steps of VGG11 leave both near chance.
    return rates, workload == "cifar10-vgg11" or ours > theirs - ACCURACY_MARGIN


def start_up(data, rounds, gpu):
    commands = {
        "stock Ray Train": lambda: run(
            sys.executable, HERE / "plain_ray.py", "mnist-mlp", data, "--steps", 5, *gpu
        ),
        OURS: lambda: train(
            "--recipe", "mnist-mlp", "--data", data, "--num-workers", 2, "--max-steps", 5, *gpu
        ),
    }
    seconds = collections.defaultdict(list)
    for _ in range(rounds):
        for name, command in commands.items():
            began = time.perf_counter()
            command()
            seconds[name].append(time.perf_counter() - began)
    print_table(
        ("whole command, 5 steps", "seconds"), [(n, spread(s, ".1f")) for n, s in seconds.items()]
    )
    stock, ours = map(statistics.median, seconds.values())
    print(f"\n{ours / stock:.2f} of stock Ray Train's time.", flush=True)


def draw(rates, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1.5 + 3.2 * len(rates), 3), layout="constrained")
    panels = figure.subplots(1, len(rates), sharey=True, squeeze=False)[0]
    names = [*PLAIN, "stock Ray Train", "Lightning", "Accelerate", OURS, LIMIT][::-1]
    colours = [{OURS: "#2166ac", LIMIT: "#b7d0ea"}.get(name, "#999999") for name in names]
    for panel, (workload, values) in zip(panels, rates.items(), strict=True):
        middle = [statistics.median(values[name]) for name in names]
        ranges = [
            (m - min(values[n]), max(values[n]) - m) for n, m in zip(names, middle, strict=True)
        ]
        bars = panel.barh(names, middle, xerr=list(zip(*ranges, strict=True)), color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set(title=workload, xlabel="samples/s (median and range)", xmargin=0.25)
    figure.savefig(file, dpi=110)


def main():
    parser = harness.parser_for(__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=[*STEPS, "start-up"], default=[*STEPS, "start-up"]
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--use-gpu", dest="gpu", action="store_const", const=["--use-gpu"], default=[]
    )
    parser.add_argument("--chart", type=lambda text: Path(text).absolute(), default="speed.png")
    args = parser.parse_args()
    rates, accurate = {}, {}
    with harness.scratch() as folder:
        for workload in (name for name in args.only if name in STEPS):
            data, steps = args.data, STEPS[workload]
            if workload == "cifar10-vgg11":
                steps *= 10 if args.gpu else 1
                # Only as many as the steps need: a yardstick decodes them all at each start.
                data = harness.cifar_slice(data, folder / "slice", 140 * steps, 200).parent
            runners = contenders(workload, data, steps, args.gpu)
            results = harness.alternate(workload, runners, args.rounds)
            rates[workload], accurate[workload] = report(workload, results)
            draw(rates, args.chart)
        if "start-up" in args.only:
            start_up(args.data, args.rounds, args.gpu)
    if not all(accurate.values()):
        sys.exit(f"Accuracy fell behind plain DDP's: {accurate}")


if __name__ == "__main__":
    main()
