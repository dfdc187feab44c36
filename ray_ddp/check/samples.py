"""The samples on which a step is tried."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch

from ray_ddp.data import nested
from ray_ddp.data.loader import Collate, Loader
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.seeding import derive, seed_all, seed_generators
from ray_ddp.data.shards.dataset import probed_part
from ray_ddp.recipe import Batch, MapDataset
from ray_ddp.utils.reachable import generators_of

Read: TypeAlias = Callable[[int, int], Batch]  # collates the samples from one place to another


class Samples:
    """Draws small batches of a data set. It reseeds the random generators."""

    def __init__(
        self, dataset: MapDataset, collate: Collate | None, seed: int, device: torch.device
    ) -> None:
        self.dataset, self.collate = dataset, collate
        self._seed, self._device = seed, device
        self.generators = generators_of(dataset, collate)  # which the loader seeds by position

    def draw(self, count: int, *key: int | str) -> Read:
        """Reads so many samples, which follow from the key."""
        dataset = probed_part(self.dataset)
        generator = np.random.default_rng(derive("check", *key))
        indices = np.resize(generator.choice(len(dataset), min(count, len(dataset)), False), count)
        loader = Loader(dataset, [], self._seed, self._device, self.collate)
        samples = loader.samples(MicroBatch(0, -1, 0, indices))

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
