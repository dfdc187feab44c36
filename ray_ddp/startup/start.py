"""Notices when a finished run began from other weights than the same command would begin from."""

import contextlib
from collections.abc import Mapping
from typing import TypedDict

import torch
from torch import Tensor

from ray_ddp.checkpoint.weights import initial_weights
from ray_ddp.data.seeding import preserved_generators
from ray_ddp.errors import InputError
from ray_ddp.startup.frozen_origin import Built, drawn_with, is_near, sketch
from ray_ddp.utils.snapshot import unchanged

NUMBERS = 4096  # that are taken of each tensor


class Start(TypedDict):
    """`start` of config.json."""

    drawn_with: list[str]
    model: list[float] | None  # a sketch of what `model` gave, unless it read `info.restoring`
    init_from: list[float] | None


def start_of(built: Built) -> Start:
    """Call it on the model as `model` made it."""
    own = None if built.read_restoring else sketch_of(built.model.state_dict())
    return {"drawn_with": drawn_with(built.model), "model": own, "init_from": None}


def sketch_of(weights: Mapping[str, object]) -> list[float]:
    """Returns three numbers for a whole state_dict."""
    taken = [
        each.detach().flatten()[:: 1 + each.numel() // NUMBERS].to("cpu", torch.float32, copy=True)
        for each in weights.values()
        if isinstance(each, Tensor) and each.is_floating_point() and each.layout is torch.strided
    ]
    return sketch(torch.cat([torch.zeros(1, device="cpu"), *taken]))


def refuse_other_start(
    where: str, first: Start | None, now: Start, built: Built, init_from: str | None
) -> None:
    """Raises InputError if the weights to begin from have changed, as when a file is replaced."""
    if first is None:
        return
    changed = "the recipe's model() gives" if _model_differs(first, now, built) else ""
    if first["init_from"] and init_from:
        with contextlib.suppress(InputError):  # a finished run does not need that file
            if not is_near(first["init_from"], sketch_of(initial_weights(init_from)), torch.float):
                changed = f"--init-from {init_from} has"
    if changed:
        raise InputError(
            f"{where} holds the finished result of a different run: {changed} other weights than "
            "it began from. Put the first ones back, or choose another --name."
        )


def _model_differs(first: Start, now: Start, built: Built) -> bool:
    """Weights that are unseeded, or that an earlier launch has trained in place, prove nothing."""
    if not (first["model"] and now["model"]) or first["drawn_with"] != now["drawn_with"]:
        return False
    drawn_in = built.widened or next(built.model.parameters()).dtype
    if is_near(first["model"], now["model"], drawn_in):
        return False
    with preserved_generators(), unchanged(built.function, tensors=False):
        second = built.again(False)
    is_new = set(second.parameters()).isdisjoint(built.model.parameters())
    return is_new and is_near(now["model"], sketch_of(second.state_dict()), drawn_in)
