"""Runs a recipe's functions: the data, the model and the optimizer."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ray_ddp.checkpoint.formats.v1 import stored_info
from ray_ddp.checkpoint.identity import describe_model, describe_settings
from ray_ddp.config import Config, Option, ResolvedConfig, parse_options
from ray_ddp.data.describe import Fingerprint, check_sets, describe, fingerprint
from ray_ddp.data.seeding import seed_all, seed_torch
from ray_ddp.distributed.reducers.base import has_unusual_gradients
from ray_ddp.errors import InputError
from ray_ddp.recipe import DEFAULTED_SETTINGS, DataInfo, MapDataset, Recipe, with_options
from ray_ddp.store.run import Document
from ray_ddp.wording import count


@dataclass
class Workload:
    recipe: Recipe
    config: ResolvedConfig
    train: MapDataset
    val: MapDataset | None
    info: DataInfo
    model: nn.Module
    fingerprints: dict[str, Fingerprint | None]  # of "train" and "val"

    def identity(self) -> Document:
        """Returns config.json but for the optimizer. Call it before a strategy takes the model."""
        data = {
            "info": stored_info(self.info),
            "data": self.fingerprints,
            "skipped_files": dict(getattr(self.train, "skipped", {})),
        }
        return describe_settings(self.config) | data | describe_model(self.model)

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Builds the recipe's optimizer over the trainable parameters of the placed model."""
        named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        parameters = [parameter for _, parameter in named]
        if self.recipe.optimizer is None:
            fused = None if has_unusual_gradients(model) else True
            return torch.optim.SGD(parameters, self.config.lr, fused=fused)
        offered = {**self.config.options, "named_parameters": named}
        optimizer = with_options(self.recipe.optimizer, offered)(parameters, self.config.lr)
        if not isinstance(optimizer, torch.optim.Optimizer):
            found = type(optimizer).__name__
            raise InputError(f"the recipe's optimizer() must return an Optimizer, not {found}.")
        held = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        if strays := held - set(model.parameters()):
            raise InputError(
                f"the optimizer holds {count(len(strays), 'parameter')} that the model does not. "
                "Only the model's are summed over workers and saved: add them to the model."
            )
        return optimizer


def resolve_config(config: Config, recipe: Recipe) -> ResolvedConfig:
    """Fills in the recipe's defaults. `config` must have its launcher, storage and name."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    names = DEFAULTED_SETTINGS + (() if callable(recipe.schedule) else ("schedule",))
    values |= {name: getattr(recipe, name) for name in names if values[name] is None}
    values["options"] = parse_options(config.options, recipe.options)
    return ResolvedConfig(**values)


def load_workload(recipe: Recipe, config: ResolvedConfig) -> Workload:
    """Returns the same on every rank, since each function starts from a derived seed."""
    train, val = load_sets(recipe, config.data, config.options, config.seed)
    info = describe(train, val, config.seed)
    val = None if config.timing_only else val
    prints = {"train": fingerprint(train, config.seed), "val": fingerprint(val, config.seed)}
    model = build_model(recipe, info, config.options, config.seed)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("the model has no trainable parameters. Unfreeze at least one.")
    if val is None and config.early_stop_patience:
        raise InputError("--early-stop-patience needs a validation set, and the recipe has none.")
    return Workload(recipe, config, train, val, info, model, prints)


def load_sets(
    recipe: Recipe, data: str | None, options: Mapping[str, Option], seed: int
) -> tuple[MapDataset, MapDataset | None]:
    """Calls the recipe's `data`. Raises InputError if it finds no files or returns no sets."""
    path = data if data is None or "://" in data else Path(data).expanduser().absolute()
    seed_all(seed, "data")
    try:
        return check_sets(with_options(recipe.data, options)(path))
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"the recipe cannot read its data: {error}. Check --data.") from None


def build_model(
    recipe: Recipe, info: DataInfo, options: Mapping[str, Option], seed: int
) -> nn.Module:
    """Calls the recipe's `model`. It reseeds the global generators."""
    seed_all(seed, "model")
    seed_torch(seed)  # the weights that a script gets when it seeds and then builds its model
    model = with_options(recipe.model, options)(info)
    if not isinstance(model, nn.Module):
        raise InputError(f"the recipe's model() must return a Module, not {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError(
            "the model has lazy layers. Call it once inside the recipe's model(), for example on "
            "torch.zeros(2, *info.input_shape)."
        )
    return model
