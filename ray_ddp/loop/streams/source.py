"""The steps of a stream: rank 0 reads them, and deals each one's samples to the ranks."""

import contextlib
import dataclasses
import pickle
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import MicroBatch, StepSampler
from ray_ddp.data.source import StepBatches
from ray_ddp.data.streams.materialized import pickled
from ray_ddp.data.streams.reader import Position, Step
from ray_ddp.loop.run import Run
from ray_ddp.loop.streams.position import StreamPosition
from ray_ddp.monitor import WARM_UP_SECONDS
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch, collate_of
from ray_ddp.startup.padding import measure_lengths
from ray_ddp.startup.plan import Plan
from ray_ddp.startup.workload import Workload
from ray_ddp.utils.stopwatch import Part


class _RankBatch(NamedTuple):
    """What a rank is dealt of a step."""

    position: Position
    total: int  # samples, on all ranks
    slots: int
    micros: list[MicroBatch]  # whose indices are places in the step
    samples: dict[int, Batch]  # by those places


class _Dealt:
    """The samples of the step in hand, as a map-style set for the loader."""

    def __init__(self) -> None:
        self.samples: dict[int, Batch] = {}

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, place: int) -> Batch:
        return self.samples[place]

    def __getitems__(self, places: list[int]) -> list[Batch]:
        return [self.samples[place] for place in places]


class StreamSource:
    """Is a `BatchSource` whose every step is a collective. It tells the run where epochs end.

    `position` is its part of the run's state.
    """

    def __init__(self, workload: Workload, plan: Plan, run: Run) -> None:
        self._workload, self._plan, self._run = workload, plan, run
        self._reader, self.position = workload.reader, StreamPosition(workload, run, plan.notes)
        self._dealt = _Dealt()
        self._micros: list[MicroBatch] = []
        collate = collate_of(workload.recipe, workload.config.options, validation=False)
        self._loader = Loader(self._dealt, self._micros, workload.config.seed, run.device, collate)
        self._even_cuts: dict[int, list[tuple[int, list[MicroBatch]]]] = {}

    def steps_after(self, step: int) -> Iterator[StepBatches]:
        self.position.finish_restoring()  # now, since `before_step` may change what it compares
        return self._steps_after(step)

    def _steps_after(self, step: int) -> Iterator[StepBatches]:
        world, begins = self._run.world, True
        while True:
            # Opening a stream, or filling its buffer, may take long.
            slow = world.monitor.extend_timeout(WARM_UP_SECONDS)
            with slow if begins else contextlib.nullcontext():
                hand = self._next_hand()
            if hand is None:
                self.position.note_late_end()
                return
            position = hand.position
            self._dealt.samples = hand.samples
            self._micros[:] = [m._replace(epoch=position.epoch, step=step) for m in hand.micros]
            step += 1
            self.position.note(step, position)
            sizes = hand.total, hand.slots, len(hand.micros)
            yield StepBatches(*sizes, self._plan.groups_by_length, self._read, self._loader.whole)
            begins = position.ends_epoch

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def _read(self, uncollated: bool) -> Iterator[tuple[MicroBatch, Batch]]:
        self._micros[:] = [micro._replace(uncollated=uncollated) for micro in self._micros]
        return iter(self._loader)

    def _next_hand(self) -> _RankBatch | None:
        world = self._run.world
        world.stopwatch.mark(Part.OTHER)
        hands = self._hands(self._reader.next_step()) if self._reader else []
        sent = world.scatter([b"", *map(pickled, hands[1:])])
        hand = hands[0] if hands else pickle.loads(sent)
        world.stopwatch.mark(Part.DATA)
        return hand

    def _hands(self, step: Step | None) -> Sequence[_RankBatch | None]:
        if step is None:
            return [None] * self._run.world.size
        hands, samples = [], step.samples
        for slots, micros in self._cuts(samples):
            own = {n: samples[n] for micro in micros for n in micro.indices.tolist()}
            hands.append(_RankBatch(step.position, len(samples), slots, micros, own))
        return hands

    def _cuts(self, samples: list[Batch]) -> list[tuple[int, list[MicroBatch]]]:
        """Returns the step's slots and micro-batches for each rank, as a map-style set has them."""
        plan, size, ranks = self._plan, len(samples), self._run.world.size
        if size in self._even_cuts:
            return self._even_cuts[size]
        batching = dataclasses.replace(plan.batching, samples=size, batch_size=size)
        lengths, cuts = None, []
        if plan.groups_by_length:
            alone = World.single(self._run.device)
            lengths = measure_lengths(self._workload, samples, np.arange(size), alone)
        for rank in range(ranks):
            sampler = StepSampler(batching, rank, ranks, 0, shuffle=False)
            sampler.lengths = lengths
            cuts.append((sampler.cut(0).slots, list(sampler)))
        if lengths is None:
            self._even_cuts[size] = cuts
        return cuts
