"""The one replaceable function of the loop: (model, batch) -> loss, weight and metrics."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ray_ddp.data.describe import TARGET_KEYS, split_sample
from ray_ddp.errors import InputError
from ray_ddp.recipe import Recipe, with_options


class Outcome(NamedTuple):
    loss: Tensor  # a mean over `weight` things
    weight: Any  # None means the number of samples
    metrics: Mapping[str, Any]  # means over the same things
    scores: Tensor | None = None  # N x classes, when the batch is a classification
    labels: Tensor | None = None


Objective = Callable[[nn.Module, Any], Outcome]


def make_objective(recipe: Recipe, options: Mapping[str, Any]) -> Objective:
    if recipe.step:
        step = with_options(recipe.step, options)
        return lambda model, batch: _outcome_of_step(step(model, batch))
    loss = with_options(recipe.loss, options) if recipe.loss else nn.functional.cross_entropy
    metrics = {name: with_options(metric, options) for name, metric in recipe.metrics.items()}

    def supervised(model: nn.Module, batch: Any) -> Outcome:
        inputs, targets = split_sample(batch)
        if targets is None:
            raise InputError(
                "samples must be (input, target), or dicts with one of the keys "
                f"{', '.join(TARGET_KEYS)}. For anything else give the recipe a step function."
            )
        outputs = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
        value = _single(loss(outputs, targets))
        scores = outputs.detach() if isinstance(outputs, Tensor) else outputs
        measured = {name: metric(scores, targets) for name, metric in metrics.items()}
        if not _is_classification(scores, targets):
            return Outcome(value, None, measured)
        accuracy = (scores.argmax(1) == targets).mean(dtype=torch.float64)
        return Outcome(value, None, {"accuracy": accuracy, **measured}, scores, targets)

    return supervised


def _is_classification(outputs: Any, targets: Any) -> bool:
    tensors = isinstance(outputs, Tensor) and isinstance(targets, Tensor)
    labels = tensors and targets.ndim == 1 and not targets.is_floating_point()
    return labels and outputs.ndim == 2 and outputs.shape[1] > 1


def _outcome_of_step(returned: Any) -> Outcome:
    if isinstance(returned, Tensor):
        return Outcome(_single(returned), None, {})
    if isinstance(returned, tuple) and len(returned) == 3 and isinstance(returned[2], Mapping):
        loss, weight, metrics = returned
        metrics = {k: v.detach() if isinstance(v, Tensor) else v for k, v in metrics.items()}
        return Outcome(_single(loss), weight, metrics)
    raise InputError("the recipe's step must return a loss, or (loss, weight, dict of metrics).")


def _single(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"the loss must be one number in a tensor, the batch's mean; got {found}.")
    return loss.reshape(()) if loss.ndim else loss
