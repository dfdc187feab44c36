"""A feature that is only a callback, with state that the checkpoint code has never heard of."""

import dataclasses
import math
import os
import signal

import pytest
import torch

import ray_ddp
from ray_ddp.config import SETTINGS
from ray_ddp.loop.callbacks import classification
from ray_ddp.loop.run import BuiltInCallback
from ray_ddp.startup import build
from tests import runs, troubled
from tests.engine import workloads
from tests.engine.workloads import awkward, plain_loop
from tests.processes import run_ranks

BUILT_IN = build.build_callbacks


def fit_with(callback, recipe=awkward, **settings):
    build.build_callbacks = lambda *arguments: [callback, *BUILT_IN(*arguments)]
    try:
        return ray_ddp.fit(recipe, name="run", **settings)
    finally:
        build.build_callbacks = BUILT_IN


class BiasSum(BuiltInCallback):
    def __init__(self):
        self.total, self.evaluations = torch.zeros(3), []

    def after_step(self, run):
        self.total += run.model.output.bias.detach()

    def after_evaluation(self, run):
        self.evaluations.append(run.step)
        run.scores["val_bias_sum"] = self.total[0].item()

    def on_end(self, run):
        run.summary["evaluations"] = self.evaluations

    def state_dict(self):
        return {"total": self.total, "evaluations": self.evaluations}

    def load_state_dict(self, state):
        self.total, self.evaluations = state["total"], state["evaluations"]


def sum_biases(max_steps):
    fit_with(BiasSum(), max_steps=max_steps, micro_batch_size=4)


def test_a_callbacks_state_survives_resumes_on_other_workers():
    for workers, max_steps in ((2, 3), (1, 6), (3, None)):
        run_ranks(workers, max_steps, target=sum_biases)
    biases = []

    def recording(parameters, lr):
        optimizer = workloads.sgd(parameters, lr)
        optimizer.register_step_post_hook(lambda *_: biases.append(parameters[-1][0].item()))
        return optimizer

    plain_loop(dataclasses.replace(awkward, optimizer=recording))
    assert runs.summary("run")["val_bias_sum"] == pytest.approx(sum(biases), abs=1e-5)
    assert runs.summary("run")["evaluations"] == [3, 4, 6, 8]


class StopsBeforeEvaluating(BiasSum):
    def after_step(self, run):
        if run.step == run.cadence.steps_per_epoch:
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_step_saved_again_after_its_evaluation_has_the_newer_state():
    with pytest.raises(ray_ddp.RunStopped, match="saved at step 4"):
        fit_with(StopsBeforeEvaluating(), launcher="inline")
    for max_steps in (4, None):
        result = fit_with(StopsBeforeEvaluating(), launcher="inline", max_steps=max_steps)
    assert result.summary["evaluations"] == [4, 8]
    runs.assert_one_value_a_step("run", [4, 8])


def test_a_row_that_a_stop_cuts_off_from_its_scores_is_logged_as_the_step_was_taken():
    settings = {"launcher": "inline", "schedule": "cosine"}
    with pytest.raises(ray_ddp.RunStopped):
        fit_with(StopsBeforeEvaluating(), troubled.recipe, **settings)
    assert (runs.checkpoints("run"), runs.summary("run")["val_loss"]) == ([10], None)
    ray_ddp.fit(troubled.recipe, name="run", epochs=6, **settings)  # stretches the schedule
    ray_ddp.fit(troubled.recipe, name="whole", **settings)
    resumed, whole = runs.metrics("run")[0], runs.metrics("whole")[0]
    assert resumed["lr"] == pytest.approx(0.01 * (1 + math.cos(math.pi * 9 / 30)) / 2)
    assert resumed.keys() == whole.keys()
    for name in ("step", "grad_norm", "train_loss", "val_loss"):
        assert resumed[name] == pytest.approx(whole[name], rel=1e-5)


def test_hooks_come_in_order_and_stop_ends_the_run():
    calls = []

    def hook(name):
        def record(self, run, *_):
            calls.append(f"{name} {run.step}")
            if name == "after_step" and run.step == 3:
                run.stop()
            return True

        return record

    names = ["on_start", "before_step", "after_step", "after_evaluation", "on_end"]
    recorder = type("Recorder", (ray_ddp.Callback,), {name: hook(name) for name in names})
    recipe = dataclasses.replace(awkward, callbacks=[recorder()])
    result = ray_ddp.fit(recipe, launcher="inline", batch_size=26)
    assert ", ".join(calls) == (
        "on_start 0, before_step 0, after_step 1, before_step 1, after_step 2, "
        "after_evaluation 2, before_step 2, after_step 3, after_evaluation 3, on_end 3"
    )
    assert (result.steps, result.summary["stopped_early"]) == (3, True)


def test_a_picture_that_fails_costs_no_checkpoint(monkeypatch, capsys):
    monkeypatch.setattr(classification, "confusion_picture", lambda *_: 1 / 0)
    ray_ddp.fit(awkward, launcher="inline", name="run")
    assert runs.checkpoints("run") == [4, 8]
    assert "val/confusion cannot be drawn" in capsys.readouterr().err


def test_tied_weights_are_stored_once_and_every_setting_is_stored():
    result = ray_ddp.fit(workloads.tokens, launcher="inline", name="run")
    stored = runs.weights("run")
    assert stored["0.weight"].data_ptr() == stored["1.weight"].data_ptr()
    assert ray_ddp.load_run(result).settings.keys() >= SETTINGS.keys()
