"""The gradient of a whole batch's loss, from this rank's micro-batches and a sum over ranks."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_ddp.check.inexact import unjoinable_message
from ray_ddp.data import nested
from ray_ddp.data.reorder import joined_in_order
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.seeding import seed_all
from ray_ddp.data.source import StepBatches
from ray_ddp.engine.dummy_batch import DummyBatch
from ray_ddp.engine.graph import Passed, StepGraph, handed_over
from ray_ddp.engine.metrics import MetricAccumulator
from ray_ddp.engine.objective import NOTHING, Combine, Objective, StepOutput, Supervised, as_part_of
from ray_ddp.errors import InputError
from ray_ddp.parallel.buffers import copies, put_back, tensors_named
from ray_ddp.parallel.dtensors import is_dtensor
from ray_ddp.parallel.reducers.base import ComputeLoss, Weights, graph_of
from ray_ddp.parallel.running_stats import RunningStatistics
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.utils.stopwatch import Part

Batches = Callable[[], Iterable[tuple[MicroBatch, Batch]]]


class Result(NamedTuple):
    weighs: bool  # is false if no sample counted, so that there is nothing to update
    # This rank's losses and their shares. Times `factor`, all ranks' add up to the loss.
    terms: list[tuple[Tensor, float]]
    factor: float | Tensor = 1.0


class _Part(NamedTuple):
    """A micro-batch's forward pass, for a loss on the whole batch."""

    slot: int
    samples: int
    places: np.ndarray | None
    pair: Batch  # (outputs, targets) on the CPU
    flags: list[bool]  # which of its tensors want a gradient


