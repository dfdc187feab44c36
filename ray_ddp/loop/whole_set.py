"""Scores that are no mean over samples, from outputs that arrive in order in one place."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ray_ddp.config import Option
from ray_ddp.data import nested
from ray_ddp.data.cpu_fallback import helped_on
from ray_ddp.data.reorder import joined_in_order
from ray_ddp.data.seeding import seed_all
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch, MetricObject, Recipe, with_options

MAX_VALUES = 1000  # of a metric that gives one for each class


class Part(NamedTuple):
    slot: int
    batch: int  # which one of the validation set's it belongs to
    samples: int
    pair: Batch  # (outputs, targets)
    places: np.ndarray | None = None  # in the set, if its samples were grouped by length


class WholeSet:
    """Feeds metric objects batch by batch, and `score` at the end.

    It keeps one batch, unless there is a `score`.
    """

    def __init__(
        self,
        recipe: Recipe,
        options: Mapping[str, Option],
        device: torch.device,
    ) -> None:
        self._device = device
        self._score = with_options(recipe.score, options) if recipe.score else None
        self._metrics = {
            name: copy.deepcopy(metric)  # the recipe may hold one under two names
            for name, metric in recipe.metrics.items()
            if isinstance(metric, MetricObject)
        }
        for metric in self._metrics.values():
            if isinstance(metric, nn.Module):
                metric.to(device)
        self.reset()

    @property
    def is_needed(self) -> bool:
        return bool(self._score or self._metrics)

    def reset(self) -> None:
        self._waiting: list[Part] = []
        self._kept: list[Part] = []
        for metric in self._metrics.values():
            metric.reset()

    def add(self, part: Part, layout: nested.Layout) -> None:
        if self._waiting and self._waiting[0].batch != part.batch:
            self._take_batch(layout)
        self._waiting.append(part)
        if self._score:
            self._kept.append(part)

    def result(self, layout: nested.Layout) -> dict[str, float]:
        """Returns the scores, and starts afresh."""
        self._take_batch(layout)
        scores: dict[str, float] = {}
        for name, metric in self._metrics.items():
            scores |= _numbers(name, helped_on(self._device, metric.compute)())
        if self._score and self._kept:
            seed_all("score")
            try:
                whole = _joined(self._kept, layout, ragged=True)
            except nested.Unjoinable as reason:
                raise InputError(f"`score` needs the whole set's outputs, but {reason}.") from None
            returned = self._score(*nested.widened(whole))
            if not isinstance(returned, Mapping):
                raise InputError(
                    f"the recipe's score must return {{name: number}}, not a "
                    f"{type(returned).__name__}."
                )
            for name, value in returned.items():
                scores |= _numbers(str(name).removeprefix("val_"), value)
        self.reset()
        return scores

    def _take_batch(self, layout: nested.Layout) -> None:
        parts, self._waiting = self._waiting, []
        if not (parts and self._metrics):
            return
        try:
            pairs = [_joined(parts, layout)]
        except nested.Unjoinable:
            pairs = [part.pair for part in parts]
        for pair in pairs:
            pair = nested.map_tensors(lambda tensor: tensor.to(self._device), pair)
            for metric in self._metrics.values():
                helped_on(self._device, metric.update)(*nested.widened(pair))


def _joined(parts: list[Part], layout: nested.Layout, ragged: bool = False) -> Batch:
    pairs, sizes = [part.pair for part in parts], [part.samples for part in parts]
    return joined_in_order(pairs, sizes, [part.places for part in parts], layout, ragged)


def _numbers(name: str, value: object, inside: bool = False) -> dict[str, float]:
    """Names each number of a metric's result. Arrays inside a dict are left out."""
    if isinstance(value, Mapping):
        found: dict[str, float] = {}
        for key, each in value.items():
            own = str(key) == name or str(key).startswith(f"{name}_")
            found |= _numbers(str(key) if own else f"{name}_{key}", each, inside=True)
        return found
    try:
        array = np.asarray(value.double().cpu() if isinstance(value, Tensor) else value, np.float64)
    except (TypeError, ValueError):
        array = None
    if array is not None and array.ndim == 0 and value is not None:
        return {name: array.item()}
    if inside:
        return {}
    if array is None or array.ndim != 1 or len(array) > MAX_VALUES:
        raise InputError(
            f"the score {name!r} must be a number, a dict of numbers, or a row of up to "
            f"{MAX_VALUES:,}. Reduce it to one, or log it from a callback."
        )
    if len(array) == 1:
        return {name: array.item()}
    return {f"{name}_{number}": each for number, each in enumerate(array.tolist())}
