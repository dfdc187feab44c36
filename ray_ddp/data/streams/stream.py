"""A recipe's stream, and one pass over it in chunks of a batch."""

import collections
import contextlib
import itertools
import os
import pickle
import random
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ray_ddp.data import nested
from ray_ddp.data.seeding import preserved_generators, seed_all
from ray_ddp.data.streams.digest import Digest, digest_of, is_flat
from ray_ddp.data.streams.entropy import derived_entropy
from ray_ddp.data.streams.kinds import Source, forget_loaded_state, has_whole_state, samples_of
from ray_ddp.recipe import Batch

LONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
STATE_BYTES_A_CHUNK = 64 << 10  # a larger state is taken that much less often


@contextlib.contextmanager
def single_process() -> Iterator[None]:
    """Hides the other ranks from the block, so that a stream which splits itself stays whole."""
    before = {name: os.environ[name] for name in LONE_RANK if name in os.environ}
    os.environ.update({name: LONE_RANK[name] for name in before})
    world, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = world
        os.environ.update(before)


class Stream:
    """`make` calls the recipe's `data` again, and returns the same set out of that."""

    def __init__(self, source: Source, make: Callable[[], Source]) -> None:
        self.source, self.make = source, make

    def renew(self) -> None:
        """Replaces the source by one that nothing has read from."""
        with preserved_generators(), single_process():
            self.source = self.make()


class IteratorSnapshot(NamedTuple):
    """A place from which a pass can go on, by the stream's own `state_dict`."""

    chunks: int  # read before it
    digest: Digest  # of those
    state: bytes  # pickled, and so a copy: the stream's state and its global generators'


class Chunk(NamedTuple):
    samples: list[Batch]  # fewer than were asked for only at the end of a pass
    own: Digest
    so_far: Digest  # of the pass, up to this chunk's end
    anchor: IteratorSnapshot | None  # the latest before this chunk


class Pass:
    """Reads an epoch, from its start or an anchor. Without an epoch, `set_epoch` is not called.

    The stream has the global generators to itself: they start from the seed and the epoch, and
    nothing that happens between two chunks moves them.
    """

    def __init__(
        self,
        source: Source,
        epoch: int | None,
        size: int,
        seed: int,
        anchor: IteratorSnapshot | None = None,
    ) -> None:
        self._source, self._size, self._anchor = source, size, anchor
        self._resumable = source if has_whole_state(source) else None
        self.taken = self._read = anchor.chunks if anchor else 0
        self._so_far = anchor.digest if anchor else Digest()
        self._ahead: collections.deque[Chunk] = collections.deque()
        self._has_begun = self._has_ended = False
        self._origin = seed, "stream", -1 if epoch is None else epoch
        with preserved_generators():
            seed_all(*self._origin)
            self._generators = _generator_states()
        with self._reading():
            if epoch is not None and hasattr(source, "set_epoch"):
                source.set_epoch(epoch)
            if anchor and self._resumable:
                state, generators = pickle.loads(anchor.state)
                self._resumable.load_state_dict(state)
            self._samples = samples_of(source)
        self._has_begun = True
        if anchor and self._resumable:
            self._generators = generators
            self.peek(0)
            forget_loaded_state(self._resumable)

    def peek(self, number: int) -> Chunk:
        """Returns the chunk that follows that many others which are not yet taken."""
        while len(self._ahead) <= number:
            self._ahead.append(self._next())
        return self._ahead[number]

    def take(self) -> Chunk:
        self.peek(0)
        self.taken += 1
        return self._ahead.popleft()

    @contextlib.contextmanager
    def unchunked(self) -> Iterator[Iterator[Batch]]:
        """Yields the samples themselves, in place of chunks. The stream may reuse their memory."""
        with self._reading():
            yield self._samples

    def close(self) -> None:
        if isinstance(self._samples, Generator):
            with self._reading():
                self._samples.close()

    def _next(self) -> Chunk:
        with self._reading():
            wanted = 0 if self._has_ended else self._size
            samples = list(map(_copied, itertools.islice(self._samples, wanted)))
            self._has_ended, own = len(samples) < self._size, digest_of(samples)
            self._read, self._so_far = self._read + 1, self._so_far.followed_by(own)
            chunk = Chunk(samples, own, self._so_far, self._anchor)
            self._take_anchor()
        return chunk

    def _take_anchor(self) -> None:
        last = self._anchor
        is_due = not last or (self._read - last.chunks) * STATE_BYTES_A_CHUNK >= len(last.state)
        if self._resumable and is_due and not self._has_ended:
            try:
                state = pickle.dumps((self._resumable.state_dict(), _generator_states()))
            except (pickle.PickleError, TypeError, AttributeError, NotImplementedError):
                self._resumable = None  # a resume then reads the stream again
            else:
                self._anchor = IteratorSnapshot(self._read, self._so_far, state)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        entropy = derived_entropy(*self._origin, self._read, self._has_begun)
        with preserved_generators(), single_process(), entropy:
            of_torch, of_numpy, of_python = self._generators
            torch.set_rng_state(torch.from_numpy(of_torch))
            np.random.set_state(of_numpy)
            random.setstate(of_python)
            yield
            self._generators = _generator_states()


def _copied(value: Batch) -> Batch:
    """A stream may fill the same memory again, while these samples still wait for their step."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is list and is_flat(value):
        return list(value)
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if members := nested.members_of(value):
        return nested.rebuilt(value, {key: _copied(each) for key, each in members.items()})
    return value


def _generator_states() -> tuple[np.ndarray, Batch, tuple[object, ...]]:
    return torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()
