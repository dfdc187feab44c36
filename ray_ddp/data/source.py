"""Where the engine gets the batches of its steps."""

import itertools
from collections.abc import Callable, Iterator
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
        """Yields the steps that follow. Use up each, and call `before_step`, before the next.

        It ends only where it finds that the step before was the last of its epoch.
        """

    def close(self) -> None:
        """Releases any processes and files."""


class MapSource:
    """The steps of a map-style data set. `loader` must draw from `sampler`.

    `follow` is called with the step at which an epoch begins or goes on, and may resize it.
    """

    def __init__(self, sampler: StepSampler, loader: Loader, follow: Callable[[int], None]) -> None:
        self._sampler, self._loader, self._follow = sampler, loader, follow

    def steps_after(self, step: int) -> Iterator[StepBatches]:
        sampler = self._sampler
        while True:
            self._follow(step)
            sampler.start_at(step)
            batches = iter(self._loader)
            for taken in sampler.steps():
                slots, shares, _ = sampler.cut(taken)
                some_sit_out = slots < sampler.num_replicas and not sampler.lockstep
                own = itertools.islice(batches, len(shares))
                yield StepBatches(sampler.size(taken), slots, len(shares), some_sit_out, own)
            step = sampler.steps().stop

    def close(self) -> None:
        self._loader.close()
