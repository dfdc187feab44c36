"""Measures the speed of a script's steps."""

import time

from ray_ddp.engine.state import NextRow
from ray_ddp.events import StepsTaken
from ray_ddp.loop.sync_point import TARGET_SECONDS, WARM_UP_STEPS


class Speed:
    """Goes by the steps' own time, without the first few."""

    def __init__(self) -> None:
        self._steps, self._shown_at = 0, 0.0
        self._loss: float | None = None
        self._overall, self._recent = [0.0, 0.0], [0.0, 0.0]  # samples and seconds

    def add(self, step: int, samples: int, seconds: float, logged: NextRow) -> StepsTaken | None:
        """Returns what to show, a few times a second."""
        self._steps += 1
        if self._steps == WARM_UP_STEPS + 1:
            self._overall = [0.0, 0.0]
        for totals in (self._overall, self._recent):
            totals[:] = totals[0] + samples, totals[1] + seconds
        self._loss = logged.get("train_loss", logged.get("loss", self._loss))
        if (now := time.monotonic()) - self._shown_at < TARGET_SECONDS:
            return None
        self._shown_at = now
        return StepsTaken(step, None, self._loss, self.overall() or 0.0, seconds)

    def take(self) -> dict[str, float]:
        """Returns the figures for a row."""
        (samples, seconds), self._recent = self._recent, [0.0, 0.0]
        return {"samples_per_second": samples / seconds} if samples and seconds else {}

    def overall(self) -> float | None:
        return self._overall[0] / self._overall[1] if all(self._overall) else None
