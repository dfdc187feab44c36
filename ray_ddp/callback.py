"""The interfaces through which features plug into the engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from ray_ddp.data.sampler import MicroBatch
    from ray_ddp.engine.objective import StepOutput
    from ray_ddp.loop.run import Run
    from ray_ddp.loop.sync_point import Interval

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

    The public hooks are `on_start`, `before_step`, `after_step`, `after_evaluation` and `on_end`.
    The others serve the built-in callbacks, and are not called on a recipe's. A state that is not
    empty is saved from rank 0 and restored on every rank, before `on_start`.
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

    def after_sync(self, run: Run, interval: Interval) -> None:
        """Called when the ranks have pooled their metrics, and before they log or save.

        Which steps those are depends on timing, so this hook must not change the training.
        """

    def between_syncs(self, run: Run) -> None:
        """Called in place of `after_sync` where pooling would wait for a GPU. It must not wait."""

    def before_evaluation(self, run: Run) -> None:
        """Called at each evaluation, also in a run without a validation set."""

    def after_validation_batch(self, run: Run, micro: MicroBatch, output: StepOutput) -> None:
        """Called for this rank's own batches, so it must not start a collective."""

    def after_evaluation(self, run: Run) -> None:
        """Called with `run.scores` set, before they are logged and the best is chosen.

        The model is in evaluation mode and has the scored weights, as in `on_end`.
        """

    def allows_save(self, run: Run) -> bool:
        """Returns False, on every rank alike, to skip the checkpoint that is due."""
        return True

    def on_end(self, run: Run) -> None:
        """Called after the last save of a launch that finished or was stopped."""

    def state_dict(self) -> StateDict:
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        pass
