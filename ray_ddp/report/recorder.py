"""Everything rank 0 writes, done in order on one background thread."""

import json
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ray_ddp.checkpoint.manifest import Checkpoints, to_bytes
from ray_ddp.report.pictures import Confusion, confusion_picture, mistakes_picture
from ray_ddp.report.tensorboard import EventWriter
from ray_ddp.store.growing import GrowingFile
from ray_ddp.store.run import METRICS, SUMMARY, WEIGHTS, json_line, write_json


class Recorder:
    """Rows from `first_step` on, which an earlier launch logged and lost, are dropped."""

    def __init__(self, checkpoints: Checkpoints, first_step: int, keep: int) -> None:
        self.checkpoints, self.folder, self.keep = checkpoints, checkpoints.folder, keep
        earlier = (self.folder.read(METRICS) or b"").splitlines(keepends=True)
        kept = b"".join(line for line in earlier if _logged_before(line, first_step))
        self.metrics = GrowingFile(self.folder, METRICS, kept)
        self.events = EventWriter(self.folder, first_step)
        self._jobs: queue.Queue[Callable[[], object] | None] = queue.Queue()
        self._error: Exception | None = None
        self._saving = threading.Semaphore()  # one snapshot in memory at a time
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                if self._error is None:
                    job()
            except Exception as error:
                self._error = error
                self._saving.release()
            del job

    def check(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        """Waits until all is written. `check` then tells whether it was."""
        self._jobs.put(self._flush)
        self._jobs.put(None)
        self._thread.join()

    def _flush(self) -> None:
        self.metrics.flush()
        self.events.flush()

    def hyperparameters(self, values: Mapping[str, Any]) -> None:
        self._jobs.put(lambda: self.events.hyperparameters(values))

    def log(self, row: Mapping[str, Any]) -> None:
        def write() -> None:
            self.metrics.append(json_line(row))
            self.events.scalars(row)

        self._jobs.put(write)

    def pictures(
        self, step: int, confusion: Confusion, mistakes: Sequence, classes: Sequence[str]
    ) -> None:
        def write() -> None:
            if confusion:
                self.events.picture(step, "val/confusion", confusion_picture(confusion, classes))
            if mistakes:
                self.events.picture(step, "val/worst_mistakes", mistakes_picture(mistakes, classes))

        self._jobs.put(write)

    def checkpoint(
        self,
        step: int,
        snapshot: Callable[[], dict[str, Any]],
        position: dict[str, Any],
        score: list | None,
        histograms: Sequence[str],
    ) -> None:
        """Waits for the save before, takes the snapshot, and returns while it is written."""
        self._saving.acquire()
        self.check()
        states = snapshot()

        def write() -> None:
            if weights := {n: states[WEIGHTS][n] for n in histograms if n in states[WEIGHTS]}:
                self.events.histograms(step, weights)
            self._flush()  # a resume must find every row up to this step
            self.checkpoints.save(step, states, position, score)
            self.checkpoints.prune(self.keep)
            self._saving.release()

        self._jobs.put(write)

    def file(self, name: str, content: bytes) -> None:
        self._jobs.put(lambda: self.folder.write(name, content))

    def final_weights(self, weights: Mapping[str, Any]) -> None:
        self._jobs.put(lambda: self.folder.write(WEIGHTS, to_bytes(weights)))

    def summary(self, summary: Mapping[str, Any]) -> None:
        self._jobs.put(self._flush)
        self._jobs.put(lambda: write_json(self.folder, SUMMARY, summary))


def _logged_before(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] < step
    except (ValueError, KeyError, TypeError):
        return False
