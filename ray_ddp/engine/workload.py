"""Runs a recipe's functions: the data, the model and the optimizer."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ray_ddp.config import Config, parse_options
from ray_ddp.data.describe import check_sets, describe, fingerprint
from ray_ddp.data.seeding import seed_all
from ray_ddp.errors import InputError
from ray_ddp.recipe import DEFAULTED_SETTINGS, DataInfo, Recipe, with_options


@dataclass
class Workload:
    recipe: Recipe
    config: Config
    train: Any
    val: Any
    info: DataInfo
    model: nn.Module
    data_fingerprint: dict[str, Any]


def with_recipe_defaults(config: Config, recipe: Recipe) -> Config:
    names = DEFAULTED_SETTINGS + (() if callable(recipe.schedule) else ("schedule",))
    defaults = {name: getattr(recipe, name) for name in names if getattr(config, name) is None}
    options = parse_options(config.options, recipe.options)
    return dataclasses.replace(config, **defaults, options=options)


def load_workload(recipe: Recipe, config: Config) -> Workload:
    """The same on every rank, since each of the recipe's functions starts from a derived seed."""
    seed = config.seed or 0
    train, val = load_sets(recipe, config.data, config.options, seed)
    info = describe(train, val, seed)
    val = None if config.timing_only else val
    prints = {"train": fingerprint(train, seed), "val": fingerprint(val, seed)}
    model = build_model(recipe, info, config.options, seed)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("the model has no trainable parameters. Unfreeze at least one.")
    if val is None and config.early_stop_patience:
        raise InputError("--early-stop-patience needs a validation set, and the recipe has none.")
    return Workload(recipe, config, train, val, info, model, prints)


def load_sets(
    recipe: Recipe, data: str | None, options: Mapping[str, Any], seed: int
) -> tuple[Any, Any]:
    path = data if data is None or "://" in data else Path(data).expanduser().absolute()
    seed_all(seed, "data")
    try:
        return check_sets(with_options(recipe.data, options)(path))
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"the recipe cannot read its data: {error}. Check --data.") from None


def build_model(recipe: Recipe, info: DataInfo, options: Mapping[str, Any], seed: int) -> nn.Module:
    seed_all(seed, "model")
    torch.manual_seed(seed)  # the weights a script gets when it seeds and then builds its model
    model = with_options(recipe.model, options)(info)
    if not isinstance(model, nn.Module):
        raise InputError(f"the recipe's model() must return a Module, not {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError(
            "the model has lazy layers. Call it once inside the recipe's model(), for example on "
            "torch.zeros(2, *info.input_shape)."
        )
    return model


def place_model(workload: Workload, device: torch.device) -> nn.Module:
    model = workload.model
    if workload.config.sync_batchnorm:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model = model.to(device)
    if workload.recipe.channels_last:
        # A convolution follows its weight's layout, so the inputs need no conversion.
        for parameter in model.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return model


def build_optimizer(workload: Workload, model: nn.Module) -> torch.optim.Optimizer:
    config, make = workload.config, workload.recipe.optimizer
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if make is None:
        fusable = not has_unusual_gradients(model)
        return torch.optim.SGD(parameters, config.lr or 0, fused=fusable or None)
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    offered = {**config.options, "named_parameters": named}
    optimizer = with_options(make, offered)(parameters, config.lr)
    if not isinstance(optimizer, torch.optim.Optimizer):
        found = type(optimizer).__name__
        raise InputError(f"the recipe's optimizer() must return an Optimizer, not {found}.")
    return optimizer


def has_unusual_gradients(model: nn.Module) -> bool:
    """Sparse, complex or of mixed types: they do not fit one flat buffer."""
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    sparse = any(getattr(layer, "sparse", False) is True for layer in model.modules())
    return sparse or len(dtypes) > 1 or any(dtype.is_complex for dtype in dtypes)
