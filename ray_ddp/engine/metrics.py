"""Weighted means of the loss and metrics, and which scores are better."""

import collections
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import SupportsFloat, TypeAlias

import torch

from ray_ddp.checkpoint.manifest import Score
from ray_ddp.engine.loss import StepOutput
from ray_ddp.errors import InputError, suggestion

Sums: TypeAlias = dict[str, list[float]]  # name -> [sum of weight x value, sum of weights]
PHASE_LOSS = "loss of "  # and the phase's name


class UnknownScore(InputError):
    """The recipe's `best` names no score."""


class MetricAccumulator:
    """Collects values without waiting for the device until `drain`."""

    def __init__(self) -> None:
        self._entries: dict[str, list[tuple[int, SupportsFloat, SupportsFloat]]]
        self._entries = collections.defaultdict(list)

    def add(
        self,
        step: int,
        output: StepOutput,
        samples: int,
        phase: str = "",
        weight: float | None = None,
    ) -> None:
        """`weight` is the loss's, if the caller has already read it."""
        if output.loss is not None:
            known = output.weight if weight is None else weight
            entry = (step, samples if known is None else known, output.loss.detach())
            self._entries[PHASE_LOSS + phase if phase else "loss"].append(entry)
        for name, (value, own) in output.metrics.items():
            if name != "loss":
                self._entries[name].append((step, samples if own is None else own, value))

    def drain(self) -> tuple[Sums, set[int]]:
        """Returns the sums since the last call, and the steps whose loss was not finite."""
        sums, bad_steps = {}, set()
        for name, entries in self._entries.items():
            steps, weights, values = zip(*entries, strict=True)
            columns = zip(steps, _floats(name, weights), _floats(name, values), strict=True)
            counted = [(step, weight, value) for step, weight, value in columns if weight]
            if counted:  # a mean over nothing is 0/0
                sums[name] = [sum(w * v for _, w, v in counted), sum(w for _, w, _ in counted)]
            if name == "loss" or name.startswith(PHASE_LOSS):
                bad_steps |= {step for step, _, value in counted if not math.isfinite(value)}
        self._entries.clear()
        return sums, bad_steps


def _floats(name: str, values: Sequence[SupportsFloat]) -> list[float]:
    scalars = [value for value in values if isinstance(value, torch.Tensor) and value.ndim == 0]
    try:
        if len(scalars) == len(values) and len({scalar.device for scalar in scalars}) == 1:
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
    """Returns the loss first. That of a step with phases is the sum of theirs."""
    found = {name: value / weight for name, (value, weight) in sums.items()}
    names = [name for name in found if name.startswith(PHASE_LOSS)]
    losses = {f"{name.removeprefix(PHASE_LOSS)}_loss": found.pop(name) for name in names}
    if losses or "loss" in found:
        losses = {"loss": found.pop("loss", sum(losses.values()))} | losses
    return {prefix + name: value for name, value in (losses | found).items()}


def chosen_score(scores: Mapping[str, float], best: str | None) -> tuple[str, str] | None:
    """Returns "max" or "min" and the key of the score that picks the best weights, if one does.

    Raises UnknownScore if `best` names none of the scores.
    """
    if best == "":
        return None
    if best is None:
        defaults = [("max", "val_accuracy"), ("min", "val_loss")]
        return next((each for each in defaults if each[1] in scores), None)
    direction, _, name = best.partition(":")
    name = name.removeprefix("val_")
    if scores and f"val_{name}" not in scores:
        known = [key.removeprefix("val_") for key in scores if key != "val_samples"]
        hint = suggestion(name, known, f"{direction}:") or " Name one, or add it to `metrics`."
        raise UnknownScore(f"Recipe(best={best!r}) names none of: {', '.join(known)}.{hint}")
    return (direction, f"val_{name}") if scores else None


def ranking(scores: Mapping[str, float], best: str | None) -> Score | None:
    """Returns the score that `best` names, with the loss to break ties; None unless finite."""
    if (chosen := chosen_score(scores, best)) is None:
        return None
    direction, key = chosen
    values = [scores[key] if direction == "max" else -scores[key], -scores.get("val_loss", 0.0)]
    if best and not math.isfinite(values[1]):  # a score that was asked for counts without the loss
        values[1] = -sys.float_info.max
    return values if all(map(math.isfinite, values)) else None
