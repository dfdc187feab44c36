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
    """Those of a map-style set. Epochs to come are taken to be as long as the latest.

    Each of the `resizes` is the step from which the set has another size, that size, and the steps
    that an epoch then has.
    """

    first_length: int
    resizes: list[list[int]] = field(default_factory=list)

    @property
    def length(self) -> int:
        return self.resizes[-1][2] if self.resizes else self.first_length

    @property
    def revision(self) -> int:
        return len(self.resizes)

    def end_of(self, epoch: int) -> int:
        start, ended, length = 0, 0, self.first_length
        for step, _, steps in self.resizes:
            if (count := ended + (step - start) // length) >= epoch:
                break
            start, ended, length = step, count, steps
        return start + (epoch - ended) * length

    def ended_by(self, step: int) -> int:
        start, ended, length = 0, 0, self.first_length
        for later, _, steps in self.resizes:
            if later >= step:
                break
            start, ended, length = later, ended + (later - start) // length, steps
        return ended + (step - start) // length


@dataclass(frozen=True)
class FoundEpochs:
    """Those of a stream. Every rank learns of an end before it takes a step beyond it."""

    ends: list[int] = field(default_factory=list)
    length = None

    @property
    def revision(self) -> int:
        return len(self.ends)

    def end_of(self, epoch: int) -> int:
        if epoch > len(self.ends):
            return FAR + epoch
        return self.ends[epoch - 1] if epoch else 0

    def ended_by(self, step: int) -> int:
        return bisect.bisect_right(self.ends, step)
