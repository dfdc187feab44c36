"""The third rung: each rank runs the step on the whole batch, and splits row-wise modules' calls.

Whatever couples the samples, counts or draws lies outside those calls, and so happens once.
"""

import functools

import torch
from torch import Tensor, nn

from ray_ddp.engine import rows
from ray_ddp.engine.batches import StepData
from ray_ddp.engine.calls import SeededBySlot, SplitCalls
from ray_ddp.engine.method import Method
from ray_ddp.engine.metrics import MetricAccumulator
from ray_ddp.engine.objective import NOTHING, Objective, StepOutput
from ray_ddp.engine.passes import Loss, Passes
from ray_ddp.parallel.reducers.base import Weights


def split_calls(
    passes: Passes,
    objective: Objective,
    method: Method,
    data: StepData,
    phase: int,
    metrics: MetricAccumulator,
) -> Loss:
    """Leaves the whole batch's gradient in the parameters. Every rank must call it."""
    strategy, world, norms = passes.strategy, passes.world, passes.norms
    is_sharded, batch = strategy.requires_equal_passes, data.whole(phase)
    calls = SplitCalls(
        strategy.trained,
        method.modules,
        method.advancing,
        world,
        data.slots,
        passes.least_rows,
        SeededBySlot(world.device),
        norms,
        passes.statistics.of,
        is_sharded,
        by_slot=passes.same_bits,
        compiles=passes.compiles,
    )
    own, norms.counts = calls.slots_of(world.rank), bool(calls.slots_of(world.rank))

    def step() -> tuple[StepOutput, Tensor | None]:
        output = objective(strategy.model, batch, True)
        return output, _taken_gradients(strategy.trained) if is_sharded else None

    with (
        calls.applied(),
        passes.as_one_process(),
        norms.seeing(is_whole=True),  # also where the backward pass computes a layer again
        strategy.micro_batch() as run,
    ):
        output, kept = (NOTHING, None) if batch is None else run(step)
        loss = None if output.counts_nothing() else output.loss
        if loss is not None and world.rank == 0:
            metrics.add(data.step + 1, output, data.samples, data.samples)
        if world.size > 1:
            rows.exchange(world, "the end of the step", None)
        scaled = passes.scaler.scale(loss) if loss is not None and loss.requires_grad else None
        calls.has_loss = True
        if is_sharded:
            scaled = scaled if kept is None else kept + (0 if scaled is None else scaled)
            strategy.backward(None if scaled is None else scaled / world.size, False, slot=0)
        elif scaled is not None:
            scaled.backward()
    if not is_sharded:
        _hand_over(passes, calls, own if passes.same_bits else range(1))
    strategy.backward(None, last=True, slot=None)
    passes.reduce(metrics, Weights([], None, 1.0))
    terms = [(loss.detach(), 1.0)] if loss is not None and world.rank == 0 else []
    return Loss(loss is not None, terms)


def _taken_gradients(trained: nn.Module) -> Tensor | None:
    """Takes what a step's own `backward` has left, and returns a term that has those gradients."""
    terms = []
    for parameter in trained.parameters():
        if (gradient := parameter.grad) is not None:
            terms.append((parameter * gradient.detach()).sum())
            parameter.grad = None
    return functools.reduce(torch.add, terms) if terms else None


def _hand_over(passes: Passes, calls: SplitCalls, groups: range) -> None:
    """Gives the reducer the gradients from inside the calls, and once those from outside."""
    passes.strategy.follow_freezing()  # which every rank has seen
    strategy, reducer = passes.strategy, passes.strategy.reducer
    outside = [parameter.grad for parameter in reducer.parameters]
    strategy.zero_grad()
    for group in groups:
        aliases = calls.aliases.pop(group, {})
        inside = [aliases[p].grad if p in aliases else None for p in reducer.parameters]
        strategy.backward(reducer.handed_over(inside), last=False, slot=group)
    if passes.world.rank == passes.world.size - 1:
        strategy.backward(reducer.handed_over(outside), last=False, slot=calls.slots)
    elif reducer.works_by_hooks:  # which have seen those gradients, and now expect some
        zeros = [each if each is None else each * 0 for each in outside]
        strategy.backward(reducer.handed_over(zeros), last=False, slot=calls.slots)
