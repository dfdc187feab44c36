"""Reads a stream that the run itself feeds, such as one of rollouts, with no read-ahead."""

import collections
import contextlib
import queue
from collections.abc import Callable, Sequence, Sized

from torch import nn

from ray_ddp.data.streams.reader import Position, Reader, Resumed, Step
from ray_ddp.data.streams.stream import Stream
from ray_ddp.utils.reachable import instances_of
from ray_ddp.utils.snapshot import unchanged


class FedReader(Reader):
    """Gives the batches of `DataLoader(stream, batch_size)`, each read when it is asked for.

    `first` comes from a pass of its own, which is undone. With `changes_after_steps`, what the
    stream reads may have changed between a step and its checkpoint.
    """

    def __init__(
        self, stream: Stream, batch_size: int, drop_last: bool, seed: int, changes_after_steps: bool
    ) -> None:
        self._stream = stream
        buffers = instances_of((list, collections.deque), stream.source)
        before = list(map(len, buffers))
        with self._undone():
            super().__init__(stream, batch_size, drop_last, seed)
            self._pass.close()
            self._consumes = _any_shorter(buffers, before)
        stream.renew()  # an iterator that data() made has lost those samples
        self._epoch, self._has_ended = -1, True
        self._calls_a_model = bool(instances_of((nn.Module,), stream.source))
        self._is_checked = not (changes_after_steps or self._calls_a_model)

    def next_step(self) -> Step | None:
        """Returns None if the step before turns out to have ended its epoch."""
        if self._has_ended:
            return super().next_step()
        return self._step()

    def seek(self, position: Position, tick: Callable[[], None]) -> Resumed:
        """Goes to the position. Call it once the callbacks have their state and have started.

        The earlier samples are gone, so only the last step's can be compared.
        """
        # data() is not called again for this, since it may make the restored buffer anew.
        stream, source = self._stream, self._stream.source
        self._stream, self._origin = Stream(source, lambda: source), position.origin
        try:
            return self._seek(position, tick)
        finally:
            self._stream = stream

    def _seek(self, position: Position, tick: Callable[[], None]) -> Resumed:
        resumed = Resumed.REPLAY_DIFFERS
        if self._consumes and not position.anchor:  # the restored buffer holds just what is left
            self._begin(position.epoch)
            self._pass.taken, self._has_ended = position.steps, position.ends_epoch
            return Resumed.BY_STATE
        if not self._calls_a_model:
            if not position.epoch:
                self._begin(0)  # in place of the pass that gave `first`
            resumed = super().seek(position, tick)
        if resumed.is_exact or (self._is_checked and not position.ends_epoch):
            return resumed
        by_state = position.anchor and self._load(position, position.anchor)
        if not by_state:
            self._begin(position.epoch)
        self._replay(position, tick)
        if not (position.ends_epoch or self._pass.taken == position.steps):
            return Resumed.REPLAY_DIFFERS
        return Resumed.BY_STATE if by_state else Resumed.BY_REPLAY

    def _is_at(self, found: Position, position: Position) -> bool:
        return found[:2] == position[:2] and found.marks[1].matches(position.marks[1])

    def _step(self) -> Step | None:
        chunk = self._pass.take()
        self._has_ended = len(chunk.samples) < self._size
        if len(chunk.samples) < (self._size if self._drop_last else 1):
            return None
        where = self._epoch, self._pass.taken, self._has_ended
        marks = chunk.so_far, chunk.own
        return Step(chunk.samples, Position(*where, self._origin, marks, chunk.anchor))

    def _undone(self) -> contextlib.AbstractContextManager[None]:
        queues = instances_of((queue.Queue,), self._stream.source)
        return unchanged(self._stream.source, [each.queue for each in queues], tensors=False)


def _any_shorter(buffers: Sequence[Sized], lengths: list[int]) -> bool:
    return any(len(each) < length for each, length in zip(buffers, lengths, strict=True))
