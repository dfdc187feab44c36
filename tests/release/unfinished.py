"""The runs of tests/fixtures/unfinished, and the script that made them with release 6d664d9.

Each was stopped by SIGTERM after its sixth step of twelve. None draws random numbers, so each must
end in the weights of `plain_loop`. To add one, copy this file to an empty folder and run
`PYTHONPATH=RELEASE python unfinished.py NAME` there, under torchrun if it has two workers.
"""

import dataclasses
import os
import signal
import sys
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import ray_ddp

STOP_STEP, LAST_STEP = 6, 12


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


class Points(IterableDataset):
    def __iter__(self):
        return iter(points(32, 1))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def forward(self, inputs):
        return inputs * self.scale


def network(info, hidden=6, frozen=False):
    layers = [nn.Linear(4, hidden), nn.Linear(hidden, hidden), Scaled(), nn.Linear(hidden, 3)]
    model = nn.Sequential(*layers).double()
    with torch.no_grad():
        for number, weights in enumerate(model.parameters()):
            waves = torch.arange(weights.numel(), dtype=torch.float64).add(number).sin()
            weights.copy_(waves.view_as(weights) / hidden**0.5)
    model[1].requires_grad_(not frozen)
    return model


class Anneal(ray_ddp.Callback):
    """Needs both its own state and the layer's attribute to go on as it would have."""

    def __init__(self):
        self.calls = 0

    def after_step(self, run):
        self.calls += 1
        run.model[2].scale *= 1 - 0.01 * self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class StopMidway(ray_ddp.Callback):
    def after_step(self, run):
        if run.step == STOP_STEP and os.environ.get("STOP_MIDWAY"):
            os.kill(os.getpid(), signal.SIGTERM)


def recipe_of(name):
    fields = {
        "pickled": {"scheduler": lambda made, steps: torch.optim.lr_scheduler.StepLR(made, 4, 0.5)},
        "callbacks": {"callbacks": [Anneal(), StopMidway()]},
        "stream": {"data": lambda path: (Points(), points(8, 2))},
        "frozen": {"model": lambda info: network(info, 128, frozen=True)},
    }
    recipe = ray_ddp.Recipe(
        data=lambda path: (points(32, 1), points(8, 2)),
        model=network,
        optimizer=lambda params, lr: torch.optim.Adam(params, lr),
        epochs=3,
        batch_size=8,
        lr=0.01,
        shuffle=False,
        callbacks=[StopMidway()],
    )
    return dataclasses.replace(recipe, **fields.get(name, {}))


# name -> (workers, settings)
CASES = {
    "pickled": (1, {}),
    "callbacks": (1, {}),
    "stream": (1, {}),
    "frozen": (1, {}),
    "shard-optimizer": (2, {"shard": "optimizer"}),
    "shard-full": (2, {"shard": "full"}),
}


def fit(name):
    workers, settings = CASES[name]
    launcher = "inline" if workers == 1 else "torchrun"
    every = {"log_every": 1, "keep_checkpoints": 1}
    ray_ddp.fit(recipe_of(name), name=name, launcher=launcher, **every, **settings)


def plain_loop(name, steps):
    recipe = recipe_of(name)
    model = recipe.model(None)
    optimizer = recipe.optimizer([p for p in model.parameters() if p.requires_grad], recipe.lr)
    scheduler = recipe.scheduler and recipe.scheduler(optimizer, LAST_STEP)
    batches = list(DataLoader(recipe.data(None)[0], recipe.batch_size)) * recipe.epochs
    for step, (inputs, labels) in enumerate(batches[:steps], 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        for callback in recipe.callbacks:
            callback.after_step(SimpleNamespace(model=model, step=step))
    return model


if __name__ == "__main__":
    os.environ["STOP_MIDWAY"] = "1"
    try:
        fit(sys.argv[1])
    except ray_ddp.RunStopped as stopped:
        print(stopped)
