"""Notices a loss that has stopped being finite, before it reaches a checkpoint."""

from torch import nn

from ray_ddp.engine.replica import count_non_finite
from ray_ddp.errors import Diverged

TOLERATED_STEPS = 20  # in a row; a scaled fp16 loss overflows now and then, and recovers
ADVICE = "Earlier checkpoints are kept. Try a new run with a lower --lr or --clip-grad-norm."


class Divergence:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.since: int | None = None  # the first step of the current run of bad losses
        self._at_start = count_non_finite(model)

    def observe(self, steps: range, bad_steps: set[int]) -> None:
        for step in steps if bad_steps else steps[-1:]:
            self.since = (self.since or step) if step in bad_steps else None
        if self.since and steps[-1] - self.since >= TOLERATED_STEPS:
            raise self.error()
        if self.since:
            self.check_weights(steps[-1])

    def check_weights(self, step: int) -> None:
        if count_non_finite(self.model) > self._at_start:
            if self.since:
                raise self.error()
            raise Diverged(f"the weights are not finite after step {step}. {ADVICE}")

    def error(self) -> Diverged:
        return Diverged(f"the loss has been non-finite since step {self.since}. {ADVICE}")
