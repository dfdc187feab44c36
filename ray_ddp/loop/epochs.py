"""At which steps the epochs end. `step` is the number of steps finished."""

import bisect
from dataclasses import dataclass, field

# An end that is still to be found lies beyond this, and a later epoch's beyond an earlier one's.
FAR = 1 << 52


def known(step: int) -> int | None:
    """Returns None for a step that stands for an end which is still to be found."""
    return step if step < FAR else None


@dataclass(frozen=True)
class EvenEpochs:
    """Those of a map-style set."""

    length: int

    def end_of(self, epoch: int) -> int:
        return epoch * self.length

    def ended_by(self, step: int) -> int:
        return step // self.length


@dataclass(frozen=True)
class FoundEpochs:
    """Those of a stream. Every rank learns of an end just before the step that reaches it."""

    ends: list[int] = field(default_factory=list)
    length = None

    def end_of(self, epoch: int) -> int:
        if epoch > len(self.ends):
            return FAR + epoch
        return self.ends[epoch - 1] if epoch else 0

    def ended_by(self, step: int) -> int:
        return bisect.bisect_right(self.ends, step)
