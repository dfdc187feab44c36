"""What callbacks draw and change is the same in a run that stops, or fails within a step."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ray_ddp
from ray_ddp.loop import rollback
from tests import runs
from tests.store import small


class Scaled(nn.Linear):
    def __init__(self, shared):
        super().__init__(4, 4)
        self.shared, self.factors, self.pair = shared, [1.0], (1.0, "a")
        self.array, self.number, self.tensor = np.ones(4, "f"), np.float32(1), torch.ones(4)

    def forward(self, inputs):
        scale = self.shared["scale"] * self.factors[-1] * self.pair[0] * float(self.number)
        return super().forward(inputs) * scale * torch.from_numpy(self.array) * self.tensor.clone()


def model(info):
    shared = {"scale": 1.0}
    return nn.Sequential(Scaled(shared), Scaled(shared))


class Anneals(ray_ddp.Callback):
    def before_step(self, run):
        layer = run.model[0]
        layer.shared["scale"] *= 0.99
        layer.factors.append(layer.factors[-1] * 0.98)
        layer.pair, layer.number = (layer.pair[0] * 0.97, "b"), layer.number * np.float32(0.96)
        layer.array *= 0.95
        layer.tensor *= 0.94


class Probes(ray_ddp.Callback):
    def on_start(self, run):
        self.noise = torch.randn(5, 4)

    def after_evaluation(self, run):
        run.scores["probe"] = run.model(self.noise).sum().item()


class Decays(ray_ddp.Callback):
    def on_start(self, run):
        self.scheduler = torch.optim.lr_scheduler.MultiplicativeLR(run.optimizer, lambda _: 0.5)

    def after_evaluation(self, run):
        self.scheduler.step()
        run.model[1].bias.data.add_(0.1)
        run.log("evaluations", self.scheduler.last_epoch)

    def state_dict(self):
        return {"count": self.scheduler.last_epoch}

    def load_state_dict(self, state):
        self.scheduler.last_epoch = state["count"]


def fit(name, callback, **settings):
    recipe = dataclasses.replace(small.recipe, model=model, callbacks=[callback()])
    return small.fit(name, recipe, **settings)


@pytest.mark.parametrize("callback", [Anneals, Probes, Decays])
def test_a_run_that_stopped_between_evaluations_ends_as_an_unbroken_one(callback):
    fit("whole", callback)
    fit("run", callback, max_steps=6)
    if callback is Decays:
        assert runs.metrics("run")[-1]["evaluations"] == 2
    fit("run", callback)
    runs.assert_same_bits("run", "whole")
    for key in ("val_loss", "val_probe", "evaluations"):
        assert runs.metrics("run")[-1].get(key) == runs.metrics("whole")[-1].get(key)


def test_a_step_that_fails_leaves_no_trace_in_attributes():
    class Fails(Anneals):
        failures = 1

        def before_step(self, run):
            super().before_step(run)
            if run.step == 6 and Fails.failures:
                Fails.failures = 0
                raise KeyError

    with pytest.raises(ray_ddp.TrainingError, match="step, 6, is saved"):
        fit("run", Fails)
    fit("run", Fails)
    fit("whole", Anneals)
    runs.assert_same_run("run", "whole")


@pytest.mark.parametrize("how", ["no_grad", "data", "numpy"])
@pytest.mark.parametrize("fails_in", ["before_step", "forward"])
def test_a_small_edit_of_weights_that_are_not_copied_is_never_made_twice(
    how, fails_in, monkeypatch
):
    monkeypatch.setattr(rollback, "FREE_BYTES", 0)
    monkeypatch.setattr(rollback, "BYTES_PER_STEP_SECOND", 0)

    class Edits(ray_ddp.Callback):
        @torch.no_grad()
        def before_step(self, run):
            weight = run.model[1].weight
            views = {"no_grad": lambda: weight, "data": lambda: weight.data, "numpy": weight.numpy}
            views[how]()[1, 1] *= 0.5
            os.environ["TEST_STEP"] = str(run.step)
            fail("before_step")

    def fail(place):
        if place == fails_in and os.environ.get("TEST_STEP") == "6" and Path("order").exists():
            Path("order").unlink()
            raise KeyError

    def forward(model, batch):
        fail("forward")
        return model(batch[0]), batch[1]

    def wide(info):
        return nn.Sequential(nn.Linear(4, 100), nn.Linear(100, 100))

    recipe = dataclasses.replace(small.recipe, model=wide, forward=forward, callbacks=[Edits()])
    monkeypatch.setenv("TEST_STEP", "")
    Path("order").touch()
    with pytest.raises(ray_ddp.TrainingError) as failure:
        small.fit("run", recipe)
    assert ("step, 6, is saved" in str(failure.value)) == (fails_in == "forward")
    for name in ("run", "whole"):
        small.fit(name, recipe)
    runs.assert_same_run("run", "whole")
