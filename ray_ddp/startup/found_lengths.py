"""Finds the samples' lengths for a recipe that has no `length`, from what its collate pads.

Nothing here goes by time, since the answer changes dropout masks and rounding.
"""

import contextlib
import functools
import gc
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ray_ddp.data import nested
from ray_ddp.data.lengths import Measure
from ray_ddp.data.loader import Collate
from ray_ddp.data.seeding import derive, seed_all
from ray_ddp.recipe import Batch, MapDataset

LOOKED_AT = 64  # samples
HEAVY_SHARE = 0.3  # of padding, from which grouping pays
MAX_MEASURED = 200_000  # samples, of a set whose recipe has not asked for that
MAX_VALUES = 1 << 16  # of a mean sample that is cheap to read
# The modules through which Python reads files and sockets, or waits.
WAITING = {"_io", "io", "posix", "_socket", "_ssl", "select", "sqlite3", "_sqlite3", "time"}
# On a CPU, the calls for one parameter in a pass take as long as a token does in so many weights.
WEIGHTS_A_CALL = 2_500_000

Axes = Sequence[tuple[nested.Path, int]]


class Padding(NamedTuple):
    """What a few samples show of a training set."""

    share: float  # of a micro-batch's values, that the collate function adds
    axes: Axes  # of the batch's tensors, whose size follows the sample
    is_worth_measuring: bool  # the share is heavy, and the samples are small and in memory
    masked: float  # the share of a sample's own `attention_mask` that is zero


def probe_padding(dataset: MapDataset, collate: Collate, size: int) -> Padding:
    """Collates some samples one by one, and in micro-batches of that size."""
    generator = np.random.default_rng(derive("probe"))
    chosen, watched = generator.integers(len(dataset), size=(2, LOOKED_AT)).tolist()
    seed_all("probe")
    samples = [dataset[index] for index in chosen]  # which may also import, or open what it keeps
    alone = [_collated(collate, [sample]) for sample in samples]
    together = [_collated(collate, samples[n : n + size]) for n in range(0, LOOKED_AT, size)]
    first, *others = map(_sizes, alone)
    axes = [axis for axis in first if any(each.get(axis) != first[axis] for each in others)]
    values = _values_in(alone)
    share = 1 - values / _values_in(together)
    is_worth_it = share >= HEAVY_SHARE and values <= MAX_VALUES * LOOKED_AT
    is_worth_it = is_worth_it and _reads_from_memory(dataset, watched)
    return Padding(share, axes, is_worth_it, _masked_share(alone))


def measure_of(padding: Padding, collate: Collate, model: nn.Module) -> Measure:
    """Returns how to measure a sample, and the tokens that a further pass costs in that model."""
    tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
    sizes = [0 if each in tables else each.numel() for each in model.parameters()]
    pass_cost = WEIGHTS_A_CALL * len(sizes) // max(1, sum(sizes))
    return Measure(functools.partial(_length, collate, padding.axes), pass_cost)


def _length(collate: Collate, axes: Axes, sample: Batch) -> int:
    with contextlib.suppress(Exception):  # as for a sample that it drops
        sizes = _sizes(_collated(collate, [sample]))
        return max(sizes[axis] for axis in axes)
    return 1


def _collated(collate: Collate, samples: list[Batch]) -> Batch:
    """Hands over copies, since a collate function may change what it gets."""
    return collate(nested.map_tensors(torch.clone, samples))


def _sizes(batch: Batch) -> dict[tuple[nested.Path, int], int]:
    shapes = ((path, tensor.shape) for path, tensor in nested.tensors(batch))
    return {(path, axis): size for path, shape in shapes for axis, size in enumerate(shape)}


def _values_in(batches: list[Batch]) -> int:
    return sum(tensor.numel() for _, tensor in nested.tensors(batches))


def _masked_share(batches: list[Batch]) -> float:
    found = nested.tensors(batches)
    masks = [each.flatten() for path, each in found if path[-1] == "attention_mask"]
    return (torch.cat(masks) == 0).double().mean().item() if masks else 0.0


def _reads_from_memory(dataset: MapDataset, indices: list[int]) -> bool:
    """Watches the built-in functions that reading calls, on a thread that no profiler uses."""
    modules: set[str] = set()

    def note(_frame: FrameType, event: str, function: Batch) -> None:
        if event == "c_call":
            modules.add(function.__module__ or type(function.__self__).__module__)

    def read() -> None:
        sys.setprofile(note)
        for index in indices:
            if not modules & WAITING:
                dataset[index]
        sys.setprofile(None)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        if gc.isenabled():  # it may close some other file meanwhile
            gc.disable()
            stack.callback(gc.enable)
        return pool.submit(read).exception() is None and not modules & WAITING
