"""Ctrl-C, SIGTERM and a hang-up ask for a save and a stop. A second Ctrl-C leaves at once.

Ctrl-Z pauses Ray's workers with the driver. torchrun does not pass it on to its ranks.
"""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TypeAlias

from ray_ddp.errors import RunStopped
from ray_ddp.events import StopReason

STOPPING = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
ECHO_SECONDS = 0.1  # wrappers pass on a signal that the terminal has already sent us

Handler: TypeAlias = Callable[[int, FrameType | None], object] | int | None


class Signals:
    """Handles the signals within a `with` block on the main thread, and does nothing on another.

    `on_stop` returns whether the stop will be seen to. If not, RunStopped is raised at once.
    """

    def __init__(self) -> None:
        self.on_stop: Callable[[StopReason], bool] = lambda reason: False
        self.received: StopReason | None = None
        self._first_at = 0.0
        self._previous: dict[int, Handler] = {}

    def __enter__(self) -> "Signals":
        self.install()
        return self

    def __exit__(self, *_exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def install(self) -> None:
        """Installs the handlers, also again after a library has put in its own."""
        if threading.current_thread() is threading.main_thread():
            for number in STOPPING:
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # under nohup
                self._previous.setdefault(number, signal.signal(number, self._handle))

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if not self.received:
            self.received, self._first_at = StopReason.of_signal(number), time.monotonic()
            if not self.on_stop(self.received):
                raise RunStopped("stopped before training began.", number)
        elif number == signal.SIGINT and time.monotonic() - self._first_at > ECHO_SECONDS:
            raise RunStopped("stopped without waiting for a save.", number)
