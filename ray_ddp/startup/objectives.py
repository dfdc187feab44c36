"""Makes a recipe's `step`, or its `forward` and `loss`, into objectives."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.utils.data import TensorDataset

from ray_ddp.config import Option
from ray_ddp.data.arrays import is_batched
from ray_ddp.data.cpu_fallback import CpuFallback
from ray_ddp.data.describe import TARGET_KEYS, split_sample
from ray_ddp.data.labels import NO_LABEL
from ray_ddp.engine.objective import Forward, Objective, StepLoss, Supervised
from ray_ddp.errors import InputError
from ray_ddp.integrations.causal.losses import CausalForward, CausalLoss
from ray_ddp.integrations.huggingface import OwnLoss, OwnLossForward
from ray_ddp.recipe import Batch, MapDataset, MetricObject, Recipe, collate_of, with_options

ELEMENTWISE = (
    nn.MSELoss,
    nn.L1Loss,
    nn.SmoothL1Loss,
    nn.HuberLoss,
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
)


def objectives_of(
    recipe: Recipe,
    options: Mapping[str, Option],
    precision: str,
    device: torch.device,
    fallback: CpuFallback,
    dataset: MapDataset | None,
    validation: bool,
) -> dict[str, Objective]:
    """Returns the phases of training or validation on that set. A lone one has the name ""."""
    if recipe.step and not (validation and recipe.forward):
        steps = recipe.step if isinstance(recipe.step, Mapping) else {"": recipe.step}
        return {
            name: StepLoss(fallback.wrapped("step", with_options(step, options)), precision, device)
            for name, step in steps.items()
        }
    forward = fallback.wrapped("forward", forward_of(recipe, options))
    metrics = {
        name: fallback.wrapped("metrics", with_options(metric, options))
        for name, metric in recipe.metrics.items()
        if not isinstance(metric, MetricObject)
    }
    if isinstance(recipe.forward, OwnLossForward):
        kind = CausalLoss if isinstance(recipe.forward, CausalForward) else OwnLoss
        own = kind(forward, None, metrics, precision, device)
        own.adapter = recipe.forward
        own.unwatched_denominators = int(recipe.forward.first_label is not None)
        return {"": own}
    loss = None if recipe.step else nn.functional.cross_entropy
    given = (
        fallback.wrapped("loss", with_options(recipe.loss, options))
        if recipe.loss is not None
        else loss
    )
    objective = Supervised(forward, given, metrics, precision, device)
    objective.is_users = not (recipe.loss is None or is_torchs(recipe.loss))
    objective.ignore_index = getattr(recipe.loss, "ignore_index", NO_LABEL)
    objective.reshapes = bool(recipe.forward or collate_of(recipe, options, validation))
    if not objective.reshapes:
        objective.labels_all_count = _labels_all_count(recipe.loss, dataset)
        is_mean = (
            type(recipe.loss) in ELEMENTWISE and getattr(recipe.loss, "reduction", "") == "mean"
        )
        objective.is_mean_of_samples = objective.labels_all_count or is_mean
        objective.has_fixed_weights = objective.is_mean_of_samples
    return {"": objective}


def is_torchs(loss: object) -> bool:
    return getattr(loss, "__module__", "").startswith("torch.nn")


def forward_of(recipe: Recipe, options: Mapping[str, Option]) -> Forward:
    """Returns the recipe's `forward`, or the default rule."""
    if recipe.forward is None:
        return _default_forward
    own = with_options(recipe.forward, options)

    def forward(model: nn.Module, batch: Batch) -> tuple[Batch, Batch]:
        returned = own(model, batch)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise InputError(
                "the recipe's forward must return (outputs, targets), and targets may be None; "
                f"it returned a {type(returned).__name__}."
            )
        return returned[0], returned[1]

    return forward


def _default_forward(model: nn.Module, batch: Batch) -> tuple[Batch, Batch]:
    inputs, targets = split_sample(batch)
    if targets is None:
        raise InputError(
            "samples must be (input, target), or dicts with one of the keys "
            f"{', '.join(TARGET_KEYS)}. For anything else give the recipe a forward or a step."
        )
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs), targets


def _labels_all_count(loss: object, dataset: MapDataset | None) -> bool:
    """Tells whether the loss is a plain mean of cross-entropy, and the set has no ignored label."""
    is_mean = type(loss) is nn.CrossEntropyLoss and loss.reduction == "mean"
    is_plain = (
        is_mean and getattr(loss, "weight", None) is None and getattr(loss, "ignore_index", 0) < 0
    )
    if not (loss is None or loss is nn.functional.cross_entropy or is_plain):
        return False
    if type(dataset) is TensorDataset:
        return dataset.tensors[-1].ndim == 1 and bool(dataset.tensors[-1].min() >= 0)
    if not (is_batched(dataset) and dataset.targets.ndim == 1):
        return False
    return bool(dataset.targets[dataset.rows].min() >= 0)
