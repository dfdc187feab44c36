"""Calls the recipe's optimizer function."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from ray_ddp.config import Option
from ray_ddp.errors import InputError
from ray_ddp.parallel.optimizers import Optimizers, parameters_of
from ray_ddp.parallel.reducers.base import has_unusual_gradients
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.recipe import Recipe, with_options


def build_optimizers(
    recipe: Recipe,
    options: Mapping[str, Option],
    lr: float,
    trained: TrainedModules,
) -> Optimizers:
    """Offers the model's trainable parameters, and the loss's own.

    Those of the loss are left out if the function adds any by itself, or if their layer is in
    evaluation mode, as a perceptual loss's network is.
    """
    own = dict(trained.model.named_parameters())
    optimizers = _call(recipe, options, lr, trained, own)
    if trained.loss is not None:
        known = set(own.values())
        of_loss = {
            f"{prefix}.{name}": parameter
            for prefix, layer in trained.loss.named_modules(prefix="loss")
            for name, parameter in layer.named_parameters(recurse=False)
            if layer.training and parameter.requires_grad and parameter not in known
        }
        if of_loss and set(optimizers.parameters()).isdisjoint(of_loss.values()):
            optimizers = _call(recipe, options, lr, trained, own | of_loss)
    if set(own.values()).isdisjoint(optimizers.parameters()):
        raise InputError(
            "the optimizer holds none of the model's parameters. Give it the `params` that the "
            "recipe's optimizer function is called with."
        )
    phases, names = recipe.step, list(optimizers.named)
    if isinstance(phases, Mapping) and set(phases) != set(names):
        raise InputError(
            f"the step has the phases {list(phases)}, so the recipe's optimizer() must return a "
            "dict with an optimizer under each of those names. Give it a parameter named `model` "
            "to pick each one's parameters."
        )
    each = [p for optimizer in optimizers.named.values() for p in parameters_of(optimizer)]
    if len(names) > 1 and not isinstance(phases, Mapping) and len(set(each)) < len(each):
        raise InputError(
            f"the optimizers {names} share a parameter, which one loss would update twice. Give "
            "each its own, or give the recipe a step with a phase for each."
        )
    return optimizers


def _call(
    recipe: Recipe,
    options: Mapping[str, Option],
    lr: float,
    trained: TrainedModules,
    named: Mapping[str, Tensor],
) -> Optimizers:
    trainable = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    if recipe.optimizer is None:
        fused = None if has_unusual_gradients(trained) else True
        return Optimizers(torch.optim.SGD(list(trainable.values()), lr, fused=fused))
    offered = {
        "model": trained.model,
        "all_parameters": list(named.values()),
        **options,
        "named_parameters": list(trainable.items()),
    }
    given = with_options(recipe.optimizer, offered)(list(trainable.values()), lr)
    each = list(given.values()) if isinstance(given, Mapping) else [given]
    if not (each and all(isinstance(optimizer, Optimizer) for optimizer in each)):
        raise InputError(
            "the recipe's optimizer() must return an Optimizer or {name: Optimizer}, not "
            f"{type(given).__name__}. A scheduler goes into "
            "scheduler=lambda optimizer, total_steps: ..."
        )
    return Optimizers(given)
