"""Two 5 x 5 convolutions with dropout on MNIST."""

import torch
from torch import nn

from ray_ddp.data.standard import read_mnist
from ray_ddp.data.transforms import Normalize
from ray_ddp.recipe import DataInfo, Recipe

normalize = Normalize([0.1307], [0.3081])


def convnet(info: DataInfo) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU(),
        nn.Conv2d(10, 20, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU(),
        nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Dropout(), nn.Linear(50, info.num_classes),
    )  # fmt: skip


recipe = Recipe(
    data=lambda path: read_mnist(path, normalize, normalize),
    model=convnet,
    optimizer=lambda params, lr: torch.optim.SGD(params, lr, momentum=0.5, fused=True),
    epochs=10,
    batch_size=64,
    lr=0.01,
    channels_last=True,
)
