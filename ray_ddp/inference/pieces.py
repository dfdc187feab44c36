"""Cuts data into the pieces that workers take. The cut does not depend on the workers."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from ray_ddp.data.sampler import Batching, MicroBatch

Item = TypeVar("Item")
Keys: TypeAlias = Mapping[str, Sequence[object]]  # columns that tell which sample a row is of


class Piece(NamedTuple):
    """The samples of one forward pass."""

    micro: MicroBatch
    samples: list[bytes] | None = None  # pickled, if the driver has read them
    keys: Keys | None = None  # if the driver has found them
    files: Sequence[tuple[Path, object]] = ()  # if each sample is one, with what tells its version

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.samples or ()))


class Absent(Exception):
    """This worker does not have the driver's data, and needs pieces with their samples."""


def groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yields so many at a time. As in training, a last item is not left by itself."""
    rest = iter(items)
    group = list(itertools.islice(rest, size))
    while group:
        following = list(itertools.islice(rest, size))
        if len(following) == 1 and size > 1:
            both, kept = group + following, size - 1 if size > 2 else size + 1
            group, following = both[:kept], both[kept:]
        yield group
        group = following


def micro_batches(cut: Batching) -> Iterator[MicroBatch]:
    """Yields those of `evaluation_rounds`, without holding the whole set's."""
    starts = range(0, cut.samples, cut.batch_size)
    batches = (range(start, min(start + cut.batch_size, cut.samples)) for start in starts)
    parts = (part for batch in batches for part in groups(batch, cut.micro_batch_size))
    return (MicroBatch.in_evaluation(np.array(part), slot) for slot, part in enumerate(parts))


def numbered(items: Iterable[Item], size: int) -> Iterator[tuple[MicroBatch, list[Item]]]:
    """Yields the `groups`, each with its place among all the items."""
    start = 0
    for slot, group in enumerate(groups(items, size)):
        yield MicroBatch.in_evaluation(np.arange(start, start := start + len(group)), slot), group
