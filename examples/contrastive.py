"""Two towers learn to match the top of a digit with its bottom, as CLIP matches image and text.

python -m ray_ddp.train --recipe examples/contrastive.py --num-workers 2 --micro-batch-size 32

The loss is written for one process. Each sample still meets all 127 others of its batch.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import TensorDataset

from ray_ddp import Recipe


def data(path):
    tops, bottoms = torch.Tensor(load_digits().data / 16).chunk(2, dim=1)
    return TensorDataset(tops[:1536], bottoms[:1536]), TensorDataset(tops[1536:], bottoms[1536:])


def model(info):
    return nn.ModuleList(
        nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(2)
    )


def forward(towers, batch):
    return normalize(towers[0](batch[0])), normalize(towers[1](batch[1]))


class InfoNCE(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, tops, bottoms):
        logits = self.log_scale.exp() * tops @ bottoms.T
        partners = torch.arange(len(logits), device=logits.device)
        return (cross_entropy(logits, partners) + cross_entropy(logits.T, partners)) / 2


def retrieval(tops, bottoms):
    nearest = (tops @ bottoms.T).topk(10).indices
    return {"recall_at_10": (nearest == torch.arange(len(tops))[:, None]).sum() / len(tops)}


recipe = Recipe(
    data=data,
    model=model,
    forward=forward,
    loss=InfoNCE(),
    optimizer=lambda params, lr: torch.optim.AdamW(params, lr),
    score=retrieval,
    best="max:recall_at_10",
    epochs=15,
    batch_size=128,
    lr=0.005,
)