@dataclass
class Gradients:
    """Leaves the whole batch's gradient in the parameters. Every rank must call it."""

    strategy: Strategy
    world: World
    scaler: torch.amp.GradScaler
    seed: int
    once_a_step: Collection[str]  # tensors that each forward pass advances, whatever its samples
    overlap: bool  # whether the sum may begin during the last backward pass
    in_step: bool  # whether the passes have collectives, so that no rank may leave one out
    statistics: RunningStatistics
    pools: bool  # metrics and own buffers with each sum, so that none are lost with a rank
    graph: StepGraph | None = None
    filler: DummyBatch | None = None  # set if the strategy's passes are collectives
    _rounds: int = 0  # passes of the step under way, on the rank that has most

    def __call__(
        self,
        objective: Objective,
        step: int,
        share: StepBatches,
        batches: Batches,
        metrics: MetricAccumulator,
        phase: str,
    ) -> Result:
        """`batches` yields this rank's micro-batches. A loss on the whole batch calls it twice."""
        self.strategy.zero_grad()
        if self.filler:
            self._rounds = max(self.world.all_gather_small(share.length))
        self.statistics.begin(share.slots)
        if objective.weighting.combine is Combine.WHOLE:
            assert isinstance(objective, Supervised)
            result = self._of_whole(objective, step, share, batches, metrics)
        else:
            result = self._of_parts(objective, step, share, batches, metrics, phase)
        if share.some_sit_out and self.once_a_step:
            advanced = tensors_named(self.strategy.trained, self.once_a_step)
            self.world.broadcast_tensors(advanced.values())
        return result

    def _of_parts(
        self,
        objective: Objective,
        step: int,
        share: StepBatches,
        batches: Batches,
        metrics: MetricAccumulator,
        phase: str,
    ) -> Result:
        weighting, terms = objective.weighting, []
        expected = weighting.unit * share.samples
        weights: list[float] = []
        is_counted, unexpected = weighting.combine is Combine.COUNTED, False

        def term(micro: MicroBatch, batch: Batch) -> Tensor | None:
            nonlocal unexpected
            samples = len(micro.indices)
            output, gradients = self._forward(objective, batch, samples, share.samples)
            if micro.filler:
                return self._keep_in_step(output.loss)
            output = as_part_of(output, weighting, samples, share.samples)
            own = samples if output.weight is None else float(output.weight)
            metrics.add(step + 1, output, samples, phase, own)
            weights.append(own)
            unexpected = unexpected or own != weighting.unit * samples
            # A mean over nothing is 0/0, unless the loss guards against that.
            if output.loss is None or not (own or (is_counted and output.loss.isfinite())):
                return self._keep_in_step(output.loss) if self.in_step else None
            terms.append((output.loss.detach(), own / expected))
            if gradients is not None:
                reducer = self.strategy.reducer
                return handed_over(gradients, reducer.parameters, reducer.works_by_hooks)
            part = output.loss * (own / expected)
            # It has no gradient if the batch met only frozen parameters.
            return self.scaler.scale(part) if part.requires_grad else None

        passes = self._passes(batches, share)
        self._backward(term, passes, share.length, lambda filler: filler.term(objective))
        is_fixed = isinstance(objective, Supervised) and objective.has_fixed_weights
        total = self._reduce(metrics, Weights(weights, None if is_fixed else unexpected, expected))
        if isinstance(total, Tensor):
            factor = expected / total
            self.strategy.scale_gradients(factor)
            return Result(True, terms, factor)
        if total is None or total == expected:
            return Result(True, terms)
        if not total:  # a plain loop still takes a step on gradients of 0
            has_zeros = any(p.grad is not None for p in self.strategy.reducer.parameters)
            return Result(is_counted and has_zeros, terms)
        self.strategy.scale_gradients(expected / total)
        return Result(True, terms, expected / total)

    def _forward(self, objective: Objective, batch: Batch, samples: int, total: int) -> Passed:
        """Runs a micro-batch, and with a graph its backward pass too."""
        if batch is None:
            return Passed(NOTHING)
        model, graph = self.strategy.model, self.graph
        if graph and (
            passed := graph(model, batch, self.strategy.reducer.parameters, samples, total)
        ):
            return passed
        return Passed(objective(model, batch))

    def _of_whole(
        self,
        objective: Supervised,
        step: int,
        share: StepBatches,
        batches: Batches,
        metrics: MetricAccumulator,
    ) -> Result:
        """Gathers the outputs, and sends each micro-batch its gradient, as GradCache does."""
        model, trained, replays = self.strategy.model, self.strategy.trained, share.length > 1
        replays |= self.filler is not None  # whose passes cannot wait for their backward pass
        names = {*dict(model.named_buffers(prefix="model")), *self.once_a_step} if replays else ()
        before, own, pairs = copies(trained, names), [], {}
        for micro, batch in self._passes(batches, share):
            if batch is not None:
                with self._world_of(micro):
                    pair = self.strategy.run_pass(
                        functools.partial(objective.forward, model, batch)
                    )
                flags = [tensor.requires_grad for _, tensor in nested.tensors(pair)]
                if not micro.filler:
                    own.append(
                        _Part(
                            micro.slot, len(micro.indices), micro.places, nested.to_cpu(pair), flags
                        )
                    )
                pairs[micro.slot] = None if replays else pair
                del pair  # and with it the graph, if the pass is replayed
            elif self.filler:
                self.filler.sit_out(objective)
            self.world.monitor.advance()
        for filler in self._fillers_after(share.length):
            filler.sit_out(objective)
        put_back(trained, before, resize=False)
        self.world.stopwatch.mark(Part.COMPUTE)
        ranks = self.world.all_gather(own)
        parts = sorted((part for rank in ranks for part in rank), key=lambda part: part.slot)
        self.world.stopwatch.mark(Part.SYNC)
        leaves = {part.slot: self._leaves(part.pair, part.flags) for part in parts}
        loss = None
        if parts:
            output = self._measure(objective, list(leaves.values()), parts, step)
            if self.world.rank == 0:
                metrics.add(step + 1, output, sum(part.samples for part in parts))
            loss = output.loss
        slots = [part.slot for part in own]
        gradients, direct = self._differentiate(loss, [leaves[slot] for slot in slots])
        gradients_of = dict(zip(slots, gradients, strict=True))

        def term(micro: MicroBatch, batch: Batch) -> Tensor | None:
            products = list(direct)
            direct.clear()
            if batch is not None:
                pair = pairs[micro.slot] or objective.forward(model, batch)
                outputs = [tensor for _, tensor in nested.tensors(pair) if tensor.requires_grad]
                wanted = gradients_of.get(micro.slot) or [torch.zeros_like(t) for t in outputs]
                products += zip(outputs, wanted, strict=True)
            terms = [(t * g).real.sum() for t, g in products if g is not None]
            return functools.reduce(torch.add, terms) if terms else None

        # A filler's backward pass must reach the same layers as the others'.
        used = [gradient is not None for gradient in gradients[0]] if gradients else None
        if self.filler:
            used = next(filter(None, self.world.all_gather_small(used)), None)
        again = self._passes(batches, share) if replays else batches()
        self._backward(term, again, share.length, lambda filler: filler.term(objective, used))
        self._reduce(metrics, Weights([], False, 1.0))
        if loss is None:
            return Result(False, [])
        return Result(True, [(loss.detach(), 1.0)] if self.world.rank == 0 else [])

    def _reduce(self, metrics: MetricAccumulator, weights: Weights) -> float | Tensor | None:
        """Is the strategy's `reduce_gradients`, with the other exchanges of a batch."""
        self.world.stopwatch.mark(Part.COMPUTE)
        self.statistics.fold()
        if self.pools:
            buffers = self.strategy.buffers
            own = metrics.take(), buffers.own_copies() if buffers.copied else {}
            pooled = self.world.start_all_gather(own)
        total = self.strategy.reduce_gradients(weights)
        if self.pools:
            for entries, _ in (ranks := pooled()):
                metrics.pooled += entries
            if buffers.copied:
                buffers.copies = [each for _, each in ranks]
        self.world.stopwatch.mark(Part.SYNC)
        return total

    def _measure(
        self, objective: Supervised, pairs: list[Batch], parts: list[_Part], step: int
    ) -> StepOutput:
        sizes, places = [part.samples for part in parts], [part.places for part in parts]
        try:
            whole = joined_in_order(pairs, sizes, places, objective.weighting.layout)
        except nested.Unjoinable as reason:
            raise InputError(unjoinable_message(reason)) from None
        seed_all(self.seed, "loss", step, device=self.world.device)
        with self.world.alone():
            return objective.measure(*whole)

    def _leaves(self, pair: Batch, flags: list[bool]) -> Batch:
        wanted, device = iter(flags), self.world.device
        return nested.map_tensors(
            lambda t: t.detach().to(device).requires_grad_(next(wanted)), pair
        )

    def _differentiate(
        self, loss: Tensor | None, parts: list[Batch]
    ) -> tuple[list[list[Tensor | None]], list[tuple[Tensor, Tensor | None]]]:
        """Returns the gradients of each part's tensors, and on rank 0 of the loss's own weights."""
        groups = [[t for _, t in nested.tensors(part) if t.requires_grad] for part in parts]
        weights = self.strategy.reducer.parameters if self.world.rank == 0 else []
        weights = [parameter for parameter in weights if parameter.requires_grad]
        inputs = [*(tensor for group in groups for tensor in group), *weights]
        found: Iterator[Tensor | None] = iter([None] * len(inputs))
        if loss is not None and loss.requires_grad and inputs:
            with self.world.alone():
                found = iter(
                    torch.autograd.grad(self.scaler.scale(loss), inputs, allow_unused=True)
                )
        gradients = [[next(found) for _ in group] for group in groups]
        direct: list[tuple[Tensor, Tensor | None]] = list(zip(weights, found, strict=True))
        if any(is_dtensor(weight) and gradient is not None for weight, gradient in direct):
            raise InputError(
                "a loss on the whole batch reads a weight of the model, which --shard full has "
                "split. Return that weight from `forward` with the outputs."
            )
        return gradients, direct

    def _passes(self, batches: Batches, share: StepBatches) -> Iterator[tuple[MicroBatch, Batch]]:
        """Yields the micro-batches, each starting from the step's own `once_a_step` tensors."""
        trained, first = self.strategy.trained, True
        at_start = copies(trained, self.once_a_step if share.length > 1 else ())
        for micro, batch in batches():
            if at_start and batch is not None:
                if not first:
                    put_back(trained, at_start, resize=False)
                first = False
            yield micro, batch

    def _backward(
        self,
        term: Callable[[MicroBatch, Batch], Tensor | None],
        batches: Iterable[tuple[MicroBatch, Batch]],
        length: int,
        fill: Callable[[DummyBatch], Tensor | None],
    ) -> None:
        def filled(own: ComputeLoss, afterwards: contextlib.ExitStack) -> Tensor | None:
            if (loss := own()) is not None or self.filler is None:
                return loss
            afterwards.enter_context(self.filler.without_trace())
            return self._keep_in_step(fill(self.filler))

        def take(own: ComputeLoss, last: bool, slot: int) -> None:
            if self.filler is None:
                return self.strategy.backward(own, last, slot)
            with contextlib.ExitStack() as afterwards:
                self.strategy.backward(functools.partial(filled, own, afterwards), last, slot)

        for number, (micro, batch) in enumerate(batches, 1):
            with self._world_of(micro):
                last = self.overlap and number == length
                take(functools.partial(term, micro, batch), last, micro.slot)
            if batch is not None:
                self.statistics.record(micro.slot)
            self.world.monitor.advance()
        for _ in self._fillers_after(length):
            take(lambda: None, False, -1)
        if not (length and self.overlap):
            self.strategy.backward(lambda: None, last=True, slot=None)

    def _fillers_after(self, passes: int) -> list[DummyBatch]:
        """Returns one for each pass that another rank takes beyond these."""
        if self.filler is None:
            return []
        return [self.filler] * (self._rounds - passes)

    def _keep_in_step(self, loss: Tensor | None) -> Tensor | None:
        self.strategy.reducer.disregard_pass()
        return _with_zero_gradient(loss)

    def _world_of(self, micro: MicroBatch) -> contextlib.AbstractContextManager[None]:
        return self.world.alone() if micro.alone else contextlib.nullcontext()


def _with_zero_gradient(loss: Tensor | None) -> Tensor | None:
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
