"""Kills the processes of runs on Ray at seeded places, then compares the bits."""

import collections
import contextlib
import itertools
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness
from tests import runs, troubled

KILLS, EPOCH = 200, 10  # steps an epoch
ORDERS = Path("orders")
SCRIPT = Path(troubled.FILE).with_name("troubled_script.py")


class Kind(NamedTuple):
    share: float  # of the kills
    flags: list[str]
    workers: list[int]  # of each launch. The driver is killed between them.
    places: tuple[str, ...]


# Only --reproducible keeps the bits on other workers.
ANYWHERE = ("forward", "backward", "evaluation", "save", "start")
KINDS = {
    "plain": Kind(
        0.55, ["--reproducible"], [3, 2, 4, 1, 2], (*ANYWHERE, "reduction", "update", "rescue")
    ),
    "--shard optimizer": Kind(0.15, ["--reproducible", "--shard", "optimizer"], [3, 2], ANYWHERE),
    "--shard full": Kind(0.15, ["--shard", "full"], [2], ANYWHERE),
    "own loop": Kind(0.15, [], [2], (*ANYWHERE, "update")),
}


def place_orders(place, epoch, workers, chance):
    """Returns how many processes will die."""
    last, rank = EPOCH * epoch + EPOCH - 1, chance.randrange(workers)
    step = last - chance.randrange(EPOCH - 1)
    if place == "rescue":  # the rank that is chosen to save dies as it writes
        step = last - chance.randrange(3)  # well after the last save
        orders = [f"forward-{rank}-{step}", f"killsave-{int(rank == 0)}-{step}"]
    elif place == "start":  # a rank of the next attempt dies as it loads its data
        orders = [f"forward-{rank}-{step}", f"start-{chance.randrange(workers)}-{step}"]
    elif place == "save":
        orders = [f"killsave-0-{last}"]
    else:
        orders = [f"{place}-{rank}-{last if place == 'evaluation' else step}"]
    troubled.order(*orders)
    return len(orders)


def plan(kind, kills, chance):
    """Orders trouble in every other epoch. Returns the number of epochs, and that of the kills."""
    epochs, ordered = itertools.count(1, 2), 0
    places = itertools.cycle(chance.sample(kind.places, len(kind.places)))
    crowded = sum(workers > 1 for workers in kind.workers)
    for launch, workers in enumerate(kind.workers, 1):
        if workers == 1:  # which leaves no survivor and has no sum, so it gets only a short turn
            ordered += place_orders("forward", next(epochs), workers, chance)
        while workers > 1 and ordered < kills * min(launch, crowded) / crowded:
            ordered += place_orders(next(places), next(epochs), workers, chance)
        if launch < len(kind.workers):
            troubled.order(f"driver-0-{EPOCH * next(epochs) + chance.randrange(EPOCH)}")
            ordered += 1
    return next(epochs) + 1, ordered


def command(title, name, workers, epochs):
    flags = ["--name", name, "--num-workers", workers, "--max-failures", -1, "--log-every", 3]
    if title == "own loop":
        flags += ["--script", SCRIPT, "--", ORDERS.absolute(), epochs]
    else:
        recipe = "shardable" if "--shard" in title else "exposed"
        flags += ["--recipe", f"{troubled.FILE}:{recipe}", "--data", ORDERS.absolute()]
        flags += ["--epochs", epochs, "--clip-grad-norm", 1, *KINDS[title].flags]
    return [sys.executable, *harness.TRAIN, *map(str, flags)]


def costs():
    """Yields where each recovery's kills fell, the steps begun again, and the seconds lost."""
    lines = [line.partition(" ") for line in (ORDERS / "died").read_text().splitlines()]
    deaths = [(float(at), place) for at, _, place in lines]
    for before, after in itertools.pairwise(troubled.steps_begun()):
        if before.attempt != after.attempt:
            own = [each for each in deaths if each[0] < after.at]
            del deaths[: len(own)]
            places = ", then ".join(place for _, place in own)
            yield places, before.step + 1 - after.step, after.at - own[0][0]


def survive(title, kills, chance):
    """Returns the number of kills and the rows of the table. Exits unless the bits are right."""
    kind = KINDS[title]
    epochs, ordered = plan(kind, kills, chance)
    troubled.order("steps", "died")
    for launch, workers in enumerate(kind.workers, 1):
        print(f"{title}: launch {launch}, on {workers} workers", file=sys.stderr, flush=True)
        with open("output.log", "a") as log:
            driver = subprocess.Popen(
                command(title, "chaos", workers, epochs), stdout=log, stderr=log
            )
        (ORDERS / "driver").write_text(str(driver.pid))
        if driver.wait() != (-9 if launch < len(kind.workers) else 0):
            sys.exit(f"{title} has failed:\n{Path('output.log').read_text()}")
    deaths = len((ORDERS / "died").read_text().splitlines())
    if deaths != ordered:
        sys.exit(f"{title}: {deaths} of {ordered} kills came. Left: {sorted(ORDERS.glob('*-*'))}")
    by_place = collections.defaultdict(list)
    for place, *cost in costs():
        by_place[place].append(cost)
    calm_workers = 1 if "--reproducible" in kind.flags else kind.workers[0]
    harness.run(*command(title, "calm", calm_workers, epochs))
    runs.assert_same_run("chaos", "calm")
    rows = []
    for place, each in sorted(by_place.items()):
        steps, seconds = zip(*each, strict=True)
        rows.append(
            (title, place, len(each), harness.spread(steps), harness.spread(seconds, ".1f"))
        )
    return deaths, rows


def measure(args):
    chance, kills, rows, began = random.Random(args.seed), 0, [], time.monotonic()
    for number, title in enumerate(title for title in KINDS if args.only in title):
        Path(str(number)).mkdir()
        with contextlib.chdir(str(number)):
            found = survive(title, (args.kills or KILLS) * KINDS[title].share, chance)
        kills, rows = kills + found[0], rows + found[1]
    harness.print_table(("Run", "Killed in", "Times", "Steps repeated", "Seconds lost"), rows)
    print(f"\nAfter {kills} kills in {(time.monotonic() - began) / 60:.1f} minutes, the weights,")
    print("buffers and logged rows equal those of unbroken runs, bit for bit.")
