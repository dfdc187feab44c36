"""A small convnet on scikit-learn's handwritten digits. Needs no download."""

import torch
from torch import nn

from ray_ddp.data.standard import read_digits
from ray_ddp.data.transforms import Normalize
from ray_ddp.recipe import DataInfo, Recipe

normalize = Normalize([0.305], [0.376])


def convnet(info: DataInfo) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(),
        nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 4 * 4, info.num_classes),
    )  # fmt: skip


recipe = Recipe(
    data=lambda path: read_digits(normalize, normalize),
    model=convnet,
    optimizer=lambda params, lr: torch.optim.AdamW(params, lr, fused=True),
    epochs=10,
    batch_size=64,
    lr=5e-3,
    channels_last=True,
)
