"""Ctrl-C and SIGTERM: the first asks for a save and a stop; a second Ctrl-C leaves at once."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from ray_ddp.errors import RunStopped

STOPPING = (signal.SIGINT, signal.SIGTERM)
ECHO_SECONDS = 0.1  # wrappers pass on a signal that the terminal has already sent us


class Signals:
    def __init__(self) -> None:
        # Returns whether the stop will be seen to. If not, there is nothing to save.
        self.on_stop: Callable[[int], bool] = lambda number: False
        self.received = 0
        self._first_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        self.install()
        return self

    def __exit__(self, *_exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in STOPPING:
                self._previous.setdefault(number, signal.signal(number, self._handle))

    def _handle(self, number: int, _frame: object) -> None:
        if not self.received:
            self.received, self._first_at = number, time.monotonic()
            if not self.on_stop(number):
                raise RunStopped("stopped before training began.", number)
        elif number == signal.SIGINT and time.monotonic() - self._first_at > ECHO_SECONDS:
            raise RunStopped("stopped without waiting for a save.", number)
