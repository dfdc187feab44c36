"""Saves a run's state in the background."""

import functools
import time
from collections.abc import Mapping
from typing import Protocol, TypeVar

from torch import Tensor, nn

from ray_ddp.checkpoint import frozen, serialization
from ray_ddp.checkpoint.clock import Due, SaveClock
from ray_ddp.checkpoint.code import Code
from ray_ddp.checkpoint.formats import v1, v2
from ray_ddp.checkpoint.manifest import Checkpoints, Score, best_first
from ray_ddp.checkpoint.pending import PendingSaves, Save
from ray_ddp.checkpoint.result import kept_step, retire_result
from ray_ddp.monitor import Monitor
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import DiskFolder, Folder
from ray_ddp.store.run import BUNDLE, WEIGHTS
from ray_ddp.utils.logs import warn_once

Value = TypeVar("Value")


class Snapshottable(Protocol):
    """All that saving knows of a run. `TrainState` implements it."""

    def snapshot(
        self, only: str | None = None, live: bool = False, everywhere: bool = False
    ) -> v1.States: ...


class Peers(Protocol):
    """All that saving knows of the other ranks. `World` implements it."""

    monitor: Monitor

    def broadcast(self, value: Value, /) -> Value: ...
    def confirm(self) -> None: ...


class _Destination:
    """The writing rank's side. After `take_over`, only the writer's thread calls its methods."""

    def __init__(self, folder: Folder, keep: int, code: Code, clock: SaveClock) -> None:
        self._clock = clock
        self._folder, self._keep, self._code, self._record = folder, keep, code, code.record
        self._checkpoints = Checkpoints(folder)
        self._finished_step = kept_step(folder)
        best = best_first(self._checkpoints.known, regular=True)
        self.pending = PendingSaves(folder, keep, best[0]["score"] if best else None)
        self.has_lost_frozen = False
        self._stamp: object = None

    def look_for(self, record: v2.FrozenRecord | None) -> None:
        """Notices if the frozen weights are lost. Only a file that was touched is read again."""
        if not record or self.has_lost_frozen:
            return
        before, self._stamp = self._stamp, self._folder.stamp(record["file"])
        is_touched = before not in (None, self._stamp)
        if self._stamp is None or (is_touched and not frozen.is_intact(self._folder, record)):
            self.has_lost_frozen = True
            warn_once(
                f"Warning: {self._folder.path(record['file'])} is gone or damaged, and the "
                "checkpoints so far need it. Later ones hold the frozen weights themselves."
            )

    def has(self, step: int, evaluated_step: int) -> bool:
        return self._checkpoints.has(step, evaluated_step)

    def write(self, save: Save) -> None:
        began = time.thread_time()
        self.look_for(save.frozen)
        with self._folder.as_series():
            for upload in list(self._folder.unsent.values()):
                upload()  # a resume must find every row up to this step
            contents = save.step, save.files, save.position, save.score
            self._checkpoints.save(
                *contents, self._record, save.frozen, save.rank_files, save.is_interim
            )
            self._checkpoints.prune(self._keep, self._finished_step)
        objects = 1 + len(save.files) + len(save.rank_files or ())
        self._clock.note_stored(
            time.thread_time() - began if save.is_from_cpu else 0.0,  # a GPU trains on meanwhile
            0 if isinstance(self._folder, DiskFolder) else objects,
        )

    def finish(self, weights: object) -> None:
        retire_result(self._folder, max(self._checkpoints.known, default=0))
        self._folder.write(WEIGHTS, functools.partial(serialization.save, weights))
        if self._folder.read(BUNDLE) != self._code.bundle:
            self._folder.write(BUNDLE, self._code.bundle)
        self._checkpoints.prune(self._keep, None)
        self._checkpoints.sweep_frozen()


