"""The engine's line to whatever launched it. This base class is a line to nobody."""

import contextlib
from collections.abc import Iterator
from typing import Any

HAND_OVER = -1  # a stop request that is no signal: save, and another set of workers goes on


class Link:
    stop = 0  # 0, a signal's number or HAND_OVER; ranks agree on it at their next meeting
    training = False  # False during set-up, when a stop has nothing to save
    ticks = 0  # rises while this rank makes progress
    arrivals = 0  # collectives reached; when the run is stuck, the rank with the fewest is why
    grace = 0.0  # seconds without progress that are fine now, besides --timeout

    def emit(self, kind: str, **fields: Any) -> None:
        """Sends an event towards the terminal."""

    def arrive(self) -> None:
        self.arrivals += 1
        self.ticks += 1

    @contextlib.contextmanager
    def patient(self, seconds: float = float("inf")) -> Iterator[None]:
        before, self.grace = self.grace, max(self.grace, seconds)
        try:
            yield
        finally:
            self.ticks += 1
            self.grace = before
