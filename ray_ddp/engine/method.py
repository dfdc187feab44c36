"""How a step is shared out: the rung of the ladder, and what the check has found for it."""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from ray_ddp.callback import StateDict
from ray_ddp.engine.objective import Objective, StepOutput, Weight

# For each tensor, by its path and its number of axes, the axis of its rows, or None if it has none.
Axes: TypeAlias = Mapping[str, int | None]


class Rung(enum.IntEnum):
    """The ways to share out a step. Each is right in more cases than the one before."""

    ACCUMULATE = 0  # the step on each micro-batch, weighted
    GATHER = 1  # `forward` on each micro-batch, and the loss on the gathered outputs
    SPLIT = 2  # the step on the whole batch, with the calls of row-wise modules split


class By(enum.StrEnum):
    """What a micro-batch's loss is weighted by."""

    WHOLE = enum.auto()  # nothing, since the batch is not cut
    GIVEN = enum.auto()  # the weight that the step returns
    DENOMINATOR = enum.auto()
    ROWS = enum.auto()  # of the collated batch
    SAMPLES = enum.auto()
    SUM = enum.auto()  # nothing, since the losses add up


class DoesNotFit(Exception):
    """The method is not exact for this step. Every rank raises it, before anything has changed."""


@dataclass(frozen=True)
class Weighting:
    """How the losses of a batch's parts make up the batch's."""

    by: By = By.WHOLE
    unit: float = 1.0  # the usual weight of one sample
    index: int = 0  # of the denominator
    watches: bool = False  # whether each pass is watched for its denominators
    # What each denominator is: so many times the weight, plus a constant. None: anything.
    expected: Sequence[Sequence[float] | None] | None = None

    def weight_of(self, output: StepOutput, rows: int | None) -> Weight:
        """Returns what a micro-batch counts for. It is NaN if the output does not tell."""
        if self.by is By.DENOMINATOR:
            if self.index < len(output.denominators):
                return output.denominators[self.index]
            return 0 if output.loss is None or output.loss == 0 else math.nan  # "nothing here"
        if self.by is By.GIVEN:
            return math.nan if output.weight is None else output.weight
        return rows if self.by is By.ROWS else None

    def covers(self, other: "Weighting") -> bool:
        """Tells whether the two differ at most in their unit, which changes only rounding."""
        lengths = {len(each.expected or ()) for each in (self, other)}
        return (self.by, self.index) == (other.by, other.index) and len(lengths) == 1

    def explains(self, output: StepOutput, weight: float) -> bool:
        """Tells whether the loss's means are taken over what they were in the check."""
        if self.expected is None or math.isnan(weight):
            return not math.isnan(weight)
        if len(output.denominators) != len(self.expected):
            return output.loss is None or not (weight or output.loss)
        return all(
            rule is None
            or math.isclose(count, rule[0] * weight + rule[1], abs_tol=1e-5, rel_tol=1e-5)
            for count, rule in zip(output.denominators, self.expected, strict=True)
        )


@dataclass(frozen=True)
class Signature:
    """Where the rows lie in one kind of call of a row-wise module."""

    inputs: Axes
    outputs: Axes


@dataclass(frozen=True)
class Method:
    """The check's verdict. The default suits a batch that is not cut."""

    rung: Rung = Rung.ACCUMULATE
    weightings: Mapping[str, Weighting] = field(default_factory=dict)  # by phase
    modules: Mapping[str, Sequence[Signature]] = field(default_factory=dict)  # that are split
    advancing: Sequence[str] = ()  # tensors that a pass changes alike whatever its samples
    is_checked: bool = True  # if not, the result may depend on the cut

    def as_state(self) -> StateDict:
        """Returns it as plain values."""
        state: StateDict = dataclasses.asdict(self) | {"rung": self.rung.name}
        for weighting in state["weightings"].values():
            weighting["by"] = weighting["by"].name
        return state

    @classmethod
    def from_state(cls, state: StateDict) -> "Method":
        return cls(
            Rung[state["rung"]],
            {p: Weighting(**w | {"by": By[w["by"]]}) for p, w in state["weightings"].items()},
            {name: [Signature(**s) for s in each] for name, each in state["modules"].items()},
            state["advancing"],
            state.get("is_checked", True),
        )


class Ladder(Protocol):
    """The phases of a step, with the method by which they are shared out."""

    objectives: Mapping[str, Objective]
    method: Method

    def check_if_due(self, step: int, has_switched: bool) -> None:
        """May change the method, before the step that follows `step` steps."""

    def climb(self, step: int) -> None:
        """Finds another method, after `DoesNotFit`. Every rank must call it."""
