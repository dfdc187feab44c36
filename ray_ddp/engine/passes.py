"""What the rungs share: the model's place among the ranks, and the sum that ends a batch."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ray_ddp.data import nested
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.engine.batches import StepData
from ray_ddp.engine.metrics import MetricAccumulator, joined
from ray_ddp.engine.sum_wait import SumWait
from ray_ddp.errors import InputError
from ray_ddp.parallel.batchnorm import SyncBatchNorm
from ray_ddp.parallel.reducers.base import Weights, graph_of
from ray_ddp.parallel.running_stats import RunningStatistics, statistics_in
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.utils.stopwatch import Part

IN_THE_WORLD = contextlib.nullcontext()


class Traits(NamedTuple):
    """What a forward pass does that the engine must make room for."""

    uses_collectives: bool = False
    is_reentrant: bool = False  # whether its backward pass starts others
    sets_momentum: bool = False  # whether it changes a norm layer's momentum on its way
    written: Sequence[str] = ()  # the buffers and parameters that it changes, but for norm layers'


class Loss(NamedTuple):
    """A batch's loss: times `factor`, all ranks' terms and their shares add up to it."""

    counts: bool  # is false if no sample counted, so that there is nothing to update
    terms: list[tuple[Tensor, float]]
    factor: float | Tensor = 1.0


@dataclass
class Passes:
    """The setting of a run's forward and backward passes."""

    strategy: Strategy
    world: World
    scaler: torch.amp.GradScaler
    seed: int
    traits: Traits
    norms: SyncBatchNorm
    statistics: RunningStatistics  # of the norm layers that go by micro-batches
    dummy: Batch  # for a rank that must take a pass and has no samples for it
    pools_metrics: bool  # with each sum, so that none are lost with a rank
    micro_batch_size: int | None
    least_rows: int  # of a micro-batch
    same_bits: bool  # whether the result must not depend on the workers even by rounding
    compiles: bool
    sum_wait: SumWait | None = None  # which pools the metrics under NCCL

    @property
    def requires_equal_passes(self) -> bool:
        """Whether each pass is a collective."""
        return self.strategy.requires_equal_passes or bool(self.norms.layers)

    @property
    def overlaps(self) -> bool:
        """Whether the sum may begin during the last backward pass.

        It would fall among other collectives differently by rank, and DDP would take a reentrant
        checkpoint's backward pass for the last.
        """
        has_own_channel = self.world.local and self.world.device.type == "cpu"
        interleaves = self.traits.uses_collectives or (self.norms.layers and not has_own_channel)
        return not (interleaves or self.traits.is_reentrant)

    @functools.cached_property
    def _norm_buffers(self) -> list[str]:
        return statistics_in(self.strategy.trained)

    def changed_by_a_pass(self, advancing: Collection[str]) -> set[str]:
        """Returns the names of all tensors that must be put back to take a pass again."""
        return {*advancing, *self._norm_buffers}

    def as_one_process(self) -> contextlib.AbstractContextManager[None]:
        """Lets the user's collectives in the block see a single process, as in a plain loop."""
        return self.world.alone() if self.traits.uses_collectives else IN_THE_WORLD

    def count(self, data: StepData, least: int) -> int:
        """Returns how many passes this rank must take. Every rank must call it."""
        if self.strategy.requires_equal_passes:  # `length` may deal the micro-batches unevenly
            return self.world.combine(data.length, max)
        if self.norms.layers:
            return math.ceil(data.slots / self.world.size)
        return max(least, data.length)

    def padded(
        self, parts: Iterable[tuple[MicroBatch, Batch]], count: int, fills: bool
    ) -> Iterator[tuple[MicroBatch | None, Batch, bool]]:
        """Yields `count` of (micro-batch, batch, whether that is its own), with dummies at the end.

        If it `fills`, a dummy also stands in for a batch whose samples were all dropped.
        """
        for micro, batch in parts:
            count -= 1
            is_own = batch is not None
            yield micro, self._dummy() if fills and not is_own else batch, is_own
        for _ in range(count):
            yield None, self._dummy(), False

    def reduce(self, metrics: MetricAccumulator, weights: Weights) -> float | Tensor | None:
        """Is the strategy's `reduce_gradients`, with the other exchanges of a batch."""
        self.world.stopwatch.mark(Part.COMPUTE)
        if self.pools_metrics:
            pooled = self.world.start_combine(metrics.take(), joined)
        total = self.strategy.reduce_gradients(weights)
        if self.pools_metrics:
            metrics.pooled += pooled()
        elif self.sum_wait and self.world.awaits_sums:
            self.sum_wait.after_sum(metrics)
        self.world.stopwatch.mark(Part.SYNC)
        return total

    def _dummy(self) -> Batch:
        if self.dummy is None:
            raise InputError(
                "a worker needs a batch to keep in step with the others, and collate has dropped "
                "every sample that was tried. Filter the data set instead."
            )
        return nested.map_tensors(torch.clone, self.dummy)


def times_zero(loss: Tensor | None) -> Tensor | None:
    """Returns what runs the loss's backward pass on zeros, also through a mean over nothing."""
    if loss is None or not loss.requires_grad:
        return None

    def without_nan(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(
            g if g is None or g.is_sparse else g.masked_fill(g.isnan(), 0) for g in gradients
        )

    for node in graph_of([loss]):
        if not hasattr(node, "variable"):  # a parameter's node outlives the pass
            node.register_hook(without_nan)
    return loss * 0
