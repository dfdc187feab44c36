"""Which samples make up each step, and which rank computes them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from ray_ddp.data.seeding import derive


class MicroBatch(NamedTuple):
    epoch: int  # -1 in evaluation
    step: int  # steps taken before this one
    slot: int  # position among the step's micro-batches
    indices: np.ndarray
    filler: bool = False  # repeats another rank's samples and has no weight


@dataclass(frozen=True)
class Batching:
    """How an epoch is cut into steps, and a step into micro-batches. Workers play no part."""

    samples: int
    batch_size: int
    micro_batch_size: int

    @cached_property
    def steps_per_epoch(self) -> int:
        full, rest = divmod(self.samples, self.batch_size)
        # BatchNorm refuses one sample, so a lone last one joins the step before.
        return max(1, full + (rest > 1))

    def span(self, step: int) -> tuple[int, int]:
        """The step's slice of its epoch's order."""
        within = step % self.steps_per_epoch
        start = within * self.batch_size
        last = within == self.steps_per_epoch - 1
        return start, self.samples if last else start + self.batch_size

    def size(self, step: int) -> int:
        start, stop = self.span(step)
        return stop - start

    def micro_batches(self, size: int) -> int:
        wanted = -(-size // self.micro_batch_size)
        return wanted if self.micro_batch_size == 1 else max(1, min(wanted, size // 2))


def default_micro_batch_size(batch_size: int, workers: int) -> int:
    return min(batch_size, max(2, -(-batch_size // workers)))


class StepSampler(DistributedSampler):
    """Yields this rank's micro-batches of one epoch. No sample is padded, repeated or dropped.

    With `fill`, ranks that would sit out a round get a weightless filler: SyncBatchNorm needs
    every rank in every forward pass.
    """

    def __init__(
        self, batching: Batching, rank: int, world_size: int, seed: int, fill: bool = False
    ) -> None:
        super().__init__(range(batching.samples), world_size, rank, seed=seed)  # type: ignore[arg-type]
        self.batching = batching
        self.fill = fill
        self.first_step = 0

    def set_epoch(self, epoch: int) -> None:
        self.start_at(epoch * self.batching.steps_per_epoch)

    def start_at(self, step: int) -> None:
        self.epoch = step // self.batching.steps_per_epoch
        self.first_step = step

    def slots(self, size: int) -> range:
        """This rank's share of a step of `size` samples."""
        count = self.batching.micro_batches(size)
        if self.fill:
            count += -count % self.num_replicas
        return range(self.rank, count, self.num_replicas)

    def steps(self) -> range:
        """The steps that are left of the epoch, each as the number taken before it."""
        return range(self.first_step, (self.epoch + 1) * self.batching.steps_per_epoch)

    def __iter__(self) -> Iterator[MicroBatch]:
        # Seed 0 gives DistributedSampler's own order, so a ported script keeps its batches. Other
        # seeds are scattered: in its seed + epoch, seed 1 would replay seed 0 one epoch early.
        offset = self.seed and derive(self.seed, "order")
        generator = torch.Generator().manual_seed(offset + self.epoch)
        order = torch.randperm(self.batching.samples, generator=generator).numpy()
        for step in self.steps():
            start, stop = self.batching.span(step)
            size = stop - start
            count = self.batching.micro_batches(size)
            for slot in self.slots(size):
                part = slot % count
                indices = order[start + part * size // count : start + (part + 1) * size // count]
                yield MicroBatch(self.epoch, step, slot, indices, filler=slot >= count)

    def __len__(self) -> int:
        return sum(len(self.slots(self.batching.size(step))) for step in self.steps())


def evaluation_batches(samples: int, size: int, rank: int, world_size: int) -> list[MicroBatch]:
    """This rank's share of a validation set, cut the same way for any number of workers."""
    starts = itertools.islice(enumerate(range(0, samples, size)), rank, None, world_size)
    return [MicroBatch(-1, -1, slot, np.arange(at, min(at + size, samples))) for slot, at in starts]
