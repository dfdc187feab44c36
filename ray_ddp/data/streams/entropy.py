"""Seeds the generators that a stream makes without a seed, so that its shuffle repeats."""

import collections
import contextlib
import random
import sys
import threading
from collections.abc import Iterator

import numpy as np

from ray_ddp.data.seeding import derive


@contextlib.contextmanager
def derived_entropy(*position: int | str) -> Iterator[None]:
    """In this thread, `random.Random()` and numpy's `default_rng()` start from the position."""
    thread, calls = threading.get_ident(), collections.Counter[str]()
    of_numpy = vars(np.random.bit_generator)
    seed, randbits = random.Random.seed, of_numpy["randbits"]

    def next_seed() -> int | None:
        frame = sys._getframe(2)
        if frame.f_globals.get("__name__") == "random" and frame.f_back:
            frame = frame.f_back
        is_pythons = frame.f_globals.get("__name__") in sys.stdlib_module_names  # as tempfile is
        if is_pythons or threading.get_ident() != thread:
            return None
        # Counted by the caller, so that one which runs only once in a process moves no other.
        calls[caller := frame.f_code.co_qualname] += 1
        return derive(*position, caller, calls[caller])

    def seeded(self: random.Random, a: int | None = None, version: int = 2) -> None:
        seed(self, next_seed() if a is None else a, version)

    random.Random.seed = seeded  # type: ignore[method-assign, assignment]
    of_numpy["randbits"] = lambda bits: next_seed() or randbits(bits)
    try:
        yield
    finally:
        random.Random.seed, of_numpy["randbits"] = seed, randbits  # type: ignore[method-assign]
