"""Times contenders that take turns, so that a machine's drift falls on all of them alike.

Between its turns all of a contender's processes are stopped, also Ray's.
"""

import contextlib
import dataclasses
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import psutil
from scipy import stats

from benchmarks import harness
from tests.processes import map_tree

RANKS, POLL_SECONDS = 2, 0.5
SETTLE_SECONDS = 0.1  # for the timers that have come due in a launcher's processes while they stood


class Timed(NamedTuple):
    """One launch of a contender."""

    seconds: float  # of all turns but the first
    yardstick: float  # the same of the yardstick that it took turns with
    peak: int  # bytes of private memory, of all its processes
    result: dict


class Launch:
    """A contender's processes. Their ranks call a `Stopwatch`."""

    def __init__(self, command, job):
        self.folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
        self.lines, self.ranks, self.seconds, self.peak = [], set(), 0.0, 0
        self.listener = socket.create_server(str(self.folder / "turns"), family=socket.AF_UNIX)
        variables = dataclasses.replace(job, runner=self.listener.getsockname()).variables()
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                env=os.environ | variables | {"RAY_DDP_CACHE": str(self.folder / "cache")},
                stdout=log,
                stderr=log,
            )

    def warm_up(self):
        self.lines = [self._wait(self.listener, socket.socket.accept)[0] for _ in range(RANKS)]
        self._await_ranks()
        self._stop()

    def take_turn(self):
        began = self._go_on()
        self._await_ranks()
        self.seconds += time.perf_counter() - began
        self._stop()

    def finish(self):
        self._go_on()
        if self.process.wait():
            self._fail()
        return harness.result_of((self.folder / "log").read_text(), self.folder)

    def close(self):
        if self.process.poll() is None:
            map_tree(psutil.Process.kill, self.process.pid)
            self.process.wait()
        for each in (self.listener, *self.lines):
            each.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _go_on(self):
        """The ranks wake last, so that their background threads get no time for free."""
        map_tree(lambda each: each.pid in self.ranks or each.resume(), self.process.pid)
        time.sleep(SETTLE_SECONDS)
        began = time.perf_counter()
        for line in self.lines:
            line.sendall(b".")
        for rank in self.processes:
            rank.resume()
        return began

    def _await_ranks(self):
        said = [self._wait(line, lambda each: each.recv(16)) for line in self.lines]
        if not all(said):
            self._fail()
        self.ranks = set(map(int, said))

    def _stop(self):
        self.processes = [psutil.Process(pid) for pid in self.ranks]
        for rank in self.processes:
            rank.suspend()
        map_tree(psutil.Process.suspend, self.process.pid)
        self._note_memory()

    def _wait(self, line, receive):
        line.settimeout(POLL_SECONDS)
        while self.process.poll() is None:
            with contextlib.suppress(TimeoutError):
                return receive(line)
        self._fail()

    def _note_memory(self):
        held = map_tree(psutil.Process.memory_info, self.process.pid).values()
        self.peak = max(self.peak, sum(each.rss - each.shared for each in held))

    def _fail(self):
        sys.exit(f"{self.process.args} failed:\n{(self.folder / 'log').read_text()}")


def in_pairs(function, items):
    """Maps two at a time, since starting and ending keep only one core busy."""
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, items))


def heat(commands, job):
    """Launches all the commands, and returns each one's seconds, peak memory and result."""

    def start(command):
        launch = stack.enter_context(contextlib.closing(Launch(command, job)))
        launch.warm_up()
        return launch

    with contextlib.ExitStack() as stack:
        launches = dict(zip(commands, in_pairs(start, commands.values()), strict=True))
        for turn in range(1, job.steps // job.turn):
            for launch in list(launches.values())[:: 1 if turn % 2 else -1]:
                launch.take_turn()
        results = dict(zip(launches, in_pairs(Launch.finish, launches.values()), strict=True))
        return {name: (each.seconds, each.peak, results[name]) for name, each in launches.items()}


def race(commands, job, launches, at_once):
    """Returns each contender's launches. The first command is the yardstick.

    `at_once` contenders fit in memory together. If that is one, whole launches alternate.
    """
    yardstick, *others = commands
    timed = {name: [] for name in commands}
    for number in range(launches):
        order = others[:: -1 if number % 2 else 1]
        if at_once == 1:
            order.insert(len(order) // 2, yardstick)
            found = {name: heat({name: commands[name]}, job)[name] for name in order}
            heats = [found]
        else:
            groups = (order[n : n + at_once - 1] for n in range(0, len(order), at_once - 1))
            heats = [heat({n: commands[n] for n in (yardstick, *each)}, job) for each in groups]
        for found in heats:
            for name, (seconds, peak, result) in found.items():
                timed[name].append(Timed(seconds, found[yardstick][0], peak, result))
                factor = found[yardstick][0] / seconds
                print(f"{job.workload}, {name}: {seconds:.2f} s, {factor:.3f}x", file=sys.stderr)
    return timed


def rate(launches, job):
    return (job.steps - job.turn) * job.batch_size / fmean([each.seconds for each in launches])


def interval(ratios):
    """Returns the geometric mean, and the ends of its 95% interval by Student's t."""
    logs = np.log(ratios)
    half = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs) if len(logs) > 1 else np.nan
    return np.exp(logs.mean() + np.array([0, -half, half]))


def ratio(numerators, denominators):
    """Returns the pairs' mean ratio as text, with its interval if there are several."""
    middle, low, high = interval(np.divide(numerators, denominators))
    return f"{middle:.2f}x" + (f" ({low:.2f} to {high:.2f})" if low < high else "")


def gain(launches):
    """Returns the speed over the yardstick's, with its interval, as text."""
    return ratio([each.yardstick for each in launches], [each.seconds for each in launches])
