"""The samples on which a step is tried."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
import torch

from ray_ddp.data import nested
from ray_ddp.data.cutting import samples_at
from ray_ddp.data.loader import Collate, Loader
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.seeding import derive, seed_all, seed_generators
from ray_ddp.data.shards.dataset import probed_part
from ray_ddp.recipe import Batch, MapDataset
from ray_ddp.utils.reachable import generators_of

Read: TypeAlias = Callable[[int, int], Batch]  # collates the samples from one place to another
POOL = 32  # samples among which shorter ones are looked for


class Samples:
    """Draws small batches of a data set. It reseeds the random generators."""

    def __init__(
        self, dataset: MapDataset, collate: Collate | None, seed: int, device: torch.device
    ) -> None:
        self.dataset, self.collate = dataset, collate
        self._seed, self._device = seed, device
        self.generators = generators_of(dataset, collate)  # which the loader seeds by position

    def draw(self, count: int, *key: int | str, shorter: int = 0) -> Read:
        """Reads so many samples, which follow from the key.

        Where their sizes vary, the first `shorter` ones pad to less than all of them do.
        """
        dataset = probed_part(self.dataset)
        generator = np.random.default_rng(derive("check", *key))
        pool = max(count, POOL) if shorter and (self.collate or count == 2) else count
        indices = np.resize(generator.choice(len(dataset), min(pool, len(dataset)), False), pool)
        loader = Loader(dataset, [], self._seed, self._device, self.collate)
        samples = loader.samples(MicroBatch(0, -1, 0, indices))
        if samples is not None and shorter:
            order = _shorter_first(samples, shorter)[:count]
            indices, samples = indices[order], [samples[n] for n in order]

        def read(start: int, stop: int) -> Batch:
            own = None if samples is None else nested.map_tensors(torch.clone, samples[start:stop])
            return loader.collated(indices[start:stop], own)

        return read

    def batch(self, count: int, *key: int | str) -> Batch:
        """Returns one batch of so many samples."""
        read = self.draw(count, *key)
        self.seed()
        return read(0, count)

    def seed(self, *key: int) -> None:
        """Sets all generators to the same start."""
        seed_all("check", *key, device=self._device)
        seed_generators(self.generators, "check", *key)


class RowsOf(Samples):
    """Draws them from one batch that is collated already."""

    def __init__(self, batch: Batch, count: int, device: torch.device) -> None:
        super().__init__((), None, 0, device)
        self._batch, self._count = batch, count

    def draw(self, count: int, *key: int | str, shorter: int = 0) -> Read:
        order = np.random.default_rng(derive("check", *key)).permutation(self._count)
        places = np.resize(order, count).tolist()
        return lambda start, stop: samples_at(self._batch, self._count, places[start:stop])


def _shorter_first(samples: list[Batch], count: int) -> list[int]:
    """Orders them: so many of the shortest, then the largest of each axis, then the rest.

    Padding tells most on the shortest, as where it wins a maximum.
    """
    sizes = [list(_sizes(sample)) for sample in samples]
    if len(set(map(len, sizes))) > 1:
        sizes = [[sum(each)] for each in sizes]
    table = np.array(sizes).reshape(len(samples), -1)
    table = table[:, np.ptp(table, 0) > 0]
    shorter = np.lexsort(((table / table.max(0)).sum(1), (table == table.max(0)).sum(1)))[:count]
    return list(dict.fromkeys(map(int, (*shorter, *table.argmax(0), *range(len(samples))))))


def _sizes(value: Batch) -> Iterator[int]:
    """Yields the length of each axis and sequence in a sample."""
    if isinstance(value, Mapping | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _sizes(member)
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield from value.shape
    elif isinstance(value, str | list):
        yield len(value)
        for member in value if isinstance(value, list) else ():
            yield from getattr(member, "shape", ())
