"""VGG11 with BatchNorm on CIFAR-10."""

import torch
from torch import nn

from ray_ddp.data.standard import read_cifar10
from ray_ddp.data.transforms import Compose, Normalize, RandomCrop, RandomHorizontalFlip
from ray_ddp.recipe import DataInfo, Recipe

STAGES = ((64,), (128,), (256, 256), (512, 512), (512, 512))

normalize = Normalize([v / 255 for v in (125.3, 123.0, 113.9)], [v / 255 for v in (63, 62.1, 66.7)])
augment = Compose([RandomCrop(32, padding=4), RandomHorizontalFlip(), normalize])


def vgg11(info: DataInfo) -> nn.Module:
    model, channels = nn.Sequential(), 3
    for stage in STAGES:
        for width in stage:
            model.append(nn.Conv2d(channels, width, 3, padding=1))
            model.append(nn.BatchNorm2d(width)).append(nn.ReLU(inplace=True))
            channels = width
        model.append(nn.MaxPool2d(2))
    return model.append(nn.Flatten()).append(nn.Linear(channels, info.num_classes))


recipe = Recipe(
    data=lambda path: read_cifar10(path, augment, normalize),
    model=vgg11,
    optimizer=lambda params, lr: torch.optim.SGD(
        params, lr, momentum=0.9, weight_decay=1e-4, fused=True
    ),
    epochs=30,
    batch_size=256,
    lr=0.1,
    # At a constant 0.1 the first epoch ends near chance.
    schedule="cosine",
    warmup_steps=200,
    seed=5000,
    channels_last=True,
)
