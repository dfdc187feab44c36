"""A 784-128-64-10 perceptron on MNIST."""

import torch
from torch import nn

from ray_ddp.data.standard import read_mnist
from ray_ddp.data.transforms import Normalize
from ray_ddp.recipe import DataInfo, Recipe

normalize = Normalize([0.1307], [0.3081])


def perceptron(info: DataInfo) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 128), nn.ReLU(),
        nn.Linear(128, 64), nn.ReLU(),
        nn.Linear(64, info.num_classes),
    )  # fmt: skip


recipe = Recipe(
    data=lambda path: read_mnist(path, normalize, normalize),
    model=perceptron,
    optimizer=lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9, fused=True),
    epochs=1,
    batch_size=16,
    lr=0.001,
)
