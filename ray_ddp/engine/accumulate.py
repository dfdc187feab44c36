"""The first rung: each rank takes the step on its own micro-batches, with weighted losses."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from ray_ddp.data import nested
from ray_ddp.engine.batches import StepData
from ray_ddp.engine.graph import StepGraph
from ray_ddp.engine.method import By, DoesNotFit, Weighting
from ray_ddp.engine.metrics import MetricAccumulator
from ray_ddp.engine.objective import NOTHING, Objective, StepOutput
from ray_ddp.engine.passes import Loss, Passes, times_zero
from ray_ddp.parallel.buffers import copies, put_back
from ray_ddp.parallel.reducers.base import Weights


def accumulate(
    passes: Passes,
    objective: Objective,
    weighting: Weighting,
    advancing: Collection[str],
    data: StepData,
    phase: int,
    metrics: MetricAccumulator,
    graph: StepGraph | None,
) -> Loss:
    """Leaves the whole batch's gradient in the parameters. Every rank must call it.

    Raises DoesNotFit if a mean in the loss is taken over something else than the check saw.
    """
    strategy, statistics, equal = passes.strategy, passes.statistics, passes.requires_equal_passes
    trained, overlaps = strategy.trained, passes.overlaps
    verifies = weighting.expected is not None
    at_start = copies(trained, passes.changed_by_a_pass(advancing) if verifies else advancing)
    count, expected = passes.count(data, least=bool(advancing)), weighting.unit * data.samples
    terms: list[tuple[Tensor, float]] = []
    weights: list[float] = []
    is_unexpected, fits, has_summed = False, True, False
    statistics.begin(data.slots)
    batches = passes.padded(data.parts(phase), count, fills=equal or bool(advancing))
    for number, (micro, batch, is_own) in enumerate(batches, 1):
        if advancing and number > 1:
            put_back(trained, {name: at_start[name] for name in advancing}, resize=False)
        samples = len(micro.indices) if micro else 0
        rows = nested.rows(batch) if weighting.by is By.ROWS else None
        output, gradients, term, passes.norms.counts = NOTHING, None, None, is_own
        with passes.as_one_process(), strategy.micro_batch() as run:
            if graph and is_own and (passed := graph(weighting, batch, samples, data.samples)):
                output, gradients = passed
            elif batch is not None:
                output = run(objective, strategy.model, batch, weighting.watches)
            if not is_own and batch is not None:
                strategy.backward_without_effect(times_zero(output.loss) if equal else None)
                output = NOTHING
            output, weight = weighed(output, weighting, rows, samples, data.samples)
            if verifies and not weighting.explains(output, weight):
                output, weight, fits = output._replace(metrics={}), 0.0, False
            if micro:
                metrics.add(data.step + 1, output, samples, weight)
                weights.append(weight)
                is_unexpected = is_unexpected or weight != weighting.unit * samples
            if output.loss is not None and (weight or _guards_against_nothing(output, weighting)):
                terms.append((output.loss.detach(), weight / expected))
                if gradients is not None:
                    term = strategy.reducer.handed_over(gradients)
                elif output.loss.requires_grad:  # not if the batch met only frozen parameters
                    term = passes.scaler.scale(output.loss * (weight / expected))
            elif equal:
                term = times_zero(output.loss)
            has_summed = overlaps and number == count and micro is not None
            if micro:
                strategy.backward(term, last=has_summed, slot=micro.slot)
            del output, term  # and with them the logits, before the next pass
        if batch is not None:
            statistics.record(micro.slot if micro and is_own else None)
        passes.world.monitor.advance()
    if not has_summed:
        strategy.backward(None, last=True, slot=None)
    statistics.fold()
    is_fixed = objective.has_fixed_weights and weighting.by in (By.SAMPLES, By.SUM, By.WHOLE)
    total = passes.reduce(metrics, Weights(weights, None if is_fixed else is_unexpected, expected))
    if verifies and not passes.world.all(fits):
        put_back(trained, at_start, resize=False)
        raise DoesNotFit
    if total is None or (not isinstance(total, Tensor) and total == expected):
        return Loss(True, terms)
    if not isinstance(total, Tensor) and not total:
        # A plain loop still takes a step on gradients of 0, where the loss is a number.
        return Loss(passes.world.any(bool(terms)), terms)
    strategy.scale_gradients(expected / total)
    return Loss(True, terms, expected / total)


def weighed(
    output: StepOutput, weighting: Weighting, rows: int | None, samples: int, total: int
) -> tuple[StepOutput, float]:
    """Returns the output with its loss as a mean, and its weight in a batch of `total`."""
    if weighting.by is By.SUM and samples:
        loss = torch.zeros(()) if output.loss is None else output.loss
        return output._replace(loss=loss * (total / samples)), samples
    if output.loss is None or (weighting.by is By.WHOLE and output.counts_nothing()):
        return output, 0.0
    weight = weighting.weight_of(output, rows)
    number = math.nan if weight is None else float(weight)
    is_unknown = weight is None or (math.isnan(number) and weighting.expected is None)
    return output, samples if is_unknown else number


def _guards_against_nothing(output: StepOutput, weighting: Weighting) -> bool:
    """Tells whether a mean over nothing is 0, where it would be 0/0."""
    return (
        weighting.by is By.DENOMINATOR and output.loss is not None and bool(output.loss.isfinite())
    )
