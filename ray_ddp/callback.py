"""The interfaces through which features plug into the engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from ray_ddp.loop.run import Run

StateDict: TypeAlias = dict[str, Any]  # tensors and plain Python values, nested in any way


class Stateful(Protocol):
    """A part of a run that a checkpoint holds."""

    def state_dict(self) -> StateDict:
        """Returns the state. It may hold live tensors: the caller copies them."""

    def load_state_dict(self, state: StateDict, /) -> object:
        """Takes on a state that `state_dict` returned, with its tensors on the CPU."""


class MetricLogger(Protocol):
    """A destination of logged rows. It is called on rank 0's background thread."""

    def log_metrics(self, row: Mapping[str, float]) -> None:
        """Records one row, which has a `step`."""

    def flush(self) -> None:
        """Returns once all rows so far are stored."""


class Callback:
    """Acts at points of the loop. Every rank calls every hook at the same steps.

    A state that is not empty is saved from rank 0 and restored on every rank, before `on_start`.
    It is saved under `state_key`, which by default is the name of the class.

    Methods:
        on_start, before_step, after_step, after_evaluation, on_end, state_dict, load_state_dict
    """

    @property
    def state_key(self) -> str:
        """The name of this callback's state in a checkpoint. Fix it before renaming the class."""
        return type(self).__name__

    def on_start(self, run: Run) -> None:
        """Called before the first step of each launch or restart."""

    def before_step(self, run: Run) -> None:
        """Called before the step that follows `run.step`."""

    def after_step(self, run: Run) -> None:
        """Called after the update. `run.step` counts this step."""

    def after_evaluation(self, run: Run) -> None:
        """Called with `run.scores` set, before they are logged and the best is chosen.

        The model is in evaluation mode and has the scored weights, as in `on_end`.
        """

    def on_end(self, run: Run) -> None:
        """Called after the last save of a launch that finished or was stopped."""

    def state_dict(self) -> StateDict:
        """Returns what the run cannot save by itself: tensors and plain values, in any nesting."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        """Takes on what `state_dict` returned."""
