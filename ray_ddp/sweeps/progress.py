"""The state of a running sweep: which trial comes next, and what each of their messages means."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from ray_ddp.checkpoint.fork import copy_checkpoint
from ray_ddp.checkpoint.manifest import Checkpoints
from ray_ddp.engine.metrics import chosen_score
from ray_ddp.errors import InputError, RayDDPError, TrainingError, suggestion
from ray_ddp.events import Evaluated, Event, LiveTable, Notice, StepsTaken, WarningRaised
from ray_ddp.launch.signals import Signals
from ray_ddp.store.folder import Folder
from ray_ddp.store.lock import locked
from ray_ddp.sweeps import table
from ray_ddp.sweeps.record import Record, Status, TrialRecord
from ray_ddp.sweeps.schedulers import Scheduler
from ray_ddp.sweeps.trial import Ended, Message

REDRAW_SECONDS = 0.5


class Progress:
    """Keeps the record up to date in `folder`. `metric` is None for the default."""

    def __init__(
        self,
        record: Record,
        folder: Folder,
        scheduler: Scheduler,
        metric: str | None,
        most_at_once: int,
        max_failures: int,
        stop_files: Path,
        signals: Signals,
        show: Callable[[Event], None],
    ) -> None:
        self.record, self._folder, self._scheduler, self._metric = record, folder, scheduler, metric
        self._stop_files, self._signals, self._show = stop_files, signals, show
        self._room = self._most_at_once = most_at_once
        self._max_failures = max_failures
        self.error: RayDDPError | None = None  # that ends the sweep
        self._steps: dict[str, int] = {}  # of the trials whose processes have begun
        self._crowded_out = collections.Counter[str]()
        self._lost = collections.Counter[str]()
        self._drawn_at = 0.0
        self._move_on()

    @property
    def is_stopping(self) -> bool:
        return bool(self.error or self._signals.received)

    @property
    def is_over(self) -> bool:
        if self.is_stopping:
            return not self._steps
        return not self.record.with_status(Status.WAITING, Status.RUNNING)

    def next_trial(self) -> TrialRecord | None:
        """Returns a trial to launch now, if there is room for one."""
        waiting, running = map(self.record.with_status, (Status.WAITING, Status.RUNNING))
        if self.is_stopping or not waiting or len(running) >= self._room:
            return None
        trial = min(waiting, key=lambda each: (self._crowded_out[each.name], -len(each.steps)))
        trial.status = Status.RUNNING
        (self._stop_files / trial.name).unlink(missing_ok=True)
        return trial

    def tick(self) -> None:
        """Passes a stop on to the trials, and draws the table."""
        for trial in self.record.with_status(Status.RUNNING) if self.is_stopping else ():
            (self._stop_files / trial.name).touch()
        if time.monotonic() - self._drawn_at > REDRAW_SECONDS:
            self._drawn_at = time.monotonic()
            self._show(LiveTable(table.live_lines(self.record, self._steps)))

    def on_message(self, trial: TrialRecord, message: Message) -> None:
        """A trial waits until this returns."""
        try:
            match message:
                case None:
                    self._steps[trial.name] = max(trial.steps, default=0)
                case StepsTaken():
                    self._steps[trial.name] = message.step
                case Evaluated():
                    self._on_evaluation(trial, message)
                case Notice() if message.text.startswith(("Note:", "Warning:")):
                    self._show(Notice(message.text, message.style, once=True))
                case WarningRaised():
                    self._show(message)
                case Ended():
                    self._on_end(trial, message)
        except RayDDPError as error:
            self.error = self.error or error
            self.tick()

    def on_loss(self, trial: TrialRecord) -> None:
        """Call if a trial's process has ended before it could tell how its run did."""
        self._lost[trial.name] += 1
        if 0 <= self._max_failures < self._lost[trial.name]:
            cause = f"its process was lost more often than --max-failures {self._max_failures}."
            self.on_message(trial, Ended(Status.FAILED, cause))
        else:
            self._show(Notice(f"The process of {trial.name} was lost. It goes on in a new one."))
            self.on_message(trial, Ended(Status.STOPPED))

    def _on_evaluation(self, trial: TrialRecord, event: Evaluated) -> None:
        record, known = self.record, max(trial.steps, default=0)
        self._steps[trial.name] = event.step
        if event.step > known and event.scores:  # or else a resume has taken these steps again
            record.metric = record.metric or _full_metric(self._metric, event.scores)
            if (score := event.scores.get(record.metric.partition(":")[2])) is not None:
                trial.steps.append(known := event.step)
                trial.scores.append(score if math.isfinite(score) else None)
                trial.stops = not self._scheduler.goes_on(trial) or trial.stops
                record.write(self._folder)
        if trial.stops and event.step >= known:
            (self._stop_files / trial.name).touch()

    def _on_end(self, trial: TrialRecord, ended: Ended) -> None:
        self._steps.pop(trial.name, None)
        trial.status, trial.error = ended.status, ended.error
        if ended.status is Status.WAITING:
            trial.error = None
            self._make_room(trial, ended)
        elif ended.status is Status.STOPPED:
            is_done = trial.stops and trial.is_saved(self._folder)
            trial.status = Status.PAUSED if is_done else Status.WAITING
        if trial.status is not Status.WAITING:
            self._room = min(self._room + 1, self._most_at_once)
            self._show(Notice(table.ending_line(self.record, trial), None))
        self._move_on()
        if trial.status is Status.FINISHED and self.record.metric is None:
            _full_metric(self._metric, {})

    def _make_room(self, trial: TrialRecord, ended: Ended) -> None:
        """Fewer trials run at once. The sweep ends if even one alone has waited in vain."""
        waiting = self.record.with_status(Status.WAITING)
        is_alone = self._room == 1 and not self.record.with_status(Status.RUNNING)
        self._room = max(1, self._room - 1)
        self._crowded_out[trial.name] += 1
        if is_alone and all(self._crowded_out[each.name] for each in waiting):
            raise TrainingError(f"{trial.name} found no workers {ended.error}")

    def _move_on(self) -> None:
        record = self.record
        self._scheduler.update()
        record.write(self._folder, with_copy=True)
        for trial in record.trials:
            # Now, since the parent will soon prune that checkpoint.
            if trial.parent and trial.status is Status.WAITING and not trial.scores:
                self._begin_fork(trial)

    def _begin_fork(self, trial: TrialRecord) -> None:
        folder = self._folder.child(trial.name)
        if not Checkpoints(folder).any_written():
            with contextlib.suppress(RayDDPError), locked(folder):  # which the trial meets again
                copy_checkpoint(trial.fork_from(self._folder), folder)


def _full_metric(metric: str | None, scores: Mapping[str, float]) -> str:
    """Returns the direction and the whole name of the score. Raises InputError if there is none."""
    direction, _, name = (metric or "").partition(":")
    if metric is None and (default := chosen_score(scores, None)):
        return ":".join(default)
    for key in (f"val_{name}", name):
        if key in scores:
            return f"{direction}:{key}"
    known = [key.removeprefix("val_") for key in scores if key != "val_samples"]
    if not known:
        raise InputError(
            "the trials have no score to be ranked by. Have the script log one after each "
            'epoch, as in run.log("val_loss", value).'
        )
    problem = f"--metric {metric} names none of"
    problem = problem if metric else "give --metric max:NAME or min:NAME for one of"
    hint = suggestion(name, known, f"{direction}:")
    raise InputError(f"{problem} the trials' scores: {', '.join(known)}.{hint}")
