"""The share of the time that is training, when a worker is killed at a fixed interval.

That share is the steps gained, at the contender's own unbroken pace, over the time. torchft is
included if it is installed, and needs opentelemetry-sdk==1.39.1.
"""

import importlib.util
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks import harness
from benchmarks.contenders.restarted import STEPS, begun
from tests.processes import is_gone, map_tree, wait_for

PROGRAM = harness.HERE / "contenders/restarted.py"
KILLS, INTERVAL, CALM_SECONDS = 4, 15, 10
CONTENDERS = {
    "ray_ddp": [*harness.TRAIN, "--recipe", PROGRAM, "--num-workers", 2, "--max-failures", -1],
    "stock Ray Train": [PROGRAM, "stock"],
    "Ray Train with torchft": [PROGRAM, "torchft"],
}


def kill(rank):
    """Returns when, or None while that rank has no process that has begun a step."""
    own = [each for each in begun() if each.rank == rank]
    if not psutil.pid_exists(own[-1].pid):
        return None
    os.kill(own[-1].pid, signal.SIGKILL)
    return time.time()


def under_kills(command, kills):
    """Returns the pace, the kills, the share of training, and what each kill cost."""
    STEPS.write_text("")
    with open("output.log", "w") as log:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log)
    try:
        wait_for(lambda: len({each.rank for each in begun()}) == 2 or process.poll() is not None)
        time.sleep(CALM_SECONDS)
        began, killed = time.time(), []
        for number, rank in zip(range(1, kills + 1), itertools.cycle([1, 0])):
            if process.poll() is not None:
                sys.exit(f"{command} has ended:\n{Path('output.log').read_text()}")
            killed += filter(None, [kill(rank)])
            time.sleep(max(0, began + number * INTERVAL - time.time()))
        steps = begun()
    finally:
        processes = map_tree(psutil.Process.kill, process.pid)
        process.wait()
        wait_for(lambda: all(map(is_gone, processes)))
    calm = [each for each in steps if each.rank == 0 and began - CALM_SECONDS / 2 < each.at < began]
    pace = (calm[-1].at - calm[0].at) / (calm[-1].step - calm[0].step)
    share = (max(each.step for each in steps) - calm[-1].step) * pace / (kills * INTERVAL)
    lost = []
    for at in killed:
        reached = max(each.step for each in steps if each.at < at)
        further = [[s.at for s in steps if s.rank == r and s.step > reached + 1] for r in (0, 1)]
        lost += [max(each[0] for each in further) - at] if all(further) else []
    return pace, len(killed), share, lost


def measure(args):
    rows = []
    for name in (name for name in CONTENDERS if args.only in name):
        if "torchft" in name and not importlib.util.find_spec("torchft"):
            print("torchft is not installed, and is left out.")
            continue
        pace, kills, share, lost = under_kills(CONTENDERS[name], args.kills or KILLS)
        seconds = harness.spread(lost, ".1f") if lost else "no further step"
        rows.append((name, f"{1000 * pace:.0f}", kills, seconds, f"{share:.0%}"))
        print(*rows[-1], sep=", ", file=sys.stderr, flush=True)
    harness.print_table(("", "ms a step", "Kills", "Seconds lost", "Training"), rows)
