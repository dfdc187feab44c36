"""Settles a run's settings: those that were given, over the recipe's defaults."""

import dataclasses
from collections.abc import Mapping

from ray_ddp.config import SETTINGS, Config, Option, ResolvedConfig, parse_options
from ray_ddp.errors import InputError
from ray_ddp.recipe import DEFAULTED_SETTINGS, OPTIONAL_SETTINGS, Recipe, with_options

STATED_SETTINGS = (*DEFAULTED_SETTINGS, *OPTIONAL_SETTINGS, "schedule")


def resolve_config(config: Config, recipe: Recipe) -> ResolvedConfig:
    """Fills in the recipe's defaults. `config` must have its launcher, storage and name."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    options = parse_options(config.options, recipe.options)
    stated = {name: getattr(recipe, name) for name in STATED_SETTINGS}
    is_open = {n: values[n] is SETTINGS[n].default and n not in config.turned_off for n in stated}
    settled = values | {n: stated[n] for n in stated if is_open[n]}
    derived = _derived_defaults(recipe, settled | options)
    own = {name: derived.pop(name) for name in derived.keys() & options.keys()}
    stated |= derived
    if config.epochs is not None and config.steps is None:  # the flag wins over the recipe
        stated["steps"] = None
    values |= {n: value for n, value in stated.items() if is_open[n] and not callable(value)}
    if values["lr"] is None:
        raise InputError("the recipe has lr=None, and its defaults() gives no `lr`. State one.")
    given = {name for each in config.options for name in (each, each.removeprefix("no_"))}
    values["options"] = options | {name: own[name] for name in own.keys() - given}
    values["given_options"] = frozenset(config.options)
    values["derived_options"] = frozenset(own.keys() - given)
    values["scheduler_interval"] = recipe.scheduler_interval
    values["clip_grad_norm"] = values["clip_grad_norm"] or None
    values["precision_was_given"] = values["precision"] is not None
    if values["precision"] == "tf32" and not config.use_gpu:
        values["precision"] = "fp32"
    values["precision"] = values["precision"] or "auto"
    resolved = ResolvedConfig(**values)
    if recipe.scheduler and (resolved.schedule != "constant" or resolved.warmup_steps):
        raise InputError(
            "the recipe's scheduler sets the learning rate, so drop `schedule` and `warmup_steps`. "
            "torch's SequentialLR puts a warm-up before another scheduler."
        )
    return resolved


def _derived_defaults(recipe: Recipe, known: Mapping[str, object]) -> dict[str, Option]:
    derived = with_options(recipe.defaults, known)() if recipe.defaults else {}
    if not (isinstance(derived, Mapping) and derived.keys() <= {*STATED_SETTINGS, *recipe.options}):
        raise InputError(
            f"the recipe's defaults() returned {derived!r:.200}. It must return a dict of the "
            f"recipe's options, or of these settings: {', '.join(STATED_SETTINGS)}."
        )
    return dict(derived)
