"""Where the engine gets the batches of its steps."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import MicroBatch, StepSampler
from ray_ddp.recipe import Batch


class StepBatches(NamedTuple):
    """This rank's share of one step."""

    samples: int  # of the whole step, on all ranks
    slots: int  # its micro-batches, on all ranks
    length: int  # this rank's micro-batches; there may be none
    is_grouped: bool  # by length, and so out of order
    # Begins to yield them, collated or not. It may be called again.
    read: Callable[[bool], Iterator[tuple[MicroBatch, Batch]]]
    # Makes the whole batch out of all that the ranks have read uncollated.
    collate: Callable[[Sequence[tuple[MicroBatch, Batch]]], tuple[MicroBatch, Batch]]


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
        self._reading: tuple[int, bool] | None = None

    def steps_after(self, step: int) -> Iterator[StepBatches]:
        sampler = self._sampler
        while True:
            self._follow(step)
            sampler.start_at(step)
            self._reading = None
            for taken in sampler.steps():
                slots, shares, _ = sampler.cut(taken)
                read, size = functools.partial(self._read, taken), sampler.size(taken)
                yield StepBatches(
                    size, slots, len(shares), bool(sampler.lengths), read, self._loader.whole
                )
            step = sampler.steps().stop

    def _read(self, step: int, uncollated: bool) -> Iterator[tuple[MicroBatch, Batch]]:
        """Returns the loader's iterator, which starts anew unless it stands at that step."""
        if self._reading != (step, uncollated):
            self._sampler.start_at(step)
            self._sampler.uncollated = uncollated
            self._batches = iter(self._loader)
        self._reading = step + 1, uncollated
        return self._batches

    def close(self) -> None:
        self._loader.close()
