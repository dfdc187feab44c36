"""A recipe's loss, metrics or step as one function: (model, batch) -> StepOutput."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, SupportsFloat, TypeAlias

import torch
from torch import Tensor, nn

from ray_ddp.config import Option
from ray_ddp.data.describe import TARGET_KEYS, split_sample
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch, Recipe, with_options

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class StepOutput(NamedTuple):
    """What one forward pass gave."""

    loss: Tensor  # a mean over `weight` things
    weight: SupportsFloat | None  # None means the number of samples
    metrics: Mapping[str, SupportsFloat]  # means over the same things
    outputs: Tensor | None = None  # detached; set when it and the targets are single tensors
    targets: Tensor | None = None

    def weight_in(self, micro: MicroBatch) -> float:
        return len(micro.indices) if self.weight is None else float(self.weight)


LossFn: TypeAlias = Callable[[nn.Module, Batch], StepOutput]
DefaultMetrics: TypeAlias = Callable[[Tensor, Tensor], dict[str, Tensor]]


def make_loss_fn(
    recipe: Recipe, options: Mapping[str, Option], default_metrics: DefaultMetrics
) -> LossFn:
    """Builds the function. Unless the recipe has a `step`, `default_metrics` join its own."""
    if recipe.step:
        step = with_options(recipe.step, options)
        return lambda model, batch: _output_of_step(step(model, batch))
    loss = with_options(recipe.loss or nn.functional.cross_entropy, options if recipe.loss else {})
    metrics = {name: with_options(metric, options) for name, metric in recipe.metrics.items()}

    def supervised(model: nn.Module, batch: Batch) -> StepOutput:
        inputs, targets = split_sample(batch)
        if targets is None:
            raise InputError(
                "samples must be (input, target), or dicts with one of the keys "
                f"{', '.join(TARGET_KEYS)}. For anything else give the recipe a step function."
            )
        outputs = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
        value = _single(loss(outputs, targets))
        outputs = outputs.detach() if isinstance(outputs, Tensor) else outputs
        measured = {name: metric(outputs, targets) for name, metric in metrics.items()}
        if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
            return StepOutput(value, None, measured)
        measured = {**default_metrics(outputs, targets), **measured}
        return StepOutput(value, None, measured, outputs, targets)

    return supervised


def in_precision(loss_fn: LossFn, precision: str, device: torch.device) -> LossFn:
    """Returns the function under autocast, if `precision` is a half type."""
    if precision not in HALF_TYPES:
        return loss_fn

    def in_half(model: nn.Module, batch: Batch) -> StepOutput:
        with torch.autocast(device.type, HALF_TYPES[precision]):
            return loss_fn(model, batch)

    return in_half


def _output_of_step(returned: object) -> StepOutput:
    if isinstance(returned, Tensor):
        return StepOutput(_single(returned), None, {})
    if isinstance(returned, tuple) and len(returned) == 3 and isinstance(returned[2], Mapping):
        loss, weight, metrics = returned
        metrics = {k: v.detach() if isinstance(v, Tensor) else v for k, v in metrics.items()}
        return StepOutput(_single(loss), weight, metrics)
    raise InputError("the recipe's step must return a loss, or (loss, weight, dict of metrics).")


def _single(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"the loss must be one number in a tensor, the batch's mean; got {found}.")
    return loss.reshape(()) if loss.ndim else loss
