"""Lets a rank's helper processes outlive a SIGTERM, from their first instant.

SLURM and systemd send it to every process of a job, and the rank needs its helpers to stop well.
A helper takes up to seconds to reach its own code, so it inherits the signal blocked.
"""

import contextlib
import signal
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def hold_sigterm() -> Iterator[None]:
    """Processes started in this block get no SIGTERM until they call `handle_sigterm`."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def handle_sigterm(handler: Callable[[int, FrameType | None], object] | signal.Handlers) -> None:
    """Installs the handler, which also gets a SIGTERM that was held."""
    signal.signal(signal.SIGTERM, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
