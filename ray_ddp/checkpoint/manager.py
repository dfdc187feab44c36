"""Saves a run's state in the background, and restores it."""

import threading
import time
from typing import Protocol

from ray_ddp.checkpoint.formats import v1
from ray_ddp.checkpoint.manifest import Checkpoint, Checkpoints, Score, to_bytes
from ray_ddp.monitor import Monitor
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import WEIGHTS


class Snapshottable(Protocol):
    """All that saving and restoring know of a run. `TrainState` implements it."""

    def snapshot(self, only: str | None = None) -> v1.States: ...
    def restore(self, states: v1.States) -> None: ...


class CheckpointManager:
    """Every rank makes each call. `checkpoints` is None on the ranks that do not write."""

    def __init__(
        self,
        state: Snapshottable,
        checkpoints: Checkpoints | None,
        writer: BackgroundWriter,
        monitor: Monitor,
        keep: int,
    ) -> None:
        self._state, self._checkpoints, self._keep = state, checkpoints, keep
        self._writer, self._monitor = writer, monitor
        self._pending: threading.Event | None = None
        self._saved_at = time.monotonic()

    @property
    def seconds_since_save(self) -> float:
        return time.monotonic() - self._saved_at

    def check(self) -> None:
        """Raises the error of a background write that has failed, usually StorageError."""
        self._writer.check()

    def save(self, step: int, score: Score | None) -> None:
        """Takes a snapshot, and returns while it is written and old checkpoints are pruned.

        It first waits for the save before, so that memory holds one snapshot at a time, and raises
        StorageError if an earlier write has failed.
        """
        self.write(step, self._snapshot(), score)

    @property
    def is_writing(self) -> bool:
        return bool(self._pending and not self._pending.is_set())

    def take_over(self, folder: Folder) -> None:
        self._checkpoints = Checkpoints(folder)

    def write(self, step: int, states: v1.States, score: Score | None) -> None:
        if checkpoints := self._checkpoints:

            def write() -> None:
                checkpoints.save(step, *v1.encode(states), score)
                checkpoints.prune(self._keep)

            self._pending = self._writer.submit(write)
        self._saved_at = time.monotonic()

    def save_final_weights(self) -> None:
        """Queues model.pt of a finished run."""
        states = self._snapshot(only="model")
        if checkpoints := self._checkpoints:
            folder = checkpoints.folder
            self._writer.submit(lambda: folder.write(WEIGHTS, to_bytes(states["model"])))

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """Loads rank 0's checkpoint on every rank, so only rank 0 needs to reach the storage."""
        self._state.restore(v1.decode(checkpoint) if checkpoint else {})

    def _snapshot(self, only: str | None = None) -> v1.States:
        with self._monitor.extend_timeout():  # storage has a timeout of its own
            if self._pending:
                self._pending.wait()
            self.check()
            return self._state.snapshot(only)
