"""A recipe that trains in no time. An epoch has 4 steps, and the run 12."""

import dataclasses
import functools

import torch
from torch import nn

import ray_ddp

FILE = __file__


class Model(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs)


class At(ray_ddp.Callback):
    """Calls `action(run)` after a step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, run):
        if run.step == self.step:
            self.action(run)


def samples(count):
    inputs = torch.randn(count, 4)
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


recipe = ray_ddp.Recipe(
    data=lambda _: (samples(32), samples(32)),
    model=lambda _: Model(4, 3),
    optimizer=lambda parameters, lr: torch.optim.AdamW(parameters, lr),
    callbacks=[],
    epochs=3,
    batch_size=8,
    lr=0.1,
)


def fit(name="run", recipe=recipe, **settings):
    if fields := {key: settings.pop(key) for key in ("callbacks", "best") if key in settings}:
        recipe = dataclasses.replace(recipe, **fields)
    return ray_ddp.fit(recipe, launcher="inline", name=name, **settings)


def fit_quickly(name, recipe, **settings):
    """Is `fit` on one thread. The partials spare it the packing of all the tests' modules."""
    hidden = {key: functools.partial(getattr(recipe, key)) for key in ("data", "model")}
    return fit(name, dataclasses.replace(recipe, **hidden), cpus_per_worker=1, **settings)
