"""Runs a recipe's functions: the data, the model and the optimizer."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from ray_ddp.checkpoint.formats.v1 import stored_info
from ray_ddp.checkpoint.identity import describe_model, describe_settings
from ray_ddp.config import NEWER_SETTINGS, Config, Option, ResolvedConfig, parse_options
from ray_ddp.data.describe import Fingerprint, Sets, check_sets, describe, fingerprint
from ray_ddp.data.seeding import seed_all, seed_torch
from ray_ddp.distributed.checksum import checksum
from ray_ddp.engine.frozen_origin import Built, WatchedInfo, stop_watching
from ray_ddp.errors import InputError
from ray_ddp.reachable import unchanged
from ray_ddp.recipe import (
    DEFAULTED_SETTINGS,
    OPTIONAL_SETTINGS,
    DataInfo,
    MapDataset,
    Recipe,
    with_options,
)
from ray_ddp.store.run import Document
from ray_ddp.wording import count

MAX_WEIGHTED_SAMPLES = 1 << 24  # torch.multinomial's limit


@dataclass
class Workload:
    recipe: Recipe
    config: ResolvedConfig
    train: MapDataset
    val: MapDataset | None
    info: DataInfo
    built: Built
    fingerprints: dict[str, Fingerprint | None]  # of "train" and "val"
    sample_weights: Tensor | None

    @property
    def model(self) -> nn.Module:
        return self.built.model

    def identity(self) -> Document:
        """Returns config.json but for the optimizer. Call it before a strategy takes the model."""
        recipe, weights, path = self.recipe, self.sample_weights, data_path(self.config.data)
        data = {
            "data_path": path and str(path),
            "best": recipe.best,
            "recipe": {
                "shuffle": bool(recipe.shuffle),
                "drop_last": bool(recipe.drop_last),
                # In half precision, since another processor may round them differently.
                "sample_weights": None if weights is None else checksum([weights.bfloat16()]),
                "scheduler": recipe.scheduler is not None,
            },
            "info": stored_info(self.info),
            "data": self.fingerprints,
            "skipped_files": dict(getattr(self.train, "skipped", {})),
        }
        return describe_settings(self.config) | data | describe_model(self.model)


def resolve_config(config: Config, recipe: Recipe) -> ResolvedConfig:
    """Fills in the recipe's defaults. `config` must have its launcher, storage and name."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    given = dict(config.options)
    for name in set(NEWER_SETTINGS) - set(recipe.options):
        if (value := given.pop(name, None)) is not None:
            values[name] = value
    if values["epochs"] is not None and values["steps"] is None:  # the flag wins over the recipe
        recipe = dataclasses.replace(recipe, steps=None)
    names = [*DEFAULTED_SETTINGS, *OPTIONAL_SETTINGS]
    names += [] if callable(recipe.schedule) else ["schedule"]
    values |= {name: getattr(recipe, name) for name in names if values[name] is None}
    values["options"] = parse_options(given, recipe.options)
    values["precision_was_given"] = config.precision is not None
    if config.precision in (None, "tf32"):
        values["precision"] = "tf32" if config.use_gpu else "fp32"
    resolved = ResolvedConfig(**values)
    if recipe.scheduler and (resolved.schedule != "constant" or resolved.warmup_steps):
        raise InputError(
            "the recipe's scheduler sets the learning rate, so drop `schedule` and `warmup_steps`. "
            "torch's SequentialLR puts a warm-up before another scheduler."
        )
    return resolved


def load_workload(recipe: Recipe, config: ResolvedConfig) -> Workload:
    """Returns the same on every rank, since each function starts from a derived seed."""
    train, val, _ = load_sets(recipe, config.data, config.options, config.seed)
    if recipe.drop_last and len(train) < config.batch_size:
        raise InputError(
            f"drop_last leaves nothing of {count(len(train), 'sample')} at --batch-size "
            f"{config.batch_size}. Lower that."
        )
    info = describe(train, val, config.seed)
    val = None if config.timing_only else val
    prints = {"train": fingerprint(train, config.seed), "val": fingerprint(val, config.seed)}
    weights = _sample_weights(recipe, config, train)
    built = build_model(
        recipe, dataclasses.replace(info, restoring=config.resumes), config.options, config.seed
    )
    if not any(parameter.requires_grad for parameter in built.model.parameters()):
        raise InputError("the model has no trainable parameters. Unfreeze at least one.")
    if val is None and config.early_stop_patience and not recipe.callbacks:
        raise InputError("--early-stop-patience needs a validation set, and the recipe has none.")
    return Workload(recipe, config, train, val, info, built, prints, weights)


def data_path(data: str | None) -> Path | str | None:
    """Returns --data as a recipe gets it."""
    return data if data is None or "://" in data else Path(data).expanduser().absolute()


def load_sets(recipe: Recipe, data: str | None, options: Mapping[str, Option], seed: int) -> Sets:
    """Calls the recipe's `data`. Raises InputError if it finds no files or returns no sets."""
    seed_all(seed, "data")
    try:
        return check_sets(with_options(recipe.data, options)(data_path(data)))
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"the recipe cannot read its data: {error}. Check --data.") from None


def _sample_weights(recipe: Recipe, config: ResolvedConfig, train: MapDataset) -> Tensor | None:
    if recipe.sample_weights is None:
        return None
    seed_all(config.seed, "sample weights")
    with unchanged(train, tensors=False):
        given = with_options(recipe.sample_weights, config.options)(train)
    weights = torch.as_tensor(given, dtype=torch.float64, device="cpu")
    if weights.shape != (len(train),) or len(train) > MAX_WEIGHTED_SAMPLES:
        raise InputError(
            f"sample_weights must give a number for each of the {len(train):,} samples, and at "
            f"most {MAX_WEIGHTED_SAMPLES:,}; it gave the shape {tuple(weights.shape)}."
        )
    if not (weights.isfinite().all() and weights.min() >= 0 and weights.max() > 0):
        raise InputError("sample_weights must be finite, not negative, and not all 0.")
    return weights


def build_model(recipe: Recipe, info: DataInfo, options: Mapping[str, Option], seed: int) -> Built:
    """Calls the recipe's `model`. It reseeds the global generators."""
    watched = WatchedInfo.of(info)
    model = _model(recipe, watched, options, seed)
    return Built(
        model,
        recipe.model,
        read_restoring=stop_watching(watched),
        again=lambda other: _model(recipe, info, options, seed ^ 1 if other else seed),
    )


def _model(recipe: Recipe, info: DataInfo, options: Mapping[str, Option], seed: int) -> nn.Module:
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
