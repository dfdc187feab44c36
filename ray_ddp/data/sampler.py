"""Which samples make up each step, and which rank computes them."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from ray_ddp.data.lengths import Lengths, dealt
from ray_ddp.data.mixture import MixedOrder, MixedSets
from ray_ddp.data.permutation import LazyOrder
from ray_ddp.data.seeding import derive
from ray_ddp.data.shards.dataset import ShardedDataset
from ray_ddp.data.shards.order import BlockOrder

REPRODUCIBLE_WORKERS = 4  # that a --reproducible run keeps busy by default
KEPT_CUTS = 64
MAX_LISTED_SAMPLES = 1 << 25  # a larger set's shuffle is computed step by step

Order: TypeAlias = np.ndarray | LazyOrder | BlockOrder | MixedOrder  # of an epoch, to be sliced


class MicroBatch(NamedTuple):
    epoch: int  # -1 in evaluation
    step: int  # steps taken before this one
    slot: int  # position among the step's micro-batches
    indices: np.ndarray
    draw: int | None = None  # where its places begin, in an epoch that may repeat samples
    places: np.ndarray | None = None  # if grouped by length, each one's place, counted from `draw`
    blocks: list[int] | None = None  # of a sharded set: those to have at hand now, or soon
    uncollated: bool = False  # whether the loader is to give its samples as they are

    @classmethod
    def in_evaluation(cls, indices: np.ndarray, slot: int = 0) -> "MicroBatch":
        """Returns one that belongs to no epoch or step."""
        return cls(-1, -1, slot, indices)


class Share(NamedTuple):
    """The samples of one forward pass, as a slice of their batch."""

    slot: int
    start: int
    stop: int


class Cut(NamedTuple):
    """A rank's view of how one step is cut."""

    slots: int  # micro-batches, on all ranks
    shares: list[Share]
    places: np.ndarray | None = None  # of the step's samples, in the order that the shares slice


