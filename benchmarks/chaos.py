"""Kills the processes of a --reproducible run on Ray at seeded places, then compares the bits."""

import argparse
import collections
import random
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import harness
from tests import runs, troubled
from tests.processes import wait_for

KINDS = (*troubled.PLACES, "save", "rescue", "driver")
EPOCH = 10  # steps
ORDERS = Path("orders")


def place_orders(kind, step, workers, chance):
    """Returns how many processes will die."""
    last_of_epoch = step - step % EPOCH + EPOCH - 1
    rank = chance.randrange(workers)
    if kind == "rescue":  # the rank that is chosen to save dies as it writes
        step = last_of_epoch - chance.randrange(3)  # well after the last save
        troubled.order(f"forward-{rank}-{step}", f"killsave-{int(rank == 0)}-{step}")
        return 2
    if kind == "save":
        troubled.order(f"killsave-0-{last_of_epoch}")
    elif kind == "driver":
        troubled.order(f"driver-0-{step}")
    else:
        troubled.order(f"{kind}-{rank}-{last_of_epoch if kind == 'evaluation' else step}")
    return 1


def deaths():
    return [float(line) for line in (ORDERS / "died").read_text().split()]


def costs(kills):
    """Yields each kill's kind, the steps that were begun again, and the seconds without a step."""
    begun = troubled.steps_begun()
    restarts = [n for n in range(1, len(begun)) if begun[n].pid != begun[n - 1].pid]
    for (kind, died_at), number in zip(kills, restarts, strict=True):
        yield kind, begun[number - 1].step + 1 - begun[number].step, begun[number].at - died_at


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance, kills, counts = random.Random(args.seed), [], []
    with harness.scratch(), open("output.log", "w") as log:

        def command(name, workers):
            flags = ["--recipe", f"{troubled.FILE}:exposed", "--num-workers", workers]
            flags += ["--epochs", 3 * args.kills + 3, "--clip-grad-norm", 1, "--log-every", 3]
            flags += ["--reproducible", "--max-failures", -1]
            return [sys.executable, *harness.TRAIN, *map(str, troubled.flags(name, *flags))]

        harness.run(*command("calm", 1))
        troubled.order("steps", "died")
        driver, step, kinds = None, 0, []
        while len(deaths()) < args.kills:
            if driver is None:
                counts.append([3, 2, 4, 1][len(counts) % 4])
            # One worker leaves no survivor and has no reduction, so it gets only a short turn.
            kinds = kinds or [*chance.sample(KINDS[:-1], len(KINDS) - 1), "driver"]
            if driver is None and counts[-1] == 1:
                kinds = ["forward", "driver"]
            kind, before = kinds.pop(0), len(deaths())
            expected = before + place_orders(kind, step + chance.randint(4, 15), counts[-1], chance)
            if driver is None:
                driver = subprocess.Popen(command("chaos", counts[-1]), stdout=log, stderr=log)
                (ORDERS / "driver").write_text(str(driver.pid))
            wait_for(lambda: len(deaths()) == expected or driver.poll() is not None)  # noqa: B023
            if len(deaths()) < expected:
                sys.exit(f"The run ended before a kill in {kind}:\n{Path(log.name).read_text()}")
            lone = counts[-1] == 1 or (kind == "rescue" and counts[-1] == 2)
            kills.append(
                (kind + (", no survivor" if lone and kind != "driver" else ""), deaths()[before])
            )
            print(f"kill {expected}: {kills[-1][0]}, of {counts[-1]} workers", flush=True)
            time.sleep(1)  # for the survivors' last steps, and far less than a restart takes
            step = max(each.step for each in troubled.steps_begun())
            if kind == "driver":
                driver.wait()
                driver = None
        if driver is None:
            driver = subprocess.Popen(command("chaos", 2), stdout=log, stderr=log)
        if driver.wait():
            sys.exit(f"The run failed:\n{Path(log.name).read_text()}")
        by_kind = collections.defaultdict(list)
        for kind, *cost in costs(kills):
            by_kind[kind].append(cost)
        rows = []
        for kind, each in sorted(by_kind.items()):
            steps, seconds = zip(*each, strict=True)
            rows.append((kind, len(each), harness.spread(steps), harness.spread(seconds, ".1f")))
        harness.print_table(("Killed in", "Times", "Steps repeated", "Seconds lost"), rows)
        runs.assert_same_run("chaos", "calm")
        print(
            f"\nAfter {len(deaths())} kills on {', '.join(map(str, counts))} workers, the weights,"
        )
        print("buffers and logged rows equal those of an unbroken run on one worker, bit for bit.")


if __name__ == "__main__":
    main()
