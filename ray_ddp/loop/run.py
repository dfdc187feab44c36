"""What callbacks see of a run, and the list that calls them."""

import abc
import collections
import functools
from collections.abc import Callable, Sequence
from typing import SupportsFloat

from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from ray_ddp.callback import Callback
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.engine.objective import StepOutput
from ray_ddp.engine.state import NextRow, Progress
from ray_ddp.errors import InputError
from ray_ddp.events import Summary
from ray_ddp.loop.cadence import Cadence
from ray_ddp.loop.sync_point import Interval
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.parallel.world import World
from ray_ddp.report.pictures import as_picture
from ray_ddp.report.run_log import RunLog


class Reporter(abc.ABC):
    """How the user's code logs, in a callback or in its own loop."""

    def __init__(self, progress: Progress, next_row: NextRow) -> None:
        self.progress, self.next_row = progress, next_row
        self._media: collections.deque[Callable[[], None]] = collections.deque()

    @property
    def step(self) -> int:
        """The number of steps finished."""
        return self.progress.step

    def log(self, name: str, value: SupportsFloat) -> None:
        """Puts a number into the next logged row, in place of any earlier. Rank 0's counts."""
        if name in ("step", "epoch"):
            raise InputError(f"run.log cannot take the name {name!r}, which every row has already.")
        self.next_row[name] = float(value.detach() if isinstance(value, Tensor) else value)

    def log_text(self, name: str, text: str) -> None:
        """Shows text in TensorBoard and the trackers at this step, as it is. Rank 0's counts."""
        self._media.append(functools.partial(self._sink().text, self.step, name, str(text)))

    def log_image(self, name: str, image: Tensor | ArrayLike | Image.Image) -> None:
        """Shows an image in TensorBoard and the trackers at this step. Rank 0's counts.

        It is a Pillow image, or H x W, C x H x W or a batch of those, which becomes a grid. Floats
        outside 0..1 are stretched to that range.
        """
        picture = as_picture(image)
        self._media.append(
            functools.partial(self._sink().picture, self.step, name, lambda: picture)
        )

    def send_media(self) -> None:
        """Logs the texts and images, which wait so that work that is cut short leaves none."""
        while self._media:
            self._media.popleft()()

    @abc.abstractmethod
    def _sink(self) -> RunLog: ...


class Run(Reporter):
    """One rank's view of the run, which callbacks get.

    Attributes:
        model, optimizer: The bare model; and the optimizer, or a dict if the recipe has several.
        rank, device: Those of this worker.
        step, epoch: The number of steps finished; and the last one's epoch, counted from 1.
        scores: The latest evaluation's, as `val_NAME`. `after_evaluation` may add to them.

    Methods:
        log, log_text, log_image, stop
    """

    def __init__(
        self, strategy: Strategy, world: World, cadence: Cadence, progress: Progress
    ) -> None:
        super().__init__(progress, NextRow())
        self.strategy, self.world = strategy, world
        self.cadence = cadence
        self.model, self.optimizer = strategy.model, strategy.optimizers.given
        self.rank, self.device = world.rank, world.device
        self.records = RunLog()  # on rank 0, replaced once the run is restored
        self.summary: Summary = {}  # what `on_end` hooks add to summary.json
        self.stop_asked = False  # on this rank, by a user's callback
        self.stopping = False  # on every rank

    @property
    def epoch(self) -> int:
        """The epoch of the last finished step, counted from 1."""
        return self.cadence.epoch(self.step)

    @property
    def scores(self) -> dict[str, float]:
        """The latest evaluation's scores. `after_evaluation` may add to them."""
        return self.progress.scores

    @property
    def evaluation_due(self) -> bool:
        if self.stopping:
            return self.progress.evaluated_step < self.step
        return self.cadence.evaluation_due(self.step, self.progress.evaluated_step)

    @property
    def finished(self) -> bool:
        """Whether the run has taken its last step and evaluated it."""
        return (self.stopping or self.cadence.is_over(self.step)) and not self.evaluation_due

    def _sink(self) -> RunLog:
        return self.records

    def stop(self) -> None:
        """Finishes the run without another step, after a last evaluation. Any rank may call it."""
        self.stop_asked = True


class BuiltInCallback(Callback):
    """A callback of the loop's own, which has more hooks than a recipe's."""

    def after_sync(self, run: Run, interval: Interval) -> None:
        """Called when the ranks have pooled their metrics, and before they log or save.

        Which steps those are depends on timing, so this hook must not change the training.
        """

    def between_syncs(self, run: Run) -> None:
        """Called in place of `after_sync` where pooling would wait for a GPU. It must not wait."""

    def before_evaluation(self, run: Run) -> None:
        """Called at each evaluation, also in a run without a validation set."""

    def after_validation_batch(self, name: str, micro: MicroBatch, output: StepOutput) -> None:
        """Called for this rank's own batches of that set, so it must not start a collective."""

    def allows_save(self, run: Run) -> bool:
        """Returns False, on every rank alike, to skip the checkpoint that is due."""
        return True


class CallbackList:
    """Calls a hook of each callback, in order."""

    def __init__(self, callbacks: Sequence[BuiltInCallback], run: Run) -> None:
        self._callbacks, self._run = callbacks, run
        # A small step takes under a millisecond, so it skips the hooks that do nothing.
        self._before_step = [c for c in callbacks if type(c).before_step != Callback.before_step]
        self._after_step = [c for c in callbacks if type(c).after_step != Callback.after_step]

    def on_start(self) -> None:
        for callback in self._callbacks:
            callback.on_start(self._run)

    def before_step(self) -> None:
        for callback in self._before_step:
            callback.before_step(self._run)

    def after_step(self) -> None:
        for callback in self._after_step:
            callback.after_step(self._run)

    def after_sync(self, interval: Interval) -> None:
        for callback in self._callbacks:
            callback.after_sync(self._run, interval)

    def between_syncs(self) -> None:
        for callback in self._callbacks:
            callback.between_syncs(self._run)

    def before_evaluation(self) -> None:
        for callback in self._callbacks:
            callback.before_evaluation(self._run)

    def after_validation_batch(self, name: str, micro: MicroBatch, output: StepOutput) -> None:
        for callback in self._callbacks:
            callback.after_validation_batch(name, micro, output)

    def after_evaluation(self) -> None:
        for callback in self._callbacks:
            callback.after_evaluation(self._run)

    def allows_save(self) -> bool:
        return all(callback.allows_save(self._run) for callback in self._callbacks)

    def on_end(self) -> None:
        for callback in self._callbacks:
            callback.on_end(self._run)
