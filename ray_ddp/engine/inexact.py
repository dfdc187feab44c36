"""The wording of what a probe finds to be inexact."""

import math

from ray_ddp.engine.loss import (
    Combine,
    Objective,
    StepLoss,
)
from ray_ddp.engine.trials import TOLERANCES, Trial

CUT = "so its result depends on the workers and --micro-batch-size"
UNLIKE_WHOLE = (
    "Warning: the micro-batches' outputs do not join into what forward gives on the whole batch, "
    f"and the loss notices, {CUT}. Return all that the loss needs from forward, with a row for "
    "each sample, and no positions in the batch."
)
UNCHECKED = (
    "Note: the loss is taken for a mean over samples. Its random draws, such as mixup's, span a "
    "micro-batch and keep that from being checked. If it is none, write it as forward= and loss=."
)


def unjoinable_message(reason: object) -> str:
    return (
        f"the loss needs the whole batch's outputs and targets, but {reason}. Return tensors with "
        "a row for each sample from forward, padded to a fixed length, and leave all that compares "
        "samples to the loss."
    )


def loss_warning(objective: Objective, unjoinable: str) -> str:
    if isinstance(objective, StepLoss):
        return (
            f"Warning: the step's loss on a batch is not the mean of that on its parts, {CUT}. "
            "Write it as forward= and loss=, which is exact for any loss, or return (loss, weight, "
            "metrics) with the weight that the mean was taken over."
        )
    if unjoinable:
        return f"Warning: {unjoinable_message(unjoinable)} Until then the run is not exact, {CUT}."
    return (
        f"Warning: the model's output for a sample depends on the others in its batch, {CUT}. Move "
        "what compares samples into loss=, and mask any padding."
    )


def metric_warnings(
    trials: list[Trial], combine: Combine, rows_count: bool, of_step: bool
) -> list[str]:
    by = combine if of_step else Combine.ROWS if rows_count else Combine.SAMPLES
    names: dict[str, None] = {}
    for trial in trials:
        weights = [part.weights.get(by, 0.0) for part in trial.parts]
        shares = [weight / (sum(weights) or 1) for weight in weights]
        loose = trial._replace(tolerance=max(trial.tolerance, TOLERANCES[4]))  # for `.float()`
        for name, whole in trial.whole.metrics.items():
            values = [part.metrics.get(name, math.nan) for part in trial.parts]
            if math.isfinite(whole) and not loose.adds_up(shares, values, whole):
                names[name] = None
    return [
        f"Warning: the metric {name!r} on a batch is not the mean of its values on the parts, so "
        "what is logged is not its value on the whole set. Compute it in score=, or make it a "
        "torchmetrics object" + (", beside a forward function." if of_step else ".")
        for name in names
    ]
