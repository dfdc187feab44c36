"""The benchmarks' way of timing. Nothing here depends on how long anything takes."""

import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import turns
from benchmarks.job import Job

# Two ranks that speak the stopwatch's protocol, without the seconds that importing torch takes.
CONTENDER = """
import json, os, socket, sys
job, child = json.loads(os.environ["BENCHMARK_JOB"]), os.fork()
line = socket.socket(socket.AF_UNIX)
line.connect(job["runner"])
for turn in range(job["steps"]):
    assert sys.argv[1] != "broken" or turn < 2, "it breaks"
    with open(job["data"], "a") as log:
        log.write(sys.argv[1] * (turn > 0))
    line.sendall(b"%16d" % os.getpid())
    line.recv(1)
if child:
    os.wait()
    print(json.dumps({"name": sys.argv[1]}))
"""


def race(*names, at_once):
    job = Job("none", str(Path("turns.log").absolute()), batch_size=1, steps=3, turn=1)
    return turns.race({n: [sys.executable, "-c", CONTENDER, n] for n in names}, job, 1, at_once)


@pytest.mark.parametrize(("at_once", "order"), [(3, "abccba"), (2, "abbaacca"), (1, "bbaacc")])
def test_contenders_take_turns_beside_the_yardstick(at_once, order, monkeypatch):
    monkeypatch.setattr(turns, "SETTLE_SECONDS", 0)
    timed = race(*"abc", at_once=at_once)
    assert Path("turns.log").read_text() == "".join(2 * name for name in order)
    assert timed["c"][0].result == {"name": "c"}
    assert timed["c"][0].yardstick == timed["a"][-1].seconds


def test_a_contender_that_fails_ends_the_race_with_its_words():
    with pytest.raises(SystemExit, match=r"(?s)Traceback.*it breaks"):
        race("a", "broken", at_once=2)


def test_the_interval_holds_the_true_ratio_in_95_of_100_benchmarks():
    drawn = 1.5 * np.exp(np.random.default_rng(0).normal(0, 0.02, (1000, 3)))
    held = [low < 1.5 < high for _, low, high in map(turns.interval, drawn)]
    assert np.mean(held) == pytest.approx(0.95, abs=0.015)
