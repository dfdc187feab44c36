"""Proposes what a micro-batch's loss may be weighted by. The check picks among them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ray_ddp.engine.method import By, Weighting
from ray_ddp.engine.objective import Objective


class Counts(NamedTuple):
    """All that one pass might count for."""

    samples: int
    rows: int | None
    given: float | None
    denominators: Sequence[float]
    has_loss: bool


def proposals(
    objective: Objective, whole: Counts, parts: Sequence[Counts], verifies: bool
) -> Iterator[tuple[Weighting, list[float]]]:
    """Yields weightings with the parts' shares. The likeliest to hold in rare batches is first.

    With `verifies`, one that goes by a denominator has each step compare all the others with it.
    """
    options = [(By.GIVEN, 0), *((By.DENOMINATOR, n) for n in range(len(whole.denominators)))]
    options += [(By.ROWS, 0)] * (not objective.has_fixed_weights) + [(By.SAMPLES, 0)]
    for by, index in options:
        total, *weights = (weight_in(each, by, index) for each in (whole, *parts))
        # What does not add up over the parts is no count, such as the 2 of (a + b) / 2.
        if not (total > 0 and math.isclose(sum(weights), total, rel_tol=1e-5)):
            continue
        if objective.is_mean_of_samples:
            yield Weighting(By.SAMPLES), [part.samples / whole.samples for part in parts]
            return
        watches = by is By.DENOMINATOR and index >= objective.unwatched_denominators
        is_checked = watches and verifies and objective.is_users
        expected = _expected([whole, *parts], [total, *weights]) if is_checked else None
        unit = _unit(parts, weights)
        yield Weighting(by, unit, index, watches, expected), [each / total for each in weights]
    yield Weighting(By.SUM), [float(part.has_loss) for part in parts]


def weight_in(counts: Counts, by: By, index: int) -> float:
    """Returns what the pass counts for, or NaN if it has no such count."""
    if not counts.has_loss:
        return 0.0
    if by is By.DENOMINATOR:
        return counts.denominators[index] if index < len(counts.denominators) else 0.0
    found = {By.GIVEN: counts.given, By.ROWS: counts.rows, By.SAMPLES: counts.samples}[by]
    return math.nan if found is None else found


def _expected(passes: Sequence[Counts], weights: Sequence[float]) -> list[list[float] | None]:
    """Returns for each denominator the factor of the weight, or the constant, that it was."""
    rules: list[list[float] | None] = []
    length = len(passes[0].denominators)
    pairs = [
        (p.denominators, w)
        for p, w in zip(passes, weights, strict=True)
        if len(p.denominators) == length
    ]
    for number, first in enumerate(passes[0].denominators):
        fitting = (
            [factor, constant]
            for factor, constant in ((first / weights[0], 0.0), (0.0, first))
            if all(math.isclose(d[number], factor * w + constant, abs_tol=1e-5) for d, w in pairs)
        )
        rules.append(next(fitting, None))
    return rules


def _unit(parts: Sequence[Counts], weights: Sequence[float]) -> float:
    """Returns a sample's weight if it is constant, else a power of two, which scales exactly."""
    ratios = {weight / part.samples for part, weight in zip(parts, weights, strict=True)}
    top = max(ratios)
    return top if len(ratios) == 1 and top.is_integer() else 2.0 ** round(math.log2(top))
