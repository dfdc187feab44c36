"""The second rung: all of `forward` is row-wise, so only its outputs travel, as in GradCache."""

import functools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ray_ddp.data import nested
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.seeding import seed_all
from ray_ddp.engine import rows
from ray_ddp.engine.batches import StepData
from ray_ddp.engine.method import DoesNotFit
from ray_ddp.engine.metrics import MetricAccumulator
from ray_ddp.engine.objective import NOTHING, Supervised
from ray_ddp.engine.passes import Loss, Passes
from ray_ddp.parallel.buffers import copies, put_back
from ray_ddp.parallel.dtensors import is_dtensor
from ray_ddp.parallel.reducers.base import Weights
from ray_ddp.recipe import Batch
from ray_ddp.utils.device import send
from ray_ddp.utils.stopwatch import Part

Gradients = Sequence[Tensor | None]


def gather_outputs(
    passes: Passes,
    objective: Supervised,
    advancing: Collection[str],
    data: StepData,
    metrics: MetricAccumulator,
) -> Loss:
    """Leaves the whole batch's gradient in the parameters. Every rank must call it.

    A rank with several micro-batches runs each a second time, so that it holds one graph at a time.
    Groups by length are spared that while they are only one micro-batch, cut up further.
    Raises DoesNotFit if the outputs do not join.
    """
    strategy, world = passes.strategy, passes.world
    statistics = passes.statistics.of(strategy.model)
    count = passes.count(data, least=1)
    at_start = copies(strategy.trained, passes.changed_by_a_pass(advancing))
    room = world.size * (passes.micro_batch_size or 0)
    fits = data.is_grouped and not at_start and data.samples <= room
    replays = (count > 1 and not fits) or strategy.requires_equal_passes

    def batches() -> Iterator[tuple[MicroBatch | None, Batch, bool]]:
        for number, each in enumerate(passes.padded(data.parts(0, replays), count, fills=True)):
            if advancing and number:
                put_back(strategy.trained, {n: at_start[n] for n in advancing}, resize=False)
            passes.norms.counts = each[2]
            yield each

    statistics.begin(data.slots)
    first, parts, places = [], [], []
    for micro, batch, is_own in batches():
        with passes.as_one_process(), strategy.micro_batch() as run:
            pair = run(objective.outputs, strategy.model, batch)
        leaves = nested.map_tensors(lambda t: t.detach().requires_grad_(t.requires_grad), pair)
        parts.append(rows.Part(micro.slot if micro and is_own else None, leaves))
        places += [(micro.slot, micro.places)] if micro and is_own and data.is_grouped else []
        first.append((micro, None if replays else pair, is_own))
        del pair  # and with it the graph, if the pass is replayed
        world.monitor.advance()
    world.stopwatch.mark(Part.COMPUTE)
    try:
        whole = rows.gather(parts, world, "the loss")
        if data.is_grouped:
            whole = _in_order(
                whole, [each for rank in world.all_gather_small(places) for each in rank]
            )
    except nested.Unjoinable:
        put_back(strategy.trained, at_start, resize=False)
        raise DoesNotFit from None
    world.stopwatch.mark(Part.SYNC)
    if replays:
        put_back(strategy.trained, at_start, resize=False)

    seed_all(passes.seed, "loss", data.step, device=world.device)
    with passes.as_one_process(), passes.norms.seeing(is_whole=True):
        output = (
            objective.measure(whole[0], whole[1], watch=True)
            if nested.rows(whole) != 0
            else NOTHING
        )
    counts = not output.counts_nothing()
    if world.rank == 0 and counts:
        metrics.add(data.step + 1, output, data.samples, data.samples)
    loss = passes.scaler.scale(output.loss) if counts and output.loss is not None else None
    gradients, direct = _differentiate(passes, loss, parts)

    has_summed = False
    again = batches() if replays else first
    for number, ((micro, given, is_own), wanted) in enumerate(
        zip(again, gradients, strict=True), 1
    ):
        with passes.as_one_process(), strategy.micro_batch() as run:
            pair = run(objective.outputs, strategy.model, given) if replays else given
            products = list(zip(_differentiable(pair), wanted, strict=True))
            if not is_own:
                equal = passes.requires_equal_passes
                strategy.backward_without_effect(_inner_product(products) if equal else None)
                products = []
            has_summed = passes.overlaps and number == count and micro is not None
            if micro:
                products += direct if micro.slot == 0 else []
                strategy.backward(_inner_product(products), last=has_summed, slot=micro.slot)
        statistics.record(micro.slot if micro and is_own else None)
        world.monitor.advance()
    if not has_summed:
        strategy.backward(None, last=True, slot=None)
    statistics.fold()
    passes.reduce(metrics, Weights([], None, 1.0))
    terms = [(output.loss.detach(), 1.0)] if world.rank == 0 and output.loss is not None else []
    return Loss(counts, terms)


def _differentiate(
    passes: Passes, loss: Tensor | None, parts: Sequence[rows.Part]
) -> tuple[list[Gradients], list[tuple[Tensor, Tensor | None]]]:
    """Returns the gradients of each part's outputs, and of the weights that the loss reads."""
    groups = [_differentiable(part.tree) for part in parts]
    weights = [each for each in passes.strategy.reducer.parameters if each.requires_grad]
    inputs = [*(tensor for group in groups for tensor in group), *weights]
    found: Iterator[Tensor | None] = iter([None] * len(inputs))
    if loss is not None and loss.requires_grad and inputs:
        with passes.as_one_process():
            found = iter(torch.autograd.grad(loss, inputs, allow_unused=True))
    gradients: list[Gradients] = [[next(found) for _ in group] for group in groups]
    direct: list[tuple[Tensor, Tensor | None]] = list(zip(weights, found, strict=True))
    if any(is_dtensor(weight) and gradient is not None for weight, gradient in direct):
        raise DoesNotFit  # FSDP has its weights whole only inside a pass
    return gradients, direct


def _differentiable(tree: Batch) -> list[Tensor]:
    return [tensor for _, tensor in nested.tensors(tree) if tensor.requires_grad]


def _inner_product(pairs: Sequence[tuple[Tensor, Tensor | None]]) -> Tensor | None:
    """Returns a number whose backward pass gives each tensor its gradient."""
    terms = [(tensor * g.conj()).real.sum() for tensor, g in pairs if g is not None]
    return functools.reduce(torch.add, terms) if terms else None


def _in_order(whole: Batch, places: Sequence[tuple[int, np.ndarray | None]]) -> Batch:
    """Undoes the grouping by length. Raises Unjoinable without a row for each sample."""
    known = [each for _, each in sorted(places, key=lambda pair: pair[0]) if each is not None]
    order = torch.from_numpy(np.argsort(np.concat(known)) if known else np.arange(0))
    if any(len(tensor) != len(order) for _, tensor in nested.tensors(whole)):
        raise nested.Unjoinable("the outputs have no row for each sample")
    return nested.map_tensors(lambda t: t.index_select(0, send(order, t.device)), whole)
