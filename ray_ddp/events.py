"""What a run tells the outside: events on the way, and its outcome. Imports no torch."""

import enum
import signal
from dataclasses import dataclass
from typing import Any, TypeAlias

Summary: TypeAlias = dict[str, Any]  # summary.json, whose keys include the recipe's metrics


class StopReason(enum.Enum):
    """Why the ranks are asked to save and stop before the run is over."""

    PREEMPTED = "preempted"  # another set of workers goes on
    SIGHUP = "SIGHUP"
    SIGINT = "SIGINT"
    SIGTERM = "SIGTERM"

    @classmethod
    def of_signal(cls, number: int) -> "StopReason":
        return cls(signal.Signals(number).name)

    @property
    def signal_number(self) -> int:
        """Raises KeyError for PREEMPTED."""
        return signal.Signals[self.value].value


@dataclass(frozen=True)
class RunOutcome:
    """How a launch ended without an error. `stop` is None if the run is finished."""

    stop: StopReason | None
    summary: Summary
    already_finished: bool = False


@dataclass(frozen=True)
class Placement:
    host: str
    device: str
    threads: int


@dataclass(frozen=True)
class RunStarted:
    """The ranks are about to take the step after `step`."""

    folder: str
    checkpoint: str
    recipe: str
    parameters: int
    trainable: int
    precision: str
    step: int
    ranks: list[Placement]
    # A script tells none of the rest.
    train_samples: int | None = None  # None, here and below: a stream has not told yet
    val_samples: int = 0
    batch_size: int = 0
    micro_batch_size: int = 0
    micro_batches: int = 0
    epochs: int | None = None
    steps_per_epoch: int | None = None
    last_step: int | None = None
    sync: str = ""


@dataclass(frozen=True)
class StepsTaken:
    step: int
    last_step: int | None
    loss: float | None  # None if a script logs none
    samples_per_second: float
    step_seconds: float
    tokens_per_second: float = 0.0


@dataclass(frozen=True)
class Evaluated:
    """`scores` has the epoch's `train_` means and the `val_` scores."""

    step: int
    epoch: int
    epochs: int | None
    ends_epoch: bool
    scores: dict[str, float]


@dataclass(frozen=True)
class Notice:
    """A line for the user. With `once`, the same text from other processes is dropped."""

    text: str
    style: str | None = "yellow"
    once: bool = False


@dataclass(frozen=True)
class LiveTable:
    """Takes the place of the one before, below all other lines. An empty one takes that away."""

    lines: list[str]


@dataclass(frozen=True)
class Printed:
    """A line that the user's code wrote."""

    text: str
    to_stderr: bool = False


@dataclass(frozen=True)
class WarningRaised:
    """A Python warning. `base` is the nearest built-in class of its `category`."""

    text: str
    category: str
    base: str
    filename: str
    line: int


Event: TypeAlias = (
    RunStarted | StepsTaken | Evaluated | Notice | LiveTable | Printed | WarningRaised
)
