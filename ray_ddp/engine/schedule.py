"""The learning rate as a pure function of the step."""

import math
from collections.abc import Callable
from typing import TypeAlias

from torch.optim import Optimizer

from ray_ddp.engine.state import Progress

Decay: TypeAlias = Callable[[int, int], float]  # (steps taken, steps in all) -> factor of the peak

DECAYS: dict[str, Decay] = {
    "constant": lambda step, total: 1.0,
    "cosine": lambda step, total: 0.5 * (1 + math.cos(math.pi * step / total)),
    "linear": lambda step, total: 1 - step / total,
    "step": lambda step, total: 0.1 ** ((2 * step >= total) + (4 * step >= 3 * total)),
}


class LRSchedule:
    """A linear warm-up, then `decay` over the rest. Build it before the optimizer is restored."""

    def __init__(
        self, optimizer: Optimizer, decay: Decay, warmup_steps: int, progress: Progress
    ) -> None:
        self._optimizer, self._progress = optimizer, progress
        self._decay, self._warmup_steps = decay, warmup_steps
        self._peaks = [float(group["lr"]) for group in optimizer.param_groups]

    def apply(self, step: int) -> None:
        """Gives each parameter group its rate for the step that follows `step` steps."""
        warmup = self._warmup_steps
        if step < warmup:
            factor = (step + 1) / warmup
        else:
            factor = float(self._decay(step - warmup, self._progress.total_steps - warmup))
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor
