"""Frozen weights on a GPU are compared there, and a change to them is still saved."""

import dataclasses

import pytest
import torch

import ray_ddp
from ray_ddp.checkpoint import frozen
from tests import runs
from tests.gpu import machine
from tests.release import unfinished

pytestmark = pytest.mark.gpu


class Nudge(ray_ddp.Callback):
    def after_step(self, run):
        if run.step == 6:
            run.model[1].bias.data[0] += 1e-6


def train():
    if not machine.IS_REAL:  # the stand-in's tensors are of a subclass, which is never left out
        frozen.is_plain = torch.is_tensor
    recipe = dataclasses.replace(unfinished.recipe_of("frozen"), callbacks=[Nudge()])
    ray_ddp.fit(recipe, name="run", use_gpu=True)


def test_only_the_frozen_weight_that_changed_is_in_a_checkpoint():
    machine.run_ranks(1, train)
    before, after = (torch.load(f"runs/run/checkpoints/step-{n:08}/model.pt") for n in (4, 8))
    assert isinstance(before["1.bias"], str) and isinstance(after["1.weight"], str)
    assert after["1.bias"].equal(runs.weights("run")["1.bias"])
