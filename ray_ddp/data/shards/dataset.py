"""The data set that `read_shards` and `read_tokens` return."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

import numpy as np
from torch.utils.data import Dataset, Subset

from ray_ddp.data.permutation import LazyOrder
from ray_ddp.data.shards.columns import Kind
from ray_ddp.data.shards.identity import ShardMark
from ray_ddp.data.shards.reader import BlockReader, Lease
from ray_ddp.recipe import Batch, MapDataset
from ray_ddp.utils.reachable import instances_of

PROBED_SAMPLES = 64
FEWEST_PROBED, MOST_PROBED = 4, 16  # blocks
PROBED_SHARE, PROBED_BYTES = 32, 64 << 20  # between those, one block in so many, up to this


class _Probed:
    """A few samples from all over a set, which stay in memory once they are read."""

    __slots__ = ("indices", "samples")  # so that undoing a probe leaves them

    def __init__(self, reader: BlockReader) -> None:
        layout = reader.layout
        affordable = PROBED_BYTES * len(layout) // max(1, layout.bytes)
        count = max(FEWEST_PROBED, min(MOST_PROBED, len(layout) // PROBED_SHARE, affordable))
        count = max(count, -(-PROBED_SAMPLES * len(layout) // layout.samples))
        blocks = np.unique(layout.blocks_of(np.arange(count) * (layout.samples / count)))
        parts = [
            layout.firsts[block] + LazyOrder(int(layout.rows[block]), 0)[:PROBED_SAMPLES]
            for block in blocks
        ]
        turns = np.argsort(np.concat([np.arange(len(part)) for part in parts]), kind="stable")
        self.indices: list[int] = sorted(np.concat(parts)[turns[:PROBED_SAMPLES]].tolist())
        self.samples: dict[int, object] = {}


class ReadByBlocks(Dataset):
    """A set whose samples may lie in blocks, which are best read in an order of their own."""

    def lease(self, blocks: Sequence[int], leases: dict[int, Lease]) -> None:
        """Is `BlockReader.lease`, for the blocks that the set's order names."""
        raise NotImplementedError

    def probed(self) -> MapDataset:
        """Returns the samples that are cheap to read in any order."""
        raise NotImplementedError


class ShardedDataset(ReadByBlocks):
    """A map-style Dataset whose samples are numbered through its files in order.

    Reading neighbours is quick, and any other sample costs the fetching of its block.
    """

    columns: Mapping[str, Kind] = MappingProxyType({})  # of a table
    nulls: Mapping[str, int] = MappingProxyType({})  # by column, a block with a missing value
    classes_are_stated = False  # by the files, and not by the user
    # Reads other files with the same settings, but without the transform.
    read_alike: Callable[[Sequence[str]], "ShardedDataset"]

    def __init__(
        self,
        reader: BlockReader,
        marks: Sequence[ShardMark],
        transform: Callable[[Batch], Batch] | None,
        classes: Sequence[str] = (),
    ) -> None:
        self.reader, self.transform = reader, transform
        self.classes = tuple(str(name) for name in classes)
        self.marks = np.array(marks, object)  # an array, into which the dry run does not look
        self._probed = _Probed(reader)

    def __len__(self) -> int:
        return self.reader.layout.samples

    def __getitem__(self, index: int) -> Batch:
        index = range(len(self))[operator.index(index)]
        if index in self._probed.samples:
            sample = copy.deepcopy(self._probed.samples[index])
        else:
            (sample,) = self.stored([index])
        return self.transform(sample) if self.transform else sample

    def stored(self, indices: Sequence[int], keep: bool = True) -> list[Batch]:
        """Returns those samples as they are before the transform."""
        layout, samples, wanted = self.reader.layout, self.reader.samples, np.array(indices)
        blocks = layout.blocks_of(wanted)
        rows = (wanted - layout.firsts[blocks]).tolist()
        opened = {block: samples(block, keep) for block in dict.fromkeys(blocks.tolist())}
        return [opened[block](row) for block, row in zip(blocks.tolist(), rows, strict=True)]

    def lease(self, blocks: Sequence[int], leases: dict[int, Lease]) -> None:
        self.reader.lease(blocks, leases)

    def probed(self) -> MapDataset:
        probed = self._probed
        if len(probed.samples) < len(probed.indices):
            blocks = self.reader.layout.blocks_of(np.array(probed.indices))
            for block in np.unique(blocks):
                indices = np.array(probed.indices)[blocks == block].tolist()
                probed.samples.update(zip(indices, self.stored(indices, keep=False), strict=True))
        return Subset(self, probed.indices)


def probed_part(dataset: MapDataset) -> MapDataset:
    """Returns what a probe may pick samples from at will. Of shards, that is a few samples."""
    return dataset.probed() if isinstance(dataset, ReadByBlocks) else dataset


def shards_in(dataset: object) -> list[ShardedDataset]:
    """Returns the set itself if it is sharded, or else the sharded sets that it wraps."""
    if isinstance(dataset, ShardedDataset):
        return [dataset]
    return instances_of((ShardedDataset,), dataset)


def allows_random_access(dataset: object) -> bool:
    """Is false if reading the set in any order would fetch the same blocks again and again."""
    return all(each.reader.layout.fits_in_memory for each in shards_in(dataset))


def shard_marks(dataset: object) -> list[list[str]]:
    return [mark for each in shards_in(dataset) for mark in each.marks.tolist()]
