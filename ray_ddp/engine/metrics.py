"""Weighted means of the loss and metrics, and which scores are better."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import SupportsFloat, TypeAlias

import torch

from ray_ddp.checkpoint.manifest import Score
from ray_ddp.engine.loss import StepOutput
from ray_ddp.errors import InputError

Sums: TypeAlias = dict[str, list[float]]  # name -> [sum of weight x value, sum of weights]


class MetricAccumulator:
    """Collects values without waiting for the device until `drain`."""

    def __init__(self) -> None:
        self._entries: dict[str, list[tuple[int, float, SupportsFloat]]]
        self._entries = collections.defaultdict(list)

    def add(self, step: int, output: StepOutput, weight: float) -> None:
        for name, value in output.metrics.items():
            if name != "loss":
                self._entries[name].append((step, weight, value))
        self._entries["loss"].append((step, weight, output.loss.detach()))

    def drain(self) -> tuple[Sums, set[int]]:
        """Returns the sums since the last call, and the steps whose loss was not finite."""
        sums, bad_steps = {}, set()
        for name in sorted(self._entries, key=lambda name: name != "loss"):
            steps, weights, held = zip(*self._entries[name], strict=True)
            values = _floats(name, held)
            sums[name] = [sum(w * v for w, v in zip(weights, values, strict=True)), sum(weights)]
            if name == "loss":
                bad_steps = {s for s, v in zip(steps, values, strict=True) if not math.isfinite(v)}
        self._entries.clear()
        return sums, bad_steps


def _floats(name: str, values: tuple[SupportsFloat, ...]) -> list[float]:
    scalars = [value for value in values if isinstance(value, torch.Tensor) and value.ndim == 0]
    try:
        if len(scalars) == len(values):
            return torch.stack(scalars).double().tolist()  # one transfer, not one a value
        return [float(value) for value in values]
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"the metric {name!r} must be one number, the batch's mean.") from None


def merged(parts: Iterable[Sums]) -> Sums:
    total: Sums = {}
    for part in parts:
        for name, (value, weight) in part.items():
            before = total.get(name, (0.0, 0.0))
            total[name] = [before[0] + value, before[1] + weight]
    return total


def means(sums: Sums, prefix: str = "") -> dict[str, float]:
    return {prefix + name: value / weight for name, (value, weight) in sums.items()}


def ranking(scores: Mapping[str, float], best: str | None) -> Score | None:
    """Returns the score that `best` names, with the loss to break ties; None unless finite.

    Raises InputError if `best` names none of the scores.
    """
    if "val_loss" not in scores:
        return None
    default = "max:accuracy" if "val_accuracy" in scores else "min:loss"
    direction, _, name = (best or default).partition(":")
    key = "val_" + name.removeprefix("val_")
    if key not in scores:
        raise InputError(f"Recipe(best={best!r}) names none of: {', '.join(scores)}.")
    values = [scores[key] if direction == "max" else -scores[key], -scores["val_loss"]]
    return values if all(map(math.isfinite, values)) else None
