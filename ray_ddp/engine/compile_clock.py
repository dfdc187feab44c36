"""Times what torch spends compiling, so that a run's speed can leave it out."""

import contextlib
import time
from collections.abc import Iterator

import torch


class CompileClock:
    def __init__(self) -> None:
        self.seconds = self._began = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        handler = torch._dynamo.callback_handler
        handler.register_start_callback(self._start)
        handler.register_end_callback(self._end)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # torch.compiler.reset has removed them
                handler.remove_start_callback(self._start)
                handler.remove_end_callback(self._end)

    def _start(self, _event: object) -> None:
        self._began = time.perf_counter()

    def _end(self, _event: object) -> None:
        self.seconds += time.perf_counter() - self._began
