"""Trains a head, then unfreezes the backbone: two rates, OneCycle, and averaged weights.

python -m ray_ddp.train --recipe examples/fine_tune.py --num-workers 2

The small backbone stands for a pretrained one. --init-from would load its weights.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import TensorDataset, random_split
from torchmetrics.classification import MulticlassF1Score

from ray_ddp import Callback, Recipe


def data(path):
    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.Tensor(pixels / 16).view(-1, 1, 8, 8), torch.tensor(labels))
    return random_split(digits, [1280, 260, 257], torch.Generator().manual_seed(0))


def model(info):
    backbone = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten())
    # In evaluation mode, its BatchNorm keeps the statistics that it came with.
    return nn.Sequential(backbone.requires_grad_(False).eval(), nn.Linear(16 * 6 * 6, 10))


def optimizer(params, lr, model):
    groups = [{"params": model[1].parameters(), "name": "head"}]
    groups.append({"params": model[0].parameters(), "name": "backbone"})
    return torch.optim.AdamW(groups, lr)


def scheduler(optimizer, total_steps):
    lr = optimizer.defaults["lr"]
    return OneCycleLR(optimizer, [lr, lr / 10], total_steps)


class Unfreeze(Callback):
    def __init__(self, step):
        self.step = step

    def before_step(self, run):
        if run.step == self.step:
            run.model.requires_grad_(True)


recipe = Recipe(
    data=data,
    model=model,
    optimizer=optimizer,
    scheduler=scheduler,
    callbacks=[Unfreeze(step=20)],
    ema=0.9,
    metrics={"f1": MulticlassF1Score(10)},
    best="max:f1",
    epochs=8,
    lr=0.02,
)
