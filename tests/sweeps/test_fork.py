"""--fork-from against a plain loop that changes its hyperparameters midway."""

import functools
from pathlib import Path

import pytest
import torch

import ray_ddp
from ray_ddp.checkpoint.fork import hyperparameters_in, take_new_hyperparameters
from tests import runs
from tests.processes import run_ranks
from tests.sweeps import small

fit = functools.partial(ray_ddp.fit, launcher="inline")
FIRST, LATER = (0.01, 0.0), (0.03, 0.1)
CHANGED = {"lr": 0.03, "decay": 0.1}


def assert_changes_after_two_epochs(run):
    torch.testing.assert_close(runs.weights(run), small.plain(FIRST, FIRST, LATER, LATER))


@pytest.mark.parametrize("origin", ["runs/parent", "runs/whole/checkpoints/step-00000008"])
def test_a_fork_keeps_the_state_and_takes_the_new_hyperparameters(origin):
    fit(small.recipe, name="parent", max_steps=8)
    fit(small.recipe, name="whole")
    before = runs.contents("parent"), runs.contents("whole")
    fit(small.recipe, name="fork", fork_from=origin, **CHANGED)
    assert_changes_after_two_epochs("fork")
    assert (runs.contents("parent"), runs.contents("whole")) == before
    assert runs.events("fork").PluginTagToContent("hparams")


def test_a_fork_resumes_as_any_run_and_is_then_held_to_its_own_settings():
    parent = fit(small.recipe, max_steps=8)
    fit(small.recipe, name="whole", fork_from=parent, **CHANGED)
    for steps in (9, 12, None):
        fit(small.recipe, name="parts", fork_from=parent, max_steps=steps, **CHANGED)
    runs.assert_same_bits("parts", "whole")
    with pytest.raises(ray_ddp.InputError, match=r"--lr: was 0\.03, now 0\.01"):
        fit(small.recipe, name="parts", fork_from=parent, decay=0.1)
    with pytest.raises(ray_ddp.InputError, match="would not be used"):
        fit(small.recipe, name="parts", fork_from="runs/whole", **CHANGED)


def test_a_script_forks_too():
    parent = fit(small.own_loop, max_steps=8)
    fit(functools.partial(small.own_loop, **CHANGED), name="fork", fork_from=parent)
    assert_changes_after_two_epochs("fork")


def test_a_sharded_run_forks_onto_other_workers():
    run_ranks(2, "--recipe", small.__file__, "--shard=optimizer", "--name=a", "--max-steps=8")
    fit(small.__file__, name="fork", fork_from="runs/a", **CHANGED)
    assert_changes_after_two_epochs("fork")


def test_a_fork_works_on_s3(s3):
    parent = fit(small.recipe, max_steps=8, storage_path=s3[2])
    fit(small.recipe, name="fork", fork_from=parent, **CHANGED)
    assert_changes_after_two_epochs("fork")


def test_what_cannot_be_forked_is_refused():
    fit(small.recipe, name="parent", max_steps=8)
    for settings, message in [
        ({"width": 4}, "a fork cannot change(.|\n)*model tensor 0.weight"),
        ({"batch_size": 4}, "a fork cannot change(.|\n)*--batch-size"),
        ({"epochs": 2}, "would take no step"),
        ({"fork_from": "runs/parent/checkpoints/step-00000003"}, "those of steps 4, 8"),
        ({"fork_from": "nowhere"}, "has no checkpoint"),
    ]:
        with pytest.raises(ray_ddp.InputError, match=message):
            fit(small.recipe, **{"fork_from": "runs/parent"} | settings)
    Path("runs/parent/checkpoints/step-00000008/optimizer.pt").write_bytes(b"damaged")
    with pytest.raises(ray_ddp.InputError, match=r"optimizer\.pt is missing or damaged"):
        fit(small.recipe, fork_from="runs/parent")


def test_a_rate_that_warms_up_from_zero_or_is_a_tensor_changes_in_proportion():
    def state(peak, rate, momentum=0.9):
        group = {"lr": torch.tensor(rate), "initial_lr": peak, "betas": (momentum, 0.99)}
        return {"optimizer": {"state": {0: {"step": 3}}, "param_groups": [group]}}

    fork = {"position": [3, 3], "hyperparameters": hyperparameters_in(state(0.5, 0.0))}
    states = state(0.5, 0.25) | {"progress": {"step": 3, "evaluated_step": 3}}
    take_new_hyperparameters(states, {"fork": fork}, hyperparameters_in(state(2.0, 0.0, 0.8)))
    assert states["optimizer"] == state(2.0, 1.0, 0.8)["optimizer"]


def test_init_from_takes_the_folder_of_a_checkpoint():
    fit(small.recipe, name="parent")
    fit(small.recipe, name="a", init_from="runs/parent/checkpoints/step-00000016", max_steps=1)
    fit(small.recipe, name="b", init_from="runs/parent/model.pt", max_steps=1)
    runs.assert_same_bits("a", "b")
    with pytest.raises(ray_ddp.InputError, match="--keep-checkpoints"):
        fit(small.recipe, init_from="runs/parent/checkpoints/step-00000004")
