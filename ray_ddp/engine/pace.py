"""How fast a launch trains, and where each rank's time goes."""

import time
from typing import NamedTuple

WARM_UP_STEPS = 3


class Clocks(NamedTuple):
    """A rank's running totals at one moment."""

    samples: int
    data: float
    compute: float
    sync: float


class Reading(NamedTuple):
    steps: int
    seconds: float  # of training; evaluation is left out
    ranks: list[Clocks]

    def since(self, earlier: "Reading") -> "Reading":
        ranks = [
            Clocks(*(now - then for now, then in zip(*pair, strict=True)))  # type: ignore[arg-type]
            for pair in zip(self.ranks, earlier.ranks, strict=True)
        ]
        return Reading(self.steps - earlier.steps, self.seconds - earlier.seconds, ranks)

    def figures(self) -> dict[str, float]:
        """Samples a second over all ranks, and the mean rank's milliseconds a step."""
        if not self.steps:
            return {}
        samples, *seconds = map(sum, zip(*self.ranks, strict=True))
        split = (1000 * part / self.steps / len(self.ranks) for part in seconds)
        names = ("data_ms", "compute_ms", "sync_ms")
        return {"samples_per_second": samples / self.seconds} | dict(zip(names, split, strict=True))


class Pace:
    def __init__(self, ranks: int) -> None:
        self.now = self._warm = self._logged = Reading(0, 0.0, [Clocks(0, 0.0, 0.0, 0.0)] * ranks)
        self._read_at = 0.0

    def resume(self) -> None:
        self._read_at = time.perf_counter()

    def read(self, steps: int, ranks: list[Clocks]) -> Reading:
        """Records `steps` more steps, and returns that stretch."""
        before, at = self.now, time.perf_counter()
        self.now = Reading(before.steps + steps, before.seconds + at - self._read_at, ranks)
        self._read_at = at
        if self.now.steps <= WARM_UP_STEPS:
            self._warm = self.now
        return self.now.since(before)

    def since_log(self) -> Reading:
        before, self._logged = self._logged, self.now
        return self.now.since(before)

    def overall(self) -> Reading:
        """After the warm-up, unless the launch had no more than that."""
        return self.now.since(self._warm) if self.now.steps > self._warm.steps else self.now
