"""Builds a recipe's model from the seed, and checks it."""

import dataclasses
from collections.abc import Mapping

from torch import nn

from ray_ddp.config import Option
from ray_ddp.data.seeding import seed_all, seed_torch
from ray_ddp.errors import InputError
from ray_ddp.recipe import DataInfo, Recipe, with_options
from ray_ddp.startup.frozen_origin import Built, WatchedInfo, stop_watching
from ray_ddp.utils.device import HALF_DTYPES


def build_model(
    recipe: Recipe, info: DataInfo, options: Mapping[str, Option], seed: int, widen: bool
) -> Built:
    """Calls the recipe's `model`. It reseeds the global generators.

    With `widen`, a model that has weights to train in half precision becomes a float32 one.
    """

    def again(other_seed: bool, restoring: bool = info.restoring) -> nn.Module:
        told = dataclasses.replace(info, restoring=restoring)
        model = _model(recipe, told, options, seed ^ 1 if other_seed else seed)
        return _widened(model) if half else model

    watched = WatchedInfo.of(info)
    model = _model(recipe, watched, options, seed)
    trained = (parameter.dtype for parameter in model.parameters() if parameter.requires_grad)
    half = next((each for each in trained if each in HALF_DTYPES), None) if widen else None
    return Built(
        _widened(model) if half else model,
        recipe.model,
        read_restoring=stop_watching(watched),
        again=again,
        anew=lambda: again(False, restoring=False),
        widened=half,
    )


def _widened(model: nn.Module) -> nn.Module:
    """Frozen weights go along, since a layer takes no input of another type than its own."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype in HALF_DTYPES:
            tensor.data = tensor.data.float()
    return model


def _model(recipe: Recipe, info: DataInfo, options: Mapping[str, Option], seed: int) -> nn.Module:
    seed_all(seed, "model")
    seed_torch(seed)  # the weights that a script gets when it seeds and then builds its model
    model = with_options(recipe.model, options)(info)
    if not isinstance(model, nn.Module):
        raise InputError(f"the recipe's model() must return a Module, not {type(model).__name__}.")
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        raise InputError(
            "the model has tensors on the meta device, which have no values. Build it as usual: "
            "with --shard full its large weights go to files, so it need not fit into memory."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError(
            "the model has lazy layers. Call it once inside the recipe's model(), for example on "
            "torch.zeros(2, *info.input_shape)."
        )
    return model
