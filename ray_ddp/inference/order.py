"""Tells whether a batch's outputs are in the order of its samples, which a `collate` may sort."""

import math

import numpy as np
import torch
from torch import Tensor

from ray_ddp.data import nested
from ray_ddp.inference.columns import Outputs
from ray_ddp.recipe import Batch, MapDataset

TRIED_SAMPLES = 8
ROUNDING = 0.05  # of the difference between samples, up to which two outputs count as the same


def tried(dataset: MapDataset, most: int) -> np.ndarray:
    """Returns the indices of a batch to take in both directions."""
    return np.linspace(0, len(dataset) - 1, min(len(dataset), TRIED_SAMPLES, most), dtype=int)


def has_rows(outputs: Outputs, count: int) -> bool:
    return bool(outputs) and all(len(each) == count for each in outputs.values())


def are_reversed(forth: Outputs, back: Outputs, count: int) -> bool:
    """Tells whether the rows of one are those of the other in reverse, to rounding."""
    turned, shifted = (
        distance(forth, _reordered(back, np.roll(np.arange(count)[::-1], shift)))
        for shift in (0, 1)
    )
    return turned <= ROUNDING * shifted and math.isfinite(turned)


def _reordered(outputs: Outputs, order: np.ndarray) -> Outputs:
    return {
        name: each[order.tolist()] if isinstance(each, Tensor) else [each[n] for n in order]
        for name, each in outputs.items()
    }


def distance(one: Batch, other: Batch) -> float:
    """Sums the differences of all numbers. Unlike shapes or texts are infinitely far apart."""
    if isinstance(one, Tensor | np.ndarray) and isinstance(other, Tensor | np.ndarray):
        if one.shape != other.shape:
            return math.inf
        difference = torch.as_tensor(one).double() - torch.as_tensor(other).double()
        return float(difference.abs().nansum())
    ours, theirs = nested.members_of(one), nested.members_of(other)
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        return 0.0 if ours is theirs is None and one == other else math.inf
    return sum(distance(ours[key], theirs[key]) for key in ours)
