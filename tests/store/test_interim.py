"""Saves by the clock, where no survivor could make one."""

import json
import signal
import time
from pathlib import Path

import pytest

from ray_ddp.checkpoint import clock, manifest
from ray_ddp.checkpoint.clock import Due, SaveClock
from tests import runs, troubled
from tests.processes import run_as_main, run_ranks, start_ranks, wait_for


@pytest.mark.parametrize(
    ("waited", "written", "objects", "pause"),
    [(0.01, 0, 0, 10), (1, 0.5, 0, 75), (0.01, 0, 20, 40), (60, 0, 0, 300)],
)
def test_the_pause_follows_the_cost_within_its_limits(waited, written, objects, pause, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: now)
    now = 0
    saves = SaveClock(most_seconds=300)
    saves.note_stored(written, objects)
    saves.note_snapshot(waited, is_interim=False)
    now = pause - 0.1
    assert saves.due(with_interim=True) is Due.NO
    now = pause + 0.1
    assert saves.due(with_interim=True) is (Due.INTERIM if pause < 300 else Due.REGULAR)
    assert saves.due(with_interim=False) is (Due.NO if pause < 300 else Due.REGULAR)
    saves.note_snapshot(waited, is_interim=True)
    now = 300.1
    assert saves.due(with_interim=True) is Due.REGULAR


def train_without_a_pause(*flags):
    clock.LEAST_SECONDS, clock.SAVING_SHARE = 0, 1e9
    run_as_main("ray_ddp.train", *flags)


def test_an_interim_checkpoint_shortens_a_crash_and_displaces_no_other():
    flags = ["--shard", "optimizer", "--keep-checkpoints", 2, "--log-every", 1]
    run_ranks(2, *troubled.flags("whole", *flags))
    troubled.order("slow", "kill-1-28")
    survivor, _ = start_ranks(2, *troubled.flags("run", *flags), target=train_without_a_pause)
    survivor.wait(1)
    *regular, newest = runs.checkpoints("run")
    assert regular == [10, 20] and 20 < newest <= 28
    assert json.loads(Path(f"runs/run/{manifest.name_of(newest)}/manifest.json").read_text())[
        "interim"
    ]
    Path("orders/slow").unlink()
    run_ranks(2, *troubled.flags("run", *flags))
    assert runs.checkpoints("run") == runs.checkpoints("whole")
    runs.assert_same_run("run", "whole")


def train_with_a_slow_manifest(*flags):
    """Rank 0 writes it only once rank 1 has died, and after more than UNWIND_SECONDS."""
    save = manifest.Checkpoints.save

    def late(*arguments):
        wait_for(Path("orders/died").exists)
        time.sleep(3.5)
        save(*arguments)

    manifest.Checkpoints.save = late
    run_as_main("ray_ddp.train", *flags)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--sync", "powersgd"), ("--shard", "optimizer")])
def test_training_goes_on_beside_a_save_which_a_crash_does_not_cut_short(flags):
    troubled.order("slow", "kill-1-18")
    ranks = start_ranks(2, *troubled.flags("run", *flags), target=train_with_a_slow_manifest)
    ranks[1].wait(-signal.SIGKILL)
    assert "A resume goes on from the newest checkpoint" in ranks[0].wait(1)
    assert runs.checkpoints("run") == [10]
