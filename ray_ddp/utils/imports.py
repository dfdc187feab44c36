"""Importing torch and Ray is most of a launch, and a fifth of that is the garbage collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused(for_good: bool = False) -> Iterator[None]:
    """`for_good` also exempts all that exists by then: only for processes that are our own."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if for_good:
            gc.freeze()
        if was_enabled:
            gc.enable()
