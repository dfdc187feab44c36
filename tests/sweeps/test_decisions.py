"""A sweep's schedulers, record and resume, with trials that only play their scores."""

import json
import random
from pathlib import Path

import pytest

from ray_ddp import InputError, TrainingError
from ray_ddp.config import Config
from ray_ddp.events import Evaluated
from ray_ddp.launch.signals import Signals
from ray_ddp.store.folder import open_folder
from ray_ddp.sweeps.opening import open_record
from ray_ddp.sweeps.progress import Progress
from ray_ddp.sweeps.record import Record, Status, TrialRecord
from ray_ddp.sweeps.schedulers import build_scheduler
from ray_ddp.sweeps.settings import SweepSettings
from ray_ddp.sweeps.space import Space
from ray_ddp.sweeps.trial import Ended

RATES = "lr=" + ",".join(f"0.{n}" for n in range(1, 10))


@pytest.fixture(autouse=True)
def without_runs(monkeypatch):
    monkeypatch.setattr(TrialRecord, "is_saved", lambda trial, sweep: True)
    Path("sweep").mkdir()
    Path("stops").mkdir()


def opened(search=RATES, at_once=1, run=None, **given):
    settings, folder = SweepSettings.taken_from(given | {"search": search}), open_folder("sweep")
    space = Space(settings.search, {})
    record = open_record(folder, Config(**run or {}), b"", settings, space.draw(settings.trials, 0))
    scheduler = build_scheduler(settings, record, space, 0)
    given = settings.metric, at_once, 1, Path("stops"), Signals(), lambda event: None
    return Progress(record, folder, scheduler, *given)


def play(progress, length=10, loss=lambda lr, step: lr / step, moves=10**6, seed=0):
    """Has the running trials take turns at random. Returns the record."""
    running, chance = [], random.Random(seed)
    for _ in range(moves):
        running += iter(progress.next_trial, None)
        if not running:
            break
        trial = chance.choice(running)
        step = max(trial.steps, default=0) + 1
        ending = Status.DIVERGED if (value := loss(trial.values["lr"], step)) is None else None
        if not ending:
            progress.on_message(trial, Evaluated(step, step, None, True, {"val_loss": value}))
            ending = Status.STOPPED if Path("stops", trial.name).exists() else None
            ending = Status.FINISHED if step == length else ending
        if ending:
            running.remove(trial)
            progress.on_message(trial, Ended(ending))
    return progress.record


def lengths(record):
    return {trial.values["lr"]: len(trial.steps) for trial in record.trials}


@pytest.mark.parametrize("at_once", [1, 2, 9])
def test_asha_gives_the_best_third_three_times_the_length(at_once):
    record = play(opened(at_once=at_once), seed=at_once)
    found = lengths(record)
    assert found[0.1] == 10
    assert min(found[0.2], found[0.3]) >= 3
    assert found[0.8] == found[0.9] == 1
    assert sum(found.values()) < 90 / 2
    assert record.ranked()[0].values == {"lr": 0.1}
    assert {trial.status for trial in record.trials} == {"finished", "stopped"}


def test_the_next_best_goes_on_if_the_best_diverges():
    record = play(opened(), loss=lambda lr, step: None if (lr, step) == (0.1, 5) else lr / step)
    assert (record.ranked()[0].values, record.ranked()[0].status) == ({"lr": 0.2}, "finished")
    assert record.ranked()[-1].status == "diverged"


def test_a_score_that_is_not_finite_is_never_the_best():
    record = play(opened(), loss=lambda lr, step: float("nan") if lr < 0.5 else lr)
    assert record.ranked()[0].values == {"lr": 0.5}


def test_the_metric_and_the_first_rung_can_be_chosen():
    found = lengths(play(opened(metric="max:loss", decide_after=2)))
    assert (found[0.9], found[0.1]) == (10, 2)


@pytest.mark.parametrize("scheduler", ["asha", "pbt"])
def test_a_sweep_that_is_killed_again_and_again_ends_as_one_that_is_not(scheduler):
    whole = play(opened(scheduler=scheduler), length=4)
    for file in Path("sweep").iterdir():
        file.unlink()
    while not (progress := opened(scheduler=scheduler)).is_over:
        play(progress, length=4, moves=2)
    assert progress.record == whole


def test_a_population_keeps_its_size_and_forks_the_best():
    def loss(lr, step):
        return None if lr == 0.9 else abs(lr - 0.5)

    record = play(opened(scheduler="pbt", decide_after=2, at_once=3), length=6, loss=loss)
    assert len(record.with_status(Status.FINISHED)) == 9
    forks = [trial for trial in record.trials if trial.parent]
    assert [trial.forked_at for trial in forks] == [2] * 3 + [4] * 3
    for fork in forks:
        parent = record[fork.parent].values["lr"]
        assert 0.4 <= parent <= 0.6
        assert abs(fork.values["lr"] - parent) == pytest.approx(0.1)


def test_a_resume_takes_further_values_and_can_finish_the_stopped_trials():
    play(opened("lr=0.2,0.3"))
    assert lengths(play(opened("lr=0.1,0.2,0.3"))) == {0.1: 10, 0.2: 10, 0.3: 1}
    assert set(lengths(play(opened("lr=0.1", scheduler="none"))).values()) == {10}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"run": {"epochs": 3}}, "--epochs: was the default, now 3"),
        ({"search": "seed=1,2"}, "was for lr, now for seed"),
        ({"metric": "max:loss"}, "--metric: was min:val_loss"),
        ({"scheduler": "pbt"}, "--scheduler: was the default, now pbt"),
    ],
)
def test_another_sweep_is_refused(change, message):
    play(opened(), moves=3)
    with pytest.raises(InputError, match=message):
        opened(**change)


def test_a_damaged_record_has_a_copy_and_a_foreign_folder_is_refused():
    whole = play(opened())
    Path("sweep/sweep.json").write_text(json.dumps({"format_version": 4}))
    assert Record.read(open_folder("sweep")) == whole
    Path("sweep/sweep-copy.json").unlink()
    with pytest.raises(InputError, match="is not empty"):
        opened()


@pytest.mark.parametrize(
    ("metric", "scores", "message"),
    [
        ("max:acuracy", {"val_accuracy": 1.0}, "Did you mean max:accuracy"),
        (None, {"val_reward": 1.0}, "give --metric max:NAME or min:NAME"),
        (None, {}, "no score to be ranked by"),
    ],
)
def test_a_sweep_without_its_score_ends_at_the_first_trial(metric, scores, message):
    progress = opened(metric=metric)
    progress.on_message(trial := progress.next_trial(), Evaluated(1, 1, None, True, scores))
    progress.on_message(trial, Ended(Status.FINISHED))
    assert message in str(progress.error)
    assert progress.is_over


def test_trials_without_room_wait_for_the_others_and_only_alone_end_the_sweep():
    progress, crowded = opened("lr=0.1,0.2", at_once=2), Ended(Status.WAITING, "after 60 s")
    first, second = iter(progress.next_trial, None)
    progress.on_message(second, crowded)
    assert (progress.next_trial(), progress.error) == (None, None)
    progress.on_message(first, Ended(Status.DIVERGED))
    for _ in range(2):
        assert progress.next_trial() is second
        progress.on_message(second, crowded)
    assert isinstance(progress.error, TrainingError)


def test_a_trial_whose_process_is_lost_starts_again_up_to_max_failures():
    progress = opened("lr=0.1")
    for status in ("waiting", "failed"):
        progress.on_loss(trial := progress.next_trial())
        assert trial.status == status
