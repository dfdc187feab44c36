"""Splits a rank's time into parts, by the clock of the device that does the work."""

import enum
import time

import torch

from ray_ddp.utils.device import Event, accelerator, is_gpu


class Part(enum.IntEnum):
    """What the time since the mark before was spent on."""

    DATA = enum.auto()
    COMPUTE = enum.auto()
    SYNC = enum.auto()  # communicating or waiting for other ranks, and not hidden behind compute
    NORMS = enum.auto()  # the same, for BatchNorm's statistics
    OTHER = enum.auto()  # between steps


class Stopwatch:
    """Goes by the host's clock."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(Part, 0.0)
        self._last = time.perf_counter()

    def mark(self, part: Part) -> None:
        """Counts the time since the last mark for that part. It never waits."""
        before, self._last = self._last, time.perf_counter()
        self._seconds[part] += self._last - before

    def read(self) -> dict[Part, float]:
        """Returns the seconds of each part so far. It waits until the last mark is passed."""
        return dict(self._seconds)


class GpuStopwatch(Stopwatch):
    """Puts each mark into the GPU's queue, so a part counts as long as it keeps the GPU waiting."""

    def __init__(self) -> None:
        super().__init__()
        self._marks: list[tuple[Part, Event]] = []
        self._spare: list[Event] = []

    def mark(self, part: Part) -> None:
        event = self._spare.pop() if self._spare else accelerator().event()
        event.record()
        self._marks.append((part, event))

    def read(self) -> dict[Part, float]:
        for _, last in self._marks[-1:]:
            last.synchronize()
        for (_, before), (part, event) in zip(self._marks, self._marks[1:], strict=False):
            self._seconds[part] += before.elapsed_time(event) / 1000
            self._spare.append(before)
        del self._marks[:-1]
        return super().read()


def stopwatch_for(device: torch.device) -> Stopwatch:
    return GpuStopwatch() if is_gpu(device) else Stopwatch()
