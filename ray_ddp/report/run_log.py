"""All that a run records besides its checkpoints."""

import functools
import logging
from collections.abc import Callable, Mapping

import numpy as np
from PIL import Image

from ray_ddp.callback import MetricLogger
from ray_ddp.config import Option
from ray_ddp.events import Event, Summary
from ray_ddp.monitor import Monitor
from ray_ddp.report.jsonl import JsonlLogger
from ray_ddp.report.tensorboard import EventWriter
from ray_ddp.report.trackers.group import Trackers
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import SUMMARY, write_json
from ray_ddp.utils.redaction import redacted

logger = logging.getLogger(__name__)


class RunLog:
    """Records nothing. Ranks other than 0 have this one, so that what all ranks log counts once."""

    def event(self, event: Event) -> None:
        """Tells the user."""

    def metrics(self, row: Mapping[str, float]) -> None:
        """Logs a row, which has a `step`."""

    def hyperparameters(self, values: Mapping[str, Option]) -> None:
        """Records the settings by which runs are compared."""

    def picture(self, step: int, tag: str, draw: Callable[[], Image.Image]) -> None:
        """Logs a picture. `draw` is called later, on another thread."""

    def text(self, step: int, tag: str, text: str) -> None:
        """Logs a piece of text."""

    def histograms(self, step: int, samples: Mapping[str, np.ndarray]) -> None:
        """Logs a histogram of each array, which the caller must not change afterwards."""

    def file(self, name: str, content: bytes) -> None:
        """Puts a file into the run folder."""

    def summary(self, summary: Summary) -> None:
        """Replaces summary.json, after all that was logged before."""

    def flush(self) -> None:
        """Has all that was logged so far stored, at the latest with the next checkpoint."""


class FolderLog(RunLog):
    """Writes in the background. What an earlier launch logged from `first_step` on is dropped."""

    def __init__(
        self,
        folder: Folder,
        first_step: int,
        writer: BackgroundWriter,
        monitor: Monitor,
        trackers: Trackers,
    ) -> None:
        self._folder, self._submit, self._monitor = folder, writer.submit, monitor
        self._events = EventWriter(folder, first_step)
        self._trackers, self._submit_latest = trackers, writer.submit_latest
        rows = JsonlLogger(folder, first_step)
        self._loggers: list[MetricLogger] = [rows, self._events, trackers]

    def event(self, event: Event) -> None:
        self._monitor.emit(event)

    def metrics(self, row: Mapping[str, float]) -> None:
        def write() -> None:
            for each in self._loggers:
                each.log_metrics(row)

        self._submit(write)

    def hyperparameters(self, values: Mapping[str, Option]) -> None:
        self._submit(functools.partial(self._events.hyperparameters, values))

    def picture(self, step: int, tag: str, draw: Callable[[], Image.Image]) -> None:
        def write() -> None:
            try:
                picture = draw()
            except Exception as error:  # a failed job would cancel every later save
                logger.warning("Note: the picture %s cannot be drawn (%r).", tag, error)
            else:
                self._events.picture(step, tag, picture)
                self._trackers.picture(step, tag, picture)

        self._submit(write)

    def text(self, step: int, tag: str, text: str) -> None:
        text = redacted(text)
        self._submit(functools.partial(self._events.text, step, tag, text))
        self._submit(functools.partial(self._trackers.text, step, tag, text))

    def histograms(self, step: int, samples: Mapping[str, np.ndarray]) -> None:
        self._submit(functools.partial(self._events.histograms, step, samples))

    def file(self, name: str, content: bytes) -> None:
        self._submit(functools.partial(self._folder.write, name, content))

    def summary(self, summary: Summary) -> None:
        self.flush()
        self._submit(functools.partial(write_json, self._folder, SUMMARY, summary))

    def flush(self) -> None:
        for each in self._loggers:
            self._submit_latest(each.flush)  # a checkpoint flushes the logs by itself
