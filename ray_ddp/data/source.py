"""Where the engine gets the batches of its steps."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import MicroBatch, StepSampler
from ray_ddp.recipe import Batch


class StepBatches(NamedTuple):
    """This rank's share of one step."""

    samples: int  # of the whole step, on all ranks
    slots: int  # its micro-batches, on all ranks
    length: int  # of `batches`; it may be 0
    some_sit_out: bool  # whether it is 0 on any rank
    batches: Iterator[tuple[MicroBatch, Batch]]


class BatchSource(Protocol):
    def steps_after(self, step: int) -> Iterator[StepBatches]:
        """Yields the steps that follow, to the end of their epoch. Use up each before the next."""

    def close(self) -> None:
        """Releases any processes and files."""


class MapSource:
    """The steps of a map-style data set. `loader` must draw from `sampler`."""

    def __init__(self, sampler: StepSampler, loader: Loader) -> None:
        self._sampler, self._loader = sampler, loader

    def steps_after(self, step: int) -> Iterator[StepBatches]:
        self._sampler.start_at(step)
        batches = iter(self._loader)
        for taken in self._sampler.steps():
            samples = self._sampler.batching.size(taken)
            slots, shares, _ = self._sampler.cut(taken)
            length = len(shares)
            some_sit_out = slots < self._sampler.num_replicas and not self._sampler.lockstep
            own = itertools.islice(batches, length)
            yield StepBatches(samples, slots, length, some_sit_out, own)

    def close(self) -> None:
        self._loader.close()