class CheckpointManager:
    """Every rank has one, and makes each call unless it says otherwise.

    None writes before `take_over`. A save is due at least every `most_seconds`.
    """

    def __init__(
        self,
        state: Snapshottable,
        code: Code,
        writer: BackgroundWriter,
        peers: Peers,
        keep: int,
        most_seconds: float,
    ) -> None:
        self._state, self._code, self._keep = state, code, keep
        self._writer, self._peers, self._monitor = writer, peers, peers.monitor
        self._destination: _Destination | None = None
        self._frozen: v2.FrozenRecord | None = None
        self._frozen_file: frozen.FrozenFile | None = None
        self._clock = SaveClock(most_seconds)

    def due(self, with_interim: bool) -> Due:
        """Tells whether the time asks for a save. Rank 0's answer counts."""
        return self._clock.due(with_interim and not self.is_writing)

    def put_off(self) -> None:
        """Call in place of a save that may not be made, so that the next is not due at once."""
        self._clock.note_snapshot(0.0, is_interim=True)

    @property
    def is_writing(self) -> bool:
        """Whether this rank has been asked for a save that is not yet stored, or has failed."""
        return self._destination is not None and len(self._destination.pending) > 0

    def take_over(self, folder: Folder) -> None:
        """Makes this rank the one that writes, unless it is. Only this rank calls it."""
        if self._destination is None:
            self._destination = _Destination(folder, self._keep, self._code, self._clock)
            self._destination.look_for(self._frozen)

    def store_frozen(self, model: nn.Module, checkpoints: Checkpoints | None) -> None:
        """Has the saves from now on leave out the frozen weights. Rank 0 gives its `checkpoints`.

        It returns once those are stored, so that whichever rank saves can count on the file. A run
        keeps its file for as long as a checkpoint needs it.
        """
        tensors = frozen.frozen_tensors(model)
        is_new = checkpoints is not None and not checkpoints.known
        self._store_frozen(tensors, checkpoints)
        if self._frozen:
            self._frozen_file = frozen.FrozenFile(self._frozen, tensors if is_new else {})

    def _store_frozen(self, tensors: Mapping[str, Tensor], checkpoints: Checkpoints | None) -> None:
        record = None
        if checkpoints:
            known = checkpoints.known
            if any("frozen" in manifest for manifest in known.values()):
                record = known[max(known)].get("frozen")  # which the resume has checked
            elif tensors:
                record = frozen.store(checkpoints.folder, tensors)
            checkpoints.sweep_frozen(record)
        if self._destination:
            self._destination.look_for(record)
        self._frozen = self._peers.broadcast(record)

    def snapshot(self, step: int, score: Score | None) -> Save:
        """Returns this rank's state for a later `write`. Call it with the world isolated."""
        return Save(step, self._state.snapshot(live=True), score, self._frozen_file)

    def check(self) -> None:
        """Raises the error of a background write that has failed, usually StorageError."""
        self._writer.check()

    def save(
        self, step: int, score: Score | None, skippable: bool = False, is_interim: bool = False
    ) -> bool:
        """Takes a snapshot, and returns while it is written and old checkpoints are pruned.

        When memory has no room for another snapshot it waits, or returns False if this one is
        `skippable` and not the best. Raises StorageError if an earlier write has failed.
        """
        with self._monitor.extend_timeout():  # storage has a timeout of its own
            admitted = self._admits(score, skippable)
            if skippable and not self._peers.broadcast(admitted):
                return False
            began = time.perf_counter()
            self._queue(step, score, skippable, is_interim)
        self._clock.note_snapshot(time.perf_counter() - began, is_interim)
        return True

    def _queue(self, step: int, score: Score | None, skippable: bool, is_interim: bool) -> None:
        states = self._state.snapshot(live=True)
        self._peers.confirm()
        if destination := self._destination:
            if self._frozen and not skippable:  # no later save may come to make up for this one
                self._writer.wait()
                destination.look_for(self._frozen)
            file = None if destination.has_lost_frozen else self._frozen_file
            self.write(Save(step, states, score, file, is_interim))

    def write(self, save: Save) -> None:
        """Queues a snapshot that was taken earlier. It does nothing on ranks that do not write.

        By the time the writer is closed it is stored, or a later one that makes it needless.
        """
        if destination := self._destination:
            destination.pending.add(save)
            self._writer.submit(lambda: destination.pending.store(save, destination.write))

    def save_final_weights(self) -> None:
        """Queues model.pt and recipe.zip of a finished run."""
        with self._monitor.extend_timeout():
            self._admits(None, skippable=False)
            states = self._state.snapshot(only="model")
            self._peers.confirm()
        if destination := self._destination:
            self._writer.submit(lambda: destination.finish(states["model"]))

    def _admits(self, score: Score | None, skippable: bool) -> bool:
        destination = self._destination
        return destination is None or destination.pending.admits(score, skippable, self.check)
