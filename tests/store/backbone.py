"""A small head on a frozen backbone of 130 KB. An epoch has 4 steps, and the run 12."""

import os
import signal
from pathlib import Path

import torch
from torch import nn

import ray_ddp
from tests.processes import wait_for

FILE = __file__


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 176), nn.BatchNorm1d(176)
        self.middle, self.again = nn.Linear(176, 176), nn.Linear(176, 176)
        self.again.weight = self.middle.weight
        self.requires_grad_(False)
        self.head = nn.Linear(176, 3)

    def forward(self, inputs):
        return self.head(self.again(self.middle(self.norm(self.first(inputs))).relu()))


def model(_info):
    network = Model()
    if Path("base.pt").exists():
        network.middle.load_state_dict(torch.load("base.pt"))
    return network


def samples(count):
    inputs = torch.randn(count, 4)
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


class Dies(ray_ddp.Callback):
    def before_step(self, run):
        if run.rank == 0 and str(run.step) == os.environ.get("DIE_AT"):
            # The first epoch's checkpoint is written in the background, and steps are quick.
            wait_for(lambda: any(Path("runs").glob("*/checkpoints/step-00000004/manifest.json")))
            os.kill(os.getpid(), signal.SIGKILL)


recipe = ray_ddp.Recipe(
    data=lambda _: (samples(32), samples(32)),
    model=model,
    callbacks=[Dies()],
    epochs=3,
    batch_size=8,
    lr=0.1,
)
