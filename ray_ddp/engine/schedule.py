"""The learning rate as a pure function of the step."""

import math
from collections.abc import Callable

Shape = Callable[[int, int], float]  # (steps taken, steps in all) -> factor of the peak rate

SHAPES: dict[str, Shape] = {
    "constant": lambda step, total: 1.0,
    "cosine": lambda step, total: 0.5 * (1 + math.cos(math.pi * step / total)),
    "linear": lambda step, total: 1 - step / total,
    "step": lambda step, total: 0.1 ** ((2 * step >= total) + (4 * step >= 3 * total)),
}


def lr_factor(shape: Shape, step: int, warmup_steps: int, horizon: int) -> float:
    """For the step after `step` steps. The shape covers what is left after the warm-up."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return float(shape(step - warmup_steps, horizon - warmup_steps))
