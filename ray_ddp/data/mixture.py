"""`mix`: several data sets as one, in stated proportions. The order is part of the format.

A run's samples form one line, across its epochs. Whole-number arithmetic deals the line's places
out to the sets, evenly, and each set fills its places with one shuffled pass after another.
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import cast

import numpy as np
from torch.utils.data import ConcatDataset, Dataset

from ray_ddp.data.permutation import LazyOrder, permuted
from ray_ddp.data.seeding import derive
from ray_ddp.data.shards.dataset import ReadByBlocks, ShardedDataset, probed_part
from ray_ddp.data.shards.order import STRETCH, BlockOrder
from ray_ddp.data.shards.reader import Lease
from ray_ddp.data.streams.kinds import is_stream
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch, MapDataset
from ray_ddp.utils.parsers import positive

MAX_SETS, LEAST_SHARE = 1000, 1e-6
MAX_DENOMINATOR = 1 << 22  # times a place in the line, it must fit 63 bits


def mix(
    sets: Mapping[str, MapDataset], weights: Mapping[str, float] | Sequence[float]
) -> "Mixture":
    """Returns a training set that draws from each of the sets in proportion to its weight.

    Every batch has these proportions, to within a few samples. An epoch has as many samples as the
    sets have together, and no set repeats a sample before it has given all of them.

    Args:
        sets: Map-style data sets by name, such as those of `read_shards` and `read_tokens`.
        weights: A number above 0 for each set, by name or in the same order. Their sum may be any.

    Raises:
        InputError: If a set is a stream or empty, or the weights do not fit the sets.
    """
    if not (isinstance(sets, Mapping) and 0 < len(sets) <= MAX_SETS):
        raise InputError(f"mix takes 1 to {MAX_SETS:,} sets by name: {{'web': a, 'code': b}}.")
    for name, dataset in sets.items():
        if is_stream(dataset) or isinstance(dataset, Mixture) or not hasattr(dataset, "__len__"):
            raise InputError(
                f"mix takes map-style sets, and {name!r} is a {type(dataset).__name__}. Read files "
                "with read_shards, and list all the sets in one call of mix."
            )
        if not len(dataset):
            raise InputError(f"the set {name!r} of the mix is empty. Check --data.")
    try:
        named = weights if isinstance(weights, Mapping) else dict(zip(sets, weights, strict=True))
        shares = {name: positive(named[name]) for name in sets}
        if len(named) != len(sets) or min(shares.values()) < LEAST_SHARE * sum(shares.values()):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"mix needs a weight for each of {', '.join(map(repr, sets))}, of at least a millionth "
            f"of their sum, and got {weights!r:.200}. Leave out a set that is not to be used."
        ) from None
    return Mixture(MixedSets(sets, shares))


class MixedSets(ConcatDataset, ReadByBlocks):
    """A mixture's sets one after another, as a run reads them in the order of `MixedOrder`."""

    def __init__(self, sets: Mapping[str, MapDataset], weights: Mapping[str, float]) -> None:
        super().__init__(cast(list[Dataset], list(sets.values())))
        self.names, numbers = list(map(str, sets)), list(weights.values())
        self.stated = [
            f"{name} {number / math.fsum(numbers):.6g}"
            for name, number in zip(self.names, numbers, strict=True)
        ]
        self.firsts = [0, *self.cumulative_sizes]
        self.sizes = np.diff(self.firsts).tolist()
        # Each set's share of the places that the sets before it leave.
        self._shares = [
            Fraction(number / math.fsum(numbers[n:])).limit_denominator(MAX_DENOMINATOR)
            for n, number in enumerate(numbers)
        ]

    def __len__(self) -> int:
        if [len(cast(MapDataset, each)) for each in self.datasets] != self.sizes:
            raise InputError("a set of the mix has changed its length. Keep the lengths fixed.")
        return super().__len__()

    def counts(self, places: np.ndarray) -> Iterator[np.ndarray]:
        """Yields for each set how many samples it has given before each of these places."""
        for share in self._shares:
            own = (places * share.numerator + share.denominator // 2) // share.denominator
            places = places - own
            yield own

    def probed(self) -> MapDataset:
        return ConcatDataset([probed_part(each) for each in self.datasets])  # type: ignore[arg-type, misc]

    def lease(self, blocks: Sequence[int], leases: dict[int, Lease]) -> None:
        for number, dataset in enumerate(self.datasets):
            if isinstance(dataset, ShardedDataset):
                held = [block for block in leases if block % MAX_SETS == number]
                own = {block // MAX_SETS: leases.pop(block) for block in held}
                dataset.lease([b // MAX_SETS for b in blocks if b % MAX_SETS == number], own)
                leases.update({block * MAX_SETS + number: each for block, each in own.items()})


class Mixture(Dataset):
    """What `mix` returns. Read by index, it is one fixed epoch in the stated proportions."""

    def __init__(self, parts: MixedSets) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: int) -> Batch:
        index, parts = range(len(self))[operator.index(index)], self.parts
        counts = enumerate(parts.counts(np.array([index, index + 1])))
        number, place = next((n, each[:1]) for n, each in counts if each[1] > each[0])
        size = np.array([parts.sizes[number]])
        return parts.datasets[number][int(permuted(place % size, size, np.zeros(1, np.uint64))[0])]


class MixedOrder:
    """An epoch's samples, which is sliced as an array of them would be."""

    def __init__(self, parts: MixedSets, epoch: int, seed: int | None) -> None:
        """Without a seed, each set is read in its own order."""
        self._parts, self._seed, self._samples = parts, seed, len(parts)
        self._first = epoch * self._samples
        self._passes: list[dict[int, LazyOrder | BlockOrder]] = [{} for _ in parts.datasets]
        orders = (self._pass(number, 0) for number in range(len(parts.datasets)))
        self.stretch = min([STRETCH, *(o.stretch for o in orders if isinstance(o, BlockOrder))])

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._samples)
        indices = np.empty(stop - start, np.int64)
        for number, counts in enumerate(
            self._parts.counts(self._first + np.arange(start, stop + 1))
        ):
            if counts[-1] > counts[0]:
                own = [order[a:b] for order, a, b in self._spans(number, counts[0], counts[-1])]
                indices[np.diff(counts) > 0] = self._parts.firsts[number] + np.concat(own)
        return indices

    def blocks(self, start: int, stop: int, _ahead: int) -> list[int]:
        """Is `BlockOrder.blocks`. The last digits of a block's number are those of its set."""
        ends, found = self._first + np.array([start, min(stop, self._samples)]), list[int]()
        sets = list(enumerate(zip(self._parts.datasets, self._parts.counts(ends), strict=True)))
        for number, (dataset, (first, last)) in sets:
            # One sample at least, so that a rare set keeps its blocks.
            for order, a, b in self._spans(number, first, max(last, first + 1)):
                if isinstance(order, BlockOrder) and isinstance(dataset, ShardedDataset):
                    own = order.blocks(a, b, dataset.reader.ahead // len(sets))
                    found += [block * MAX_SETS + number for block in own]
        return found

    def _spans(
        self, number: int, first: int, last: int
    ) -> Iterator[tuple[LazyOrder | BlockOrder, int, int]]:
        """Yields the passes, each with a slice of it, that make up a stretch of a set's samples."""
        size, first, last = self._parts.sizes[number], int(first), int(last)
        for turn in range(first // size, -(-last // size)):
            yield (
                self._pass(number, turn),
                max(first - turn * size, 0),
                min(last - turn * size, size),
            )

    def _pass(self, number: int, turn: int) -> LazyOrder | BlockOrder:
        kept, dataset = self._passes[number], self._parts.datasets[number]
        if turn not in kept:
            if len(kept) > 1:
                del kept[min(kept)]
            name = self._parts.names[number]
            key = None if self._seed is None else derive(self._seed, "mix", name, turn)
            if isinstance(dataset, ShardedDataset):
                kept[turn] = BlockOrder(dataset.reader.layout, key)
            else:
                kept[turn] = LazyOrder(self._parts.sizes[number], key)
        return kept[turn]
