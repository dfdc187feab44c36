"""Weighted means of the loss and metrics, gathered without waiting for the device at each step."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ray_ddp.engine.objective import Outcome
from ray_ddp.errors import InputError

Sums = dict[str, list[float]]  # name -> [sum of weight x value, sum of weights]


class Tally:
    def __init__(self) -> None:
        self._entries: dict[str, list] = collections.defaultdict(list)

    def add(self, step: int, outcome: Outcome, weight: float) -> None:
        for name, value in outcome.metrics.items():
            if name != "loss":
                self._entries[name].append((step, weight, value))
        self._entries["loss"].append((step, weight, outcome.loss.detach()))

    def drain(self) -> tuple[Sums, set[int]]:
        """The sums since the last call, and the steps whose loss was not finite."""
        sums, bad_steps = {}, set()
        for name in sorted(self._entries, key=lambda name: name != "loss"):
            steps, weights, held = zip(*self._entries[name], strict=True)
            values = _floats(name, held)
            sums[name] = [sum(w * v for w, v in zip(weights, values, strict=True)), sum(weights)]
            if name == "loss":
                bad_steps = {s for s, v in zip(steps, values, strict=True) if not math.isfinite(v)}
        self._entries.clear()
        return sums, bad_steps


def _floats(name: str, values: tuple[Any, ...]) -> list[float]:
    try:
        if all(isinstance(value, torch.Tensor) and value.ndim == 0 for value in values):
            return torch.stack(values).double().tolist()  # one transfer, not one a value
        return [float(value) for value in values]
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"the metric {name!r} must be one number, the batch's mean.") from None


def merged(parts: Iterable[Mapping[str, list[float]]]) -> Sums:
    total: Sums = {}
    for part in parts:
        for name, (value, weight) in part.items():
            before = total.get(name, (0.0, 0.0))
            total[name] = [before[0] + value, before[1] + weight]
    return total


def means(sums: Sums, prefix: str = "") -> dict[str, float]:
    return {prefix + name: value / weight for name, (value, weight) in sums.items()}