@dataclass(frozen=True)
class Batching:
    """How an epoch is cut into steps, and a step into micro-batches. Workers play no part."""

    samples: int
    batch_size: int
    micro_batch_size: int
    drop_last: bool = False
    consecutive: bool = False  # whether a rank's micro-batches are, in place of being dealt in turn

    @cached_property
    def steps_per_epoch(self) -> int:
        full, rest = divmod(self.samples, self.batch_size)
        # BatchNorm refuses one sample, so a lone last one joins the step before.
        return max(1, full + (rest > 1 and not self.drop_last))

    def span(self, step: int) -> tuple[int, int]:
        """The step's slice of its epoch's order."""
        within = step % self.steps_per_epoch
        start = within * self.batch_size
        last = within == self.steps_per_epoch - 1 and not self.drop_last
        return start, self.samples if last else start + self.batch_size

    def size(self, step: int) -> int:
        start, stop = self.span(step)
        return stop - start

    def micro_batches(self, size: int) -> int:
        wanted = -(-size // self.micro_batch_size)
        return wanted if self.micro_batch_size == 1 else max(1, min(wanted, size // 2))

    def shares(self, size: int, rank: int, ranks: int) -> list[Share]:
        """Returns a rank's forward passes in a batch of `size` samples."""
        count = self.micro_batches(size)
        slots = run_of(rank, ranks, count) if self.consecutive else range(rank, count, ranks)
        return [Share(n, n * size // count, (n + 1) * size // count) for n in slots]


def run_of(rank: int, ranks: int, count: int) -> range:
    """Returns a rank's share of so many slots, where each rank has some in a row."""
    return range(-(-rank * count // ranks), -(-(rank + 1) * count // ranks))


def default_micro_batch_size(batch_size: int, workers: int) -> int:
    return min(batch_size, max(2, -(-batch_size // workers)))


class StepSampler(DistributedSampler):
    """Yields this rank's micro-batches of one epoch. No sample is padded or repeated.

    With `weights`, an epoch is as many samples as the set has, drawn with replacement. Once it
    has `lengths`, a step's samples are grouped by those. A `dataset` of shards is shuffled by its
    blocks.
    """

    def __init__(
        self,
        batching: Batching,
        rank: int,
        world_size: int,
        seed: int,
        shuffle: bool = True,
        weights: Tensor | None = None,
        dataset: object = None,
    ) -> None:
        super().__init__(range(batching.samples), world_size, rank, shuffle, seed)  # type: ignore[arg-type]
        self.batching, self.weights, self.uncollated = batching, weights, False
        self._shards = dataset.reader if isinstance(dataset, ShardedDataset) else None
        self._mixed = dataset if isinstance(dataset, MixedSets) else None
        self._is_lazy = batching.samples > MAX_LISTED_SAMPLES
        self.first_step = 0
        self.origin = 0, 0  # the step and the epoch from which `batching` holds
        self.lengths: Lengths | None = None
        self._by_size: dict[int, Cut] = {}
        self._by_step: dict[int, Cut] = {}  # the latest few, for a loader that reads ahead
        self._order: tuple[int, Order] | None = None

    def set_epoch(self, epoch: int) -> None:
        self.start_at(self._start_of(epoch))

    def start_at(self, step: int) -> None:
        self.epoch = self.origin[1] + (step - self.origin[0]) // self.batching.steps_per_epoch
        self.first_step = step

    def resize(self, samples: int, step: int, epoch: int) -> None:
        """Gives the set another size from that epoch on, which begins after that step."""
        self.batching = dataclasses.replace(self.batching, samples=samples)
        self.origin, self._order, self._by_step = (step, epoch), None, {}

    def span(self, step: int) -> tuple[int, int]:
        """Returns the step's slice of its epoch's order."""
        return self.batching.span(step - self.origin[0])

    def size(self, step: int) -> int:
        return self.batching.size(step - self.origin[0])

    def _start_of(self, epoch: int) -> int:
        return self.origin[0] + (epoch - self.origin[1]) * self.batching.steps_per_epoch

    def cut(self, step: int) -> Cut:
        """Returns this rank's part of a step of the epoch."""
        if self.lengths:
            if step not in self._by_step:
                if len(self._by_step) >= KEPT_CUTS:
                    del self._by_step[next(iter(self._by_step))]
                self._by_step[step] = self._by_length(step, self.lengths)
            return self._by_step[step]
        if (size := self.size(step)) not in self._by_size:
            shares = self.batching.shares(size, self.rank, self.num_replicas)
            self._by_size[size] = Cut(self.batching.micro_batches(size), shares)
        return self._by_size[size]

    def _by_length(self, step: int, lengths: Lengths) -> Cut:
        batching, rank, ranks = self.batching, self.rank, self.num_replicas
        indices = self.order()[slice(*self.span(step))]
        lanes = batching.micro_batches(len(indices))
        places, groups = lengths.grouped(indices, batching.micro_batch_size, lanes)
        in_a_row = run_of(rank, ranks, len(groups))
        slots = in_a_row if batching.consecutive else dealt(groups, ranks)[rank]
        return Cut(len(groups), [Share(n, groups[n].start, groups[n].stop) for n in slots], places)

    def samples_between(self, first: int, last: int) -> np.ndarray:
        """Returns, in order, at least the samples that take a run from one step to the other."""
        if last - first >= self.batching.steps_per_epoch:
            return np.arange(self.batching.samples)
        is_used = np.zeros(self.batching.samples, bool)
        for step in range(first, last):
            self.start_at(step)
            is_used[self.order()[slice(*self.span(step))]] = True
        return is_used.nonzero()[0]

    def steps(self) -> range:
        """The steps that are left of the epoch, each as the number taken before it."""
        return range(self.first_step, self._start_of(self.epoch + 1))

    def order(self) -> Order:
        """The epoch's samples."""
        if self._order is None or self._order[0] != self.epoch:
            self._order = None  # frees the last epoch's first
            self._order = self.epoch, self._drawn()
        return self._order[1]

    def _drawn(self) -> Order:
        # Seed 0 gives DistributedSampler's own order, so a ported script keeps its batches. Other
        # seeds are scattered: in its seed + epoch, seed 1 would replay seed 0 one epoch early.
        offset, samples = self.seed and derive(self.seed, "order"), self.batching.samples
        generator = torch.Generator().manual_seed(offset + self.epoch)
        if self.weights is not None:
            return torch.multinomial(self.weights, samples, True, generator=generator).numpy()
        if self._mixed is not None:
            return MixedOrder(self._mixed, self.epoch, self.seed if self.shuffle else None)
        key = derive(self.seed, "order", self.epoch) if self.shuffle else None
        if self._shards:
            return BlockOrder(self._shards.layout, key)
        if self._is_lazy or not self.shuffle:
            return LazyOrder(samples, key)
        return torch.randperm(samples, generator=generator).numpy()

    def __iter__(self) -> Iterator[MicroBatch]:
        order, blocks, planned = self.order(), None, 0
        ahead = self._shards.ahead if self._shards else 0
        for step in self.steps():
            (first, end), cut = self.span(step), self.cut(step)
            if isinstance(order, BlockOrder | MixedOrder) and end > planned:
                planned = max(end, first + order.stretch)
                blocks = order.blocks(first, planned, ahead)
            samples = order[first:end]
            for slot, start, stop in cut.shares:
                if cut.places is None:
                    draw, places, indices = first + start, None, samples[start:stop]
                else:
                    draw, places = first, cut.places[start:stop]
                    indices = samples[places]
                repeats = None if self.weights is None and self._mixed is None else draw
                yield MicroBatch(
                    self.epoch, step, slot, indices, repeats, places, blocks, self.uncollated
                )

    def __len__(self) -> int:
        return sum(len(self.cut(step).shares) for step in self.steps())


def evaluation_rounds(
    batching: Batching,
    rank: int,
    ranks: int,
    lengths: Lengths | None = None,
) -> list[MicroBatch | None]:
    """Returns this rank's micro-batch of a validation set in each round, or None if it sits out.

    Round by round and rank by rank they are the set in order, or with `lengths` each of its batches
    from the longest sample on. None spans two batches.
    """
    samples, size = batching.samples, batching.micro_batch_size
    starts = range(0, samples, batching.batch_size)
    batches = [(start, min(start + batching.batch_size, samples)) for start in starts]
    cuts: list[tuple[int, int]] = []
    for start, stop in batches:
        edges = [*range(start, stop, size), stop]
        if size > 1 and len(edges) > 2 and stop - edges[-2] == 1:  # as in training, no lone sample
            edges[-2:-1] = [stop - 2] if size > 2 else []
        cuts += itertools.pairwise(edges)
    order = np.arange(samples)
    if lengths:
        order = np.concat([a + lengths.longest_first(order[a:b]) for a, b in batches])

    def micro_batch(slot: int) -> MicroBatch:
        indices = order[slice(*cuts[slot])]
        return MicroBatch.in_evaluation(indices, slot)._replace(places=indices if lengths else None)

    slots = range(rank, len(cuts) + -len(cuts) % ranks, ranks)
    return [micro_batch(slot) if slot < len(cuts) else None for slot in slots]
