"""Keeps a loss or weights that have stopped being finite out of the checkpoints."""

import torch
from torch import nn

from ray_ddp.engine.metrics import non_finite_steps
from ray_ddp.errors import Diverged
from ray_ddp.loop.run import BuiltInCallback, Run
from ray_ddp.loop.sync_point import Interval
from ray_ddp.parallel.buffers import NormLayer
from ray_ddp.parallel.dtensors import local

TOLERATED_STEPS = 20  # in a row; a scaled fp16 loss overflows now and then, and recovers
ADVICE = "Earlier checkpoints are kept. Try a new run with a lower --lr or --clip-grad-norm."


class NanGuard(BuiltInCallback):
    """Raises Diverged once a bad loss has reached the weights, has lasted, or ends the run.

    With `overflows_are_skipped`, a loss scaler drops such steps, so they do not hold up a save.
    """

    def __init__(self, overflows_are_skipped: bool) -> None:
        self._overflows_are_skipped = overflows_are_skipped
        self._since: int | None = None  # the first step of the current run of bad losses
        self._non_finite_at_start = 0  # a parameter may forbid something by -inf

    def on_start(self, run: Run) -> None:
        self._non_finite_at_start = count_non_finite(run.strategy.trained)

    def after_sync(self, run: Run, interval: Interval) -> None:
        bad_steps = non_finite_steps(interval.entries)
        for step in interval.steps if bad_steps else interval.steps[-1:]:
            self._since = (self._since or step) if step in bad_steps else None
            if self._since and step - self._since >= TOLERATED_STEPS:
                raise self._error(run)
        if self._since:
            self._check_weights(run)

    def before_evaluation(self, run: Run) -> None:
        self._check_weights(run)

    def allows_save(self, run: Run) -> bool:
        if self._diverging:
            return False
        self._check_weights(run)
        return True

    def on_end(self, run: Run) -> None:
        if run.finished and self._diverging:
            raise self._error(run)

    @property
    def _diverging(self) -> bool:
        return self._since is not None and not self._overflows_are_skipped

    def _check_weights(self, run: Run) -> None:
        is_worse = count_non_finite(run.strategy.trained) > self._non_finite_at_start
        if run.world.any(is_worse) if run.strategy.requires_equal_passes else is_worse:
            raise self._error(run)

    def _error(self, run: Run) -> Diverged:
        if self._since:
            return Diverged(f"the loss has been non-finite since step {self._since}. {ADVICE}")
        return Diverged(f"the weights are not finite after step {run.step}. {ADVICE}")


def count_non_finite(model: nn.Module) -> int:
    """Returns how many of the model's tensors hold a NaN or an infinity.

    Infinities in a buffer count only in a norm layer, since a mask may be made at any time.
    """
    found = [
        _total(tensor).isfinite().logical_not() if strict else _total(tensor.abs()).isnan()
        for layer in model.modules()
        for tensor, strict in (
            *((parameter, True) for parameter in layer.parameters(recurse=False)),
            *((buffer, isinstance(layer, NormLayer)) for buffer in layer.buffers(recurse=False)),
        )
        if tensor.is_floating_point()
    ]
    return int(torch.stack(found).sum()) if found else 0  # one wait for the device


def _total(tensor: torch.Tensor) -> torch.Tensor:
    return local(tensor).sum(dtype=torch.promote_types(tensor.dtype, torch.float32))
