"""Weighted means of the loss and metrics, and which scores are better."""

import itertools
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import SupportsFloat, TypeAlias, TypeGuard

from torch import Tensor

from ray_ddp.checkpoint.manifest import Score
from ray_ddp.engine.objective import StepOutput
from ray_ddp.errors import InputError, suggestion
from ray_ddp.utils.device import read_numbers

Sums: TypeAlias = dict[str, list[float]]  # name -> [sum of weight x value, sum of weights]
Entry: TypeAlias = tuple[int, str, float, float]  # step, name, weight, and weight x value
MAX_ENTRIES = 256  # that are passed on as they are
PHASE_LOSS = "loss of "  # and the phase's name
# Of a language model: its mean is logged as `perplexity`, and its sum gives the tokens a second.
LOG_PERPLEXITY, TOKENS = "log of the perplexity", "count of tokens"
MAX_EXPONENT = 700


class UnknownScore(InputError):
    """The recipe's `best` names no score."""


class MetricAccumulator:
    """Collects values without waiting for the device until `take`."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, str, SupportsFloat, SupportsFloat]] = []
        self.phase = ""  # whose passes are being added
        self.pooled: list[Entry] = []  # for the caller to keep all ranks' entries in

    def add(self, step: int, output: StepOutput, samples: int, weight: float) -> None:
        """Takes one pass on so many samples, whose loss has that weight."""
        if output.loss is not None:
            self._entries.append((step, self._loss_name, weight, output.loss.detach()))
        for name, (value, own) in output.metrics.items():
            if name != "loss":
                self._entries.append((step, name, samples if own is None else own, value))

    def discard_phase(self, step: int) -> None:
        """Forgets the present phase of that step, and the step's metrics with it."""

        def stays(entry: tuple[int, str, SupportsFloat, SupportsFloat]) -> bool:
            return entry[0] != step or (entry[1] != self._loss_name and _is_loss(entry[1]))

        self._entries = list(filter(stays, self._entries))
        self.pooled = list(filter(stays, self.pooled))

    @property
    def _loss_name(self) -> str:
        return PHASE_LOSS + self.phase if self.phase else "loss"

    def take(self) -> list[Entry]:
        """Returns this rank's entries since the last call."""
        entries, self._entries = self._entries, []
        elsewhere = [each for entry in entries for each in entry[2:] if _is_on_device(each)]
        read = dict(zip(map(id, elsewhere), read_numbers(elsewhere), strict=True))
        taken = []
        for step, name, weight, value in entries:
            try:
                weight, value = read.get(id(weight), weight), read.get(id(value), value)
                weight, value = float(weight), float(value)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(
                    f"the metric {name!r} must be one number, the batch's mean."
                ) from None
            if weight:  # a mean over nothing is 0/0
                taken.append((step, name, weight, weight * value))
        return taken

    def discard_after(self, step: int) -> None:
        self._entries = [entry for entry in self._entries if entry[0] <= step]
        self.pooled = [entry for entry in self.pooled if entry[0] <= step]


def _is_on_device(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_cpu and value.numel() == 1


def _is_loss(name: str) -> bool:
    return name == "loss" or name.startswith(PHASE_LOSS)


def added(sums: Sums, entries: Sequence[Entry]) -> Sums:
    """Returns `sums` with the entries added, to the same bit in whatever order they come.

    Each step's loss counts once, whatever it was the mean of.
    """
    total = {name: list(pair) for name, pair in sums.items()}
    total |= {name: [0.0, 0.0] for _, name, _, _ in entries if name not in total}
    for (_, name), (weights, values) in sorted(_grouped(entries).items()):
        value, weight = _sum(values), _sum(weights)
        total[name][0] += value / weight if _is_loss(name) else value
        total[name][1] += 1 if _is_loss(name) else weight
    return total


def joined(ranks: list[list[Entry]]) -> list[Entry]:
    """Returns few entries, to which `added` gives the very sums that it gives to all of these."""
    entries = [entry for each in ranks for entry in each]
    if len(entries) <= MAX_ENTRIES:
        return entries
    return [
        (step, name, weight, value)
        for (step, name), columns in _grouped(entries).items()
        for weight, value in itertools.zip_longest(*map(_exact_terms, columns), fillvalue=0.0)
    ]


def _grouped(entries: Iterable[Entry]) -> dict[tuple[int, str], tuple[list[float], list[float]]]:
    groups: dict[tuple[int, str], tuple[list[float], list[float]]] = {}
    for step, name, weight, value in entries:
        weights, values = groups.setdefault((step, name), ([], []))
        weights.append(weight)
        values.append(value)
    return groups


def _sum(values: list[float]) -> float:
    """Rounds only once."""
    try:
        return math.fsum(values)
    except (OverflowError, ValueError):  # where `sum` gives an infinity or NaN
        return sum(values)


def _exact_terms(values: list[float]) -> list[float]:
    """Returns the rounded sum, and then what each rounding has left over."""
    terms = [_sum(values)]
    while math.isfinite(terms[0]) and (rest := _sum([*values, *(-each for each in terms)])):
        terms.append(rest)
    return terms


def non_finite_steps(entries: Iterable[Entry]) -> set[int]:
    """Returns the steps whose loss was not finite."""
    return {step for step, name, _, value in entries if not math.isfinite(value) and _is_loss(name)}


def means(sums: Sums, prefix: str = "") -> dict[str, float]:
    """Returns the loss first. That of a step with phases is the sum of theirs."""
    found = {name: value / weight for name, (value, weight) in sums.items() if name != TOKENS}
    if LOG_PERPLEXITY in found:
        found = {"perplexity": math.exp(min(found.pop(LOG_PERPLEXITY), MAX_EXPONENT))} | found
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
        hint = suggestion(name, known, f"{direction}:") or (
            " Name one, or add it to `metrics`. --generate-samples 0 leaves out those of text."
        )
        raise UnknownScore(f"Recipe(best={best!r}) names none of: {', '.join(known)}.{hint}")
    return (direction, f"val_{name}") if scores else None


def ranking(scores: Mapping[str, float], best: str | None) -> Score | None:
    """Returns the score that `best` names, with the loss to break ties; None unless finite."""
    if (chosen := chosen_score(scores, best)) is None:
        return None
    direction, key = chosen
    values = [scores[key] if direction == "max" else -scores[key], -scores.get("val_loss", 0.0)]
    if not math.isfinite(values[1]):  # one bad sample spoils the loss, and not the other scores
        values[1] = -sys.float_info.max
    return values if all(map(math.isfinite, values)) else None
