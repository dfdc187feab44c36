"""Tells when a checkpoint is due by the time, and not by the step."""

import enum
import time

LEAST_SECONDS, SAVING_SHARE = 10.0, 0.02  # between interim saves, and of the time for them
SECONDS_PER_OBJECT = 2.0  # in a bucket, where each request is billed


class Due(enum.IntEnum):
    NO = 0
    INTERIM = 1  # it only shortens what a crash costs, so the next checkpoint replaces it
    REGULAR = 2


class SaveClock:
    """A regular save is due after `most_seconds`, and interim ones as often as is cheap."""

    def __init__(self, most_seconds: float) -> None:
        self._most_seconds = most_seconds
        self._saved_at = self._regular_at = time.monotonic()
        self._waited, self._written, self._objects = 0.0, 0.0, 0  # for the last save

    def due(self, with_interim: bool) -> Due:
        now = time.monotonic()
        if now - self._regular_at > self._most_seconds:
            return Due.REGULAR
        cost = self._waited + self._written
        pause = max(LEAST_SECONDS, cost / SAVING_SHARE, self._objects * SECONDS_PER_OBJECT)
        return Due.INTERIM if with_interim and now - self._saved_at > pause else Due.NO

    def note_snapshot(self, seconds: float, is_interim: bool) -> None:
        """Call when training goes on, with how long it has waited."""
        self._saved_at, self._waited = time.monotonic(), seconds
        if not is_interim:
            self._regular_at = self._saved_at

    def note_stored(self, seconds: float, objects: int) -> None:
        """Takes what the writing took from training, and how many objects went to a bucket."""
        self._written, self._objects = seconds, objects
