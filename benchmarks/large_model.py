"""A recipe of 100M parameters with AdamW. Each rank leaves its peak memory in a file."""

import atexit
import os
import resource
from pathlib import Path

import torch
from torch import nn

from ray_ddp import Recipe

WIDTH, LAYERS = 2048, 24


@atexit.register
def note_peak():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(f"peak-{os.environ.get('RANK', 0)}").write_text(str(peak))


def samples(count):
    return torch.utils.data.TensorDataset(torch.randn(count, WIDTH), torch.randint(9, (count,)))


recipe = Recipe(
    data=lambda _: (samples(16), samples(8)),
    model=lambda _: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))),
    optimizer=lambda parameters, lr: torch.optim.AdamW(parameters, lr),
    batch_size=8,
    lr=1e-5,
)
