"""The snapshots that wait for the storage: few enough for memory, and never without the best."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping

from torch import Tensor

from ray_ddp.checkpoint.formats import v1
from ray_ddp.checkpoint.frozen import FrozenFile
from ray_ddp.checkpoint.manifest import Score
from ray_ddp.checkpoint.serialization import (
    FileRecord,
    Spooled,
    check_loadable,
    copy_to_cpu,
    tensors_in,
)
from ray_ddp.store.folder import DiskFolder, Folder
from ray_ddp.utils.logs import warn_once

MAX_BYTES, MAX_SAVES = 512 << 20, 8  # but a snapshot of any size may be held by itself
SLOW_SECONDS = 0.5  # for one checkpoint
POLL_SECONDS = 0.005
SKIPPED = (
    "Note: checkpoints come faster than the storage takes them, so some are skipped. The best and "
    "the last never are."
)


class Save:
    """A checkpoint's files, not yet stored. It copies the states, so that training can go on.

    It does not copy the weights that the `frozen` file holds.
    """

    rank_files: Mapping[str, FileRecord] | None = None  # those that the ranks have stored

    def __init__(
        self,
        step: int,
        states: v1.States,
        score: Score | None,
        frozen: FrozenFile | None = None,
        is_interim: bool = False,
    ) -> None:
        rest = frozen.leave_out(states["model"]) if frozen else None
        self.frozen = frozen.record if frozen and rest else None
        states = states | {"model": rest} if rest else states
        for name, state in states.items():  # it may hold more than before step 1
            check_loadable(name, state)
        tensors = tensors_in(states)
        self.step, self.score, self.is_interim = step, score, is_interim
        self.bytes, self.is_from_cpu = _size_of(tensors), all(each.is_cpu for each in tensors)
        files, self.position = v1.encode(states)
        self.files = set_aside(files)


def set_aside(files: Mapping[str, object]) -> dict[str, object]:
    """Returns copies that training cannot change, for `serialization.save`."""
    tensors = tensors_in(files)
    # A second copy of a large state would be most of a rank's memory.
    if _size_of(tensors) > MAX_BYTES and all(each.is_cpu for each in tensors):
        with contextlib.suppress(OSError):
            return {name: Spooled(state) for name, state in files.items()}
    return copy_to_cpu(dict(files))


def _size_of(tensors: list[Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in tensors)


class PendingSaves:
    """Training adds saves, and the writer's thread takes them in order."""

    def __init__(self, folder: Folder, keep: int, best: Score | None) -> None:
        self._folder, self._keep, self._best_score = folder, keep, best
        self._saves: list[Save] = []
        self._best: Save | None = None
        self._changed = threading.Condition()
        self._bytes_each, self._last_seconds = 0, 0.0

    def __len__(self) -> int:
        return len(self._saves)

    def admits(self, score: Score | None, skippable: bool, check: Callable[[], None]) -> bool:
        """Returns True once there is room for a snapshot, or False if it had better be skipped.

        It waits for the writer's own work and for a fast disk, and for other storage only when
        memory is short. `check` raises if the writer has failed.
        """
        with self._changed:
            while self._saves:
                check()
                held = len(self._saves) + 1
                has_room = held <= MAX_SAVES and held * self._bytes_each <= MAX_BYTES
                if self._folder.busy_since is not None:
                    if has_room and (self._is_slow() or not isinstance(self._folder, DiskFolder)):
                        break
                    if skippable and self._is_slow() and not self._beats_best(score):
                        warn_once(SKIPPED)
                        return False
                self._changed.wait(POLL_SECONDS)
        check()
        return True

    def add(self, save: Save) -> None:
        """Also drops waiting saves that this one makes needless."""
        self._bytes_each = save.bytes
        with self._changed:
            self._saves.append(save)
            # Chosen without the new one, whose score may count only while it is the last.
            best, to_be_pruned = self._best, self._saves[: -self._keep]
            # Never the first, or a steady stream of saves would keep any from being stored.
            for each in self._saves[1 : -1 if self._is_slow() else -self._keep]:
                if each is not best:
                    if each not in to_be_pruned:
                        warn_once(SKIPPED)
                    self._saves.remove(each)
                    each.files = {}
            if self._beats_best(save.score):
                self._best, self._best_score = save, save.score

    def store(self, save: Save, write: Callable[[Save], None]) -> None:
        """Writes the save unless it has been dropped. Call it for each, in order."""
        with self._changed:
            if save not in self._saves:
                return
        started = time.monotonic()
        write(save)
        save.files = {}
        with self._changed:
            self._last_seconds = time.monotonic() - started
            self._saves.remove(save)
            self._changed.notify_all()

    def _beats_best(self, score: Score | None) -> bool:
        return score is not None and (self._best_score is None or score > self._best_score)

    def _is_slow(self) -> bool:
        waited = time.monotonic() - (self._folder.busy_since or time.monotonic())
        return max(waited, self._last_seconds) > SLOW_SECONDS
