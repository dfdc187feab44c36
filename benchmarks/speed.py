"""Samples a second on two CPU workers, against the other ways to train each workload.

It fails if ray_ddp's validation loss is not the plain script's.
"""

import functools
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness, limit, turns
from benchmarks.harness import script
from benchmarks.job import Job
from benchmarks.workloads import WORKLOADS, chat, images

PLAIN, OURS = "plain DDP", "ray_ddp"


class Race(NamedTuple):
    turn: int  # steps
    turns: int  # that are timed
    at_once: int  # contenders that fit in 24 GB together
    tolerance: float | None  # of the loss, relative. Dropout and augmentation draw other numbers.


RACES = {
    "chat": Race(1, 3, 1, 1e-4),
    "text": Race(2, 8, 5, 0.05),
    "gpt": Race(8, 16, 6, 1e-4),
    "mnist-cnn": Race(60, 14, 6, 0.15),
    "mnist-mlp": Race(250, 12, 5, 1e-3),
    "cifar10-vgg11": Race(1, 10, 5, None),  # which is still at chance
}
WITHOUT_DROPOUT = Race(1, 3, 5, 1e-5)


def contenders(job):
    def ours(name, *flags):
        return [sys.executable, *harness.recipe(name, job), "--num-workers", 2, *flags]

    own_loop = [sys.executable, *harness.TRAIN, "--num-workers", 2]
    own_loop += ["--script", harness.HERE / "contenders/own_loop.py", "--"]
    own_loops = {
        f"{OURS}, own loop": own_loop,
        f"{OURS}, own loop with `run.backward`": [*own_loop, "backward"],
    }
    ported = {f"{OURS}, ported as it is": ours("ported")}
    as_plain = "--schedule", "constant", "--warmup-steps", 0, "--generate-samples", 0
    return {PLAIN: script("ddp")} | {
        "chat": {
            "TRL": script("with_trainer", "padded"),
            **ported,
            f"{OURS}, `--recipe sft`": ours("built_in", "--model", chat.MODEL, *as_plain),
            "TRL with `padding_free`": script("with_trainer", "padding_free"),
        },
        "text": {
            "Trainer": script("with_trainer", "random"),
            "Trainer with `batch_rebalance`": script("with_trainer", "batch_rebalance"),
            **ported,
            f"{OURS} with `length`": ours("by_length"),
        },
        "text-without-dropout": ported,
        "gpt": {"tuned DDP": script("ddp", "tuned"), **ported, **own_loops},
        "mnist-cnn": {
            "Accelerate": script("with_accelerate"),
            "Lightning": script("with_lightning"),
            **ported,
            f"{OURS}, built in": ours("built_in"),
            f"{OURS}, built in, `--reproducible`": ours("built_in", "--reproducible"),
            **own_loops,
            "stock Ray Train": [sys.executable, "-m", "benchmarks.contenders.with_ray_train"],
        },
        "mnist-mlp": {
            OURS: ours("built_in"),
            f"{OURS}, `--compile`": ours("built_in", "--compile"),
        },
        "cifar10-vgg11": {
            OURS: ours("built_in"),
            f"{OURS}, `--micro-batch-size 64`": ours("built_in", "--micro-batch-size", 64),
        },
    }[job.workload]


@functools.cache
def best_rate():
    rates = harness.result_of(harness.run(*harness.torchrun(), "-m", limit.__name__))
    rows = [(name, f"{rate / 1e9:.0f}") for name, rate in rates.items()]
    harness.print_table(("Matrix products", "GFLOP/s on both cores"), rows)
    return max(rates.values())


def report(job, timed):
    # Which products `chat` needs depends on its labels, and on which rows share a pass.
    most = job.workload != "chat" and best_rate() / limit.operations(job.work())
    rows = []
    for name, launches in timed.items():
        rate, results = turns.rate(launches, job), [each.result for each in launches]
        rows.append(
            (
                name,
                f"{rate:,.{(rate < 100) + (rate < 10)}f}",
                turns.gain(launches) if name != PLAIN else "",
                f"{rate / most:.0%}" if most else "",
                f"{results[0]['val_loss']:.5f}",
                f"{statistics.median(each.peak for each in launches) / 1e9:.1f}",
            )
        )
    header = "Samples/s", "Over plain DDP", "Of the limit", "Validation loss", "GB"
    harness.print_table((f"`{job.workload}`", *header), rows)


def other_losses(timed, tolerance):
    plain = timed[PLAIN][0].result["val_loss"]
    return [
        f"{name} ends at a loss of {each.result['val_loss']}, not {plain}"
        for name, launches in timed.items()
        for each in launches
        if name.startswith(OURS)
        and tolerance
        and not abs(each.result["val_loss"] / plain - 1) <= tolerance
    ]


def timed_race(workload, race, data, launches, only):
    size, steps = WORKLOADS[workload](data).batch_size, race.turn * (1 + race.turns)
    job = Job(workload, str(data), size, steps, race.turn)
    chosen = {n: each for n, each in contenders(job).items() if n == PLAIN or only in n}
    return job, turns.race(chosen, job, launches, race.at_once)


def measure(workload, args):
    race, data = RACES[workload], args.data
    if workload == "cifar10-vgg11":  # the yardstick decodes all images at each start
        data = images.cifar_slice(data, Path("vgg").absolute(), 140 * (1 + race.turns), 200).parent
    elif workload == "chat":
        data = chat.write_chats(data, Path("chats").absolute())
    job, timed = timed_race(workload, race, data, args.launches, args.only)
    report(job, timed)
    wrong = other_losses(timed, race.tolerance)
    if workload == "text":
        _, timed = timed_race("text-without-dropout", WITHOUT_DROPOUT, data, 1, OURS)
        losses = [(name, f"{each[0].result['val_loss']:.7f}") for name, each in timed.items()]
        harness.print_table(("`text`, 4 steps without dropout", "Validation loss"), losses)
        wrong += other_losses(timed, WITHOUT_DROPOUT.tolerance)
    if wrong:
        sys.exit("\n".join(wrong))
