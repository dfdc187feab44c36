"""The wording of what a probe finds to be inexact."""

from ray_ddp.check.trials import Trial, metric_fits
from ray_ddp.engine.objective import (
    Combine,
    Objective,
    StepLoss,
)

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
OWN_LOSS = (
    f"Warning: the model's loss on a batch is not the mean of that on its parts, {CUT}. If it "
    "compares samples or adds unlike means, write it as forward= and loss=, which is exact. Else "
    "mask the padding, in attention_mask and the labels, and put it on the right."
)
PADDED_SPANS = (
    f"Warning: the loss of an answer's span runs over the padding too, {CUT}. Pad every sample to "
    "one length, with tokenizer(..., padding='max_length')."
)
BALANCED = (
    f"Warning: the experts' load-balancing loss is taken over each micro-batch, {CUT}. Set "
    "--micro-batch-size to get one run on any number of workers."
)
OWN_LOSS_UNCHECKED = (
    "Note: the model's loss is taken for a mean, which could not be checked on parts of a batch. "
    "If it is none, write it as forward= and loss=."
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
    names = (n for trial in trials for n in trial.whole.metrics if not metric_fits(trial, n, by))
    return [metric_warning(name, of_step) for name in dict.fromkeys(names)]


def metric_warning(name: str, of_step: bool) -> str:
    return (
        f"Warning: the metric {name!r} on a batch is not the mean of its values on the parts, so "
        "what is logged is not its value on the whole set. Compute it in score=, or make it a "
        "torchmetrics object" + (", beside a forward function." if of_step else ".")
    )


def metric_guess(name: str) -> str:
    return (
        f"Note: the metric {name!r} is taken for a mean over the labels that count in the loss. If "
        "it is one over samples, compute it in score=."
    )
