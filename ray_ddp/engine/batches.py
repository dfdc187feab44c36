"""A step's batch as the rungs read it: this rank's micro-batches, or all samples as one batch."""

from collections.abc import Callable, Iterator

import torch

from ray_ddp.data import nested
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.seeding import bookmark, seed_all
from ray_ddp.data.source import StepBatches
from ray_ddp.engine.kernels import Shapes
from ray_ddp.engine.rows import exchange
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.utils.stopwatch import Part

Kept = tuple[MicroBatch, Batch, Callable[[], None]]  # and what rewinds the random generators


class StepData:
    """Each reading gives fresh tensors, and the same random draws as that phase had before."""

    def __init__(
        self, step: int, share: StepBatches, world: World, seed: int, shapes: Shapes, keeps: bool
    ) -> None:
        """If it `keeps` the micro-batches, a second reading does not load them again."""
        self.step, self.samples, self.slots, self.length = step, *share[:3]
        self.is_grouped = share.is_grouped
        self._share, self._world, self._seed, self._shapes = share, world, seed, shapes
        self._keeps = keeps
        self._parts: list[Kept] | None = None
        self._whole: Kept | None = None
        self.own_samples = 0  # that this rank has loaded

    def parts(self, phase: int, keep: bool = False) -> Iterator[tuple[MicroBatch, Batch]]:
        """Yields this rank's micro-batches."""
        if self._parts is None and (keep or self._keeps):
            self._parts = [(*each, bookmark(self._world.device)) for each in self._load(False)]
        if self._parts is None:
            return self._load(False)
        return (self._again(each, phase) for each in self._parts)

    def whole(self, phase: int) -> Batch:
        """Returns the whole batch, collated from all ranks' samples. Every rank must call it."""
        if self._whole is None:
            ranks = exchange(self._world, "the exchange of samples", list(self._load(True)))
            micro, batch = self._share.collate([each for rank in ranks for each in rank])
            self._world.stopwatch.mark(Part.DATA)
            self._shapes.see(batch)
            self._whole = micro, batch, bookmark(self._world.device)
        return self._again(self._whole, phase)[1]

    def _load(self, uncollated: bool) -> Iterator[tuple[MicroBatch, Batch]]:
        stopwatch, self.own_samples = self._world.stopwatch, 0
        batches = self._share.read(uncollated)
        for number in range(self.length):
            if number:
                stopwatch.mark(Part.COMPUTE)
            micro, batch = next(batches)
            stopwatch.mark(Part.DATA)
            if not uncollated:
                self._shapes.see(batch)
            self.own_samples += len(micro.indices)
            yield micro, batch

    def _again(self, kept: Kept, phase: int) -> tuple[MicroBatch, Batch]:
        micro, batch, rewind = kept
        if phase == 0:
            rewind()
        else:
            seed_all(self._seed, "step", micro.step, micro.slot, phase, device=self._world.device)
        return micro, nested.map_tensors(torch.clone, batch)
