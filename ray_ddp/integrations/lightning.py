"""Refuses a LightningModule whose own training code a run would pass over."""

import inspect
import types
from collections.abc import Callable

from torch import nn

from ray_ddp.errors import InputError
from ray_ddp.recipe import Recipe
from ray_ddp.utils.reachable import instances_of, is_users_file

TRAINERS_COUNTERS = ("current_epoch", "global_step")  # which stay 0 without Lightning's Trainer


def check_lightning(recipe: Recipe, model: nn.Module) -> None:
    """Raises InputError unless the recipe takes over what Lightning's Trainer would call."""
    base = next((each for each in type(model).__mro__ if each.__name__ == "LightningModule"), None)
    if base is None:
        return
    if not (recipe.step and recipe.optimizer):
        raise InputError(
            "the model is a LightningModule, whose training_step and configure_optimizers nothing "
            "would call. Give the recipe both of these:\n"
            "  step=lambda model, batch: model.training_step(batch, 0),\n"
            "  optimizer=lambda params, lr, model: model.configure_optimizers(),\n"
            "The second must return only the optimizer: a scheduler goes into `scheduler`, and "
            "hooks go into `callbacks`."
        )
    used = _names_used(recipe, model)
    for name in TRAINERS_COUNTERS:
        if name in used and getattr(type(model), name, None) is getattr(base, name, False):
            raise InputError(
                f"the LightningModule reads self.{name}, which would stay 0. Read an attribute of "
                "your own, and set it from run.epoch or run.step in a Callback's before_step."
            )


def _names_used(recipe: Recipe, model: nn.Module) -> set[str]:
    """Returns the names in the step, and in the user's methods of the model that it may reach."""
    names = {"forward"}
    waiting: list[Callable[..., object]] = [
        *instances_of((types.FunctionType,), recipe.step),
        type(model).forward,
    ]
    while waiting:
        code = getattr(inspect.unwrap(waiting.pop()), "__code__", None)
        if code and is_users_file(code.co_filename):
            new = set(code.co_names) - names
            names |= new
            waiting += filter(callable, (getattr(type(model), name, None) for name in new))
    return names
