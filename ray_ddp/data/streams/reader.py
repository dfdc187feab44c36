"""Cuts the training stream into steps, and finds a saved step in it again."""

import contextlib
import enum
from collections.abc import Callable
from typing import NamedTuple

from ray_ddp.data.streams.digest import Digest
from ray_ddp.data.streams.files import listed_files
from ray_ddp.data.streams.kinds import Source, declared_classes
from ray_ddp.data.streams.materialized import Materialized, pickled
from ray_ddp.data.streams.stream import IteratorSnapshot, Pass, Stream
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch

FIRST_SAMPLES = 64  # at least, for the dry run


class Position(NamedTuple):
    """Where the stream stands after a step, and how to know the place again."""

    epoch: int  # counted from 0
    steps: int  # taken of this pass
    ends_epoch: bool
    origin: Digest  # of the stream's very first batch
    marks: tuple[Digest, ...]  # of the pass so far, of this step, and of the next
    anchor: IteratorSnapshot | None


class Step(NamedTuple):
    samples: list[Batch]
    position: Position


class Resumed(enum.Enum):
    """How a position was found again. The values are what summary.json says."""

    BY_STATE = "state"
    BY_REPLAY = "replay"
    STATE_DIFFERS = "inexact state"  # the state loads, and other samples follow
    REPLAY_DIFFERS = "inexact replay"  # the stream begins as it did, and differs later
    AFRESH = "afresh"

    @property
    def is_exact(self) -> bool:
        return self in (Resumed.BY_STATE, Resumed.BY_REPLAY)


class Reader:
    """Gives the batches of `DataLoader(stream, batch_size)`, but a lone last sample joins the last.

    It reads one step ahead, to know which step ends an epoch. `first` has the stream's first
    samples, which are read at once and only once, so a queue loses none to the dry run.
    """

    def __init__(self, stream: Stream, batch_size: int, drop_last: bool, seed: int) -> None:
        self._stream, self._size, self._drop_last, self._seed = stream, batch_size, drop_last, seed
        self.files = listed_files(stream.source)
        self._epoch, self._pass = 0, Pass(stream.source, 0, batch_size, seed)
        chunks = [self._pass.peek(n) for n in range(max(2, -(-FIRST_SAMPLES // batch_size)))]
        samples = (sample for chunk in chunks for sample in chunk.samples)
        self.first = Materialized(map(pickled, samples), declared_classes(stream.source))
        self.first_anchor = chunks[1].anchor
        self._origin, self._has_ended = chunks[0].own, False

    @property
    def source(self) -> Source:
        return self._stream.source

    def next_step(self) -> Step | None:
        """Goes on into the next epoch after an epoch's last. Raises InputError if that is empty."""
        if self._has_ended:
            self._begin(self._epoch + 1)
        if (step := self._step()) is None:  # an iterator that data() made serves only once
            self._begin(self._epoch, renew=True)
            step = self._step()
        if step is None:
            raise InputError(
                f"the training stream has no batch for epoch {self._epoch + 1}, even from a new "
                f"call of data(). If it can be read only once, pass --epochs {max(1, self._epoch)} "
                "in place of --steps."
            )
        return step

    def seek(self, position: Position, tick: Callable[[], None]) -> Resumed:
        """Goes to the position, by the cheapest way that gives the same samples as before.

        Call it before any step. `tick` is called after each step that is read again.
        """
        repeats, anchor = self._origin.matches(position.origin), position.anchor
        if anchor and self._load(position, anchor):
            if self._replay(position, tick):
                return Resumed.BY_STATE
            if not repeats:  # so the state knows best where it was
                return Resumed.STATE_DIFFERS
        if not repeats:  # it may be a queue, of which nothing must be skipped
            epoch = position.epoch + position.ends_epoch
            if anchor or (epoch and hasattr(self._stream.source, "set_epoch")):
                self._begin(epoch, renew=True)
            self._epoch = epoch
            return Resumed.AFRESH
        if anchor or position.epoch:
            self._begin(position.epoch, renew=True)
        if self._replay(position, tick):
            return Resumed.BY_REPLAY
        if position.epoch:  # it may count its passes, or keep a generator from one to the next
            self._begin(0, renew=True)
            while self._epoch + self._has_ended < position.epoch:
                self.next_step()
                tick()
            self._begin(position.epoch)
            if self._replay(position, tick):
                return Resumed.BY_REPLAY
        return Resumed.REPLAY_DIFFERS

    def close(self) -> None:
        self._pass.close()

    def _load(self, position: Position, anchor: IteratorSnapshot) -> bool:
        with contextlib.suppress(Exception):  # as after an upgrade of the stream's library
            self._begin(position.epoch, renew=True, anchor=anchor)
            return True
        return False

    def _replay(self, position: Position, tick: Callable[[], None]) -> bool:
        """Skips to the position in this pass, and tells whether the samples were the same."""
        step = None
        while self._pass.taken < position.steps and not self._has_ended:
            step = self._step()
            tick()
        found = step.position if step else None
        # The epochs stay as the run has counted them, wherever this pass now ends.
        if self._has_ended and not position.ends_epoch:
            self._begin(position.epoch)
        self._has_ended = position.ends_epoch
        return found is not None and self._is_at(found, position)

    def _is_at(self, found: Position, position: Position) -> bool:
        return found[:3] == position[:3] and all(map(Digest.matches, found.marks, position.marks))

    def _begin(
        self, epoch: int, renew: bool = False, anchor: IteratorSnapshot | None = None
    ) -> None:
        self._pass.close()
        if renew:
            self._stream.renew()
        self._pass = Pass(self._stream.source, epoch, self._size, self._seed, anchor)
        self._epoch, self._has_ended = epoch, False

    def _step(self) -> Step | None:
        chunk = self._pass.take()
        if len(chunk.samples) < (self._size if self._drop_last else 1):
            self._has_ended = True
            return None
        following = self._pass.peek(0)
        rest = len(following.samples)
        # BatchNorm refuses one sample, so a lone last one joins the step before.
        self._has_ended = rest < self._size and (self._drop_last or rest < 2)
        joined = following.samples if self._has_ended and not self._drop_last else []
        marks = chunk.so_far, chunk.own, following.own
        where = self._epoch, self._pass.taken, self._has_ended
        return Step(chunk.samples + joined, Position(*where, self._origin, marks, chunk.anchor))
