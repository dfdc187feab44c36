"""The data and the model that ddp_script.py and recipe.py share: a small regression."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def houses() -> TensorDataset:
    generator = torch.Generator().manual_seed(7)
    features = torch.randn(960, 8, generator=generator)
    prices = features[:, :1] * features[:, 1:2] + features[:, 2:].sum(1, keepdim=True)
    return TensorDataset(features, prices)


def price_model(width: int = 32) -> nn.Module:
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 1))
