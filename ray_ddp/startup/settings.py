"""Settles a run's settings: those that were given, over the recipe's defaults."""

import dataclasses

from ray_ddp.config import Config, ResolvedConfig, parse_options
from ray_ddp.errors import InputError
from ray_ddp.recipe import DEFAULTED_SETTINGS, OPTIONAL_SETTINGS, Recipe


def resolve_config(config: Config, recipe: Recipe) -> ResolvedConfig:
    """Fills in the recipe's defaults. `config` must have its launcher, storage and name."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if values["epochs"] is not None and values["steps"] is None:  # the flag wins over the recipe
        recipe = dataclasses.replace(recipe, steps=None)
    names = [*DEFAULTED_SETTINGS, *OPTIONAL_SETTINGS]
    names += [] if callable(recipe.schedule) else ["schedule"]
    values |= {name: getattr(recipe, name) for name in names if values[name] is None}
    values["options"] = parse_options(config.options, recipe.options)
    values["given_options"] = frozenset(config.options)
    values["scheduler_interval"] = recipe.scheduler_interval
    values["precision_was_given"] = config.precision is not None
    values["precision"] = config.precision or "auto"
    if config.precision == "tf32" and not config.use_gpu:
        values["precision"] = "fp32"
    resolved = ResolvedConfig(**values)
    if recipe.scheduler and (resolved.schedule != "constant" or resolved.warmup_steps):
        raise InputError(
            "the recipe's scheduler sets the learning rate, so drop `schedule` and `warmup_steps`. "
            "torch's SequentialLR puts a warm-up before another scheduler."
        )
    return resolved
