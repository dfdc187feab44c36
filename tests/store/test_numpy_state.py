"""Numpy values in the state of a model, an optimizer or a callback."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ray_ddp
from ray_ddp import Callback, InputError
from tests import runs
from tests.store import small
from tests.store.small import At, fit
from tests.store.test_nothing_destroyed import crash


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.extra = {np.int64(3): (np.float32(0.1), np.arange(6, dtype=np.uint16).reshape(2, 3))}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        assert repr(state) == repr(self.extra)


class Momentum(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            speed = self.state[parameter].get("speed", 0) * self.param_groups[0]["weight_decay"]
            self.state[parameter]["speed"] = speed = speed + parameter.grad.numpy()
            parameter.data -= 0.1 * torch.from_numpy(speed)


class Keeping(Callback):
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        assert repr(state["value"]) == repr(self.value)


def test_numpy_values_are_stored_plainly_and_come_back():
    values = [np.random.RandomState(0).get_state(), np.array(["a", "bc"]), np.bool_(True)]
    values += [np.array(1.5), np.zeros((0, 2), ">f4"), np.dtype("i2"), np.float16(0.3)]
    recipe = dataclasses.replace(
        small.recipe,
        model=lambda _: Counting(),
        optimizer=lambda parameters, lr: Momentum(parameters, lr, weight_decay=np.float64(0.9)),
    )
    for name, stop in (("whole", None), ("run", 6), ("run", None)):
        fit(name, recipe, callbacks=[Keeping(values)], max_steps=stop)
    for file in Path("runs").rglob("*.pt"):
        torch.load(file, weights_only=True)
    assert torch.equal(runs.weights("run")["weight"], runs.weights("whole")["weight"])
    ray_ddp.load_model("runs/run")
    with pytest.raises(InputError, match="the state of callback Keeping holds a numpy"):
        fit("objects", callbacks=[Keeping(np.array([Path()])), At(1, crash)])
