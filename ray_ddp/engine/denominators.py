"""Finds what the means in a loss are taken over, by watching the functions that compute it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ray_ddp.data.labels import NO_LABEL
from ray_ddp.data.transfer import host_copy
from ray_ddp.recipe import Batch

CLASS_LOSSES = {functional.cross_entropy, functional.nll_loss}
CLASS_ARGUMENTS = "input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction"
ELEMENTWISE_LOSSES = {
    functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss,
    functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits,
    functional.poisson_nll_loss, functional.gaussian_nll_loss, functional.soft_margin_loss,
    functional.kl_div,
}  # fmt: skip
MEANS = {torch.mean, Tensor.mean}
NAN_MEANS = {torch.nanmean, Tensor.nanmean}
QUOTIENTS = {torch.div, Tensor.div, Tensor.__truediv__, Tensor.div_, Tensor.__itruediv__}
CLAMPS = {torch.clamp, Tensor.clamp, Tensor.clip, torch.clamp_min, Tensor.clamp_min}
WATCHED = CLASS_LOSSES | ELEMENTWISE_LOSSES | MEANS | NAN_MEANS | QUOTIENTS | CLAMPS

Count: TypeAlias = Tensor | float


class ClassLoss(NamedTuple):
    """What a call of cross_entropy or nll_loss was given."""

    rows: int
    classes: int
    ignore_index: int
    is_one_row: bool  # of probabilities, as when a regression's outputs are taken for classes


class Denominators(TorchFunctionMode):
    """Collects in `found` the count by which each mean or quotient in the block divides its sum.

    If it `sees_all` code that could change the labels, it counts them without waiting for a GPU.
    """

    def __init__(self, sees_all: bool) -> None:
        super().__init__()
        self._trusts_versions, self._trains = sees_all, torch.is_grad_enabled()
        self._unclamped: dict[int, tuple[Tensor, Tensor]] = {}
        self.found: list[Count] = []
        self.class_losses: list[ClassLoss] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Batch] = (),
        kwargs: Mapping[str, Batch] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func in WATCHED:
            if isinstance(result, Tensor) and args:
                self._note(func, args, kwargs or {}, result)
        elif getattr(func, "__self__", None) is Tensor.data:  # whose changes no version shows
            self._trusts_versions = False
        return result

    def _note(
        self, func: object, args: Sequence[Batch], kwargs: Mapping[str, Batch], result: Tensor
    ) -> None:
        first, count = args[0], None
        if func in CLASS_LOSSES:
            count = self._of_classes(dict(zip(CLASS_ARGUMENTS, args, strict=False)) | dict(kwargs))
        if result.ndim:
            return
        if func in CLAMPS:  # it only guards against 0/0
            self._unclamped[id(result)] = result, first
        elif result.requires_grad != self._trains:
            return
        elif func in ELEMENTWISE_LOSSES:
            counts = {"mean": first.numel(), "batchmean": first.shape[0] if first.ndim else 1}
            count = counts.get(kwargs.get("reduction", "mean"))
        elif func in MEANS and first.ndim:
            count = first.numel()
        elif func in NAN_MEANS:
            count = (~first.isnan()).sum()
        elif func in QUOTIENTS and len(args) > 1:
            count = self._of_quotient(result, args[1])
        if count is not None:
            self.found.append(count)

    def _of_quotient(self, result: Tensor, divisor: Count) -> Count | None:
        if isinstance(divisor, Tensor):
            count = self._unclamped.get(id(divisor), (divisor, divisor))[1]
            return None if count.requires_grad else count
        # max(count, 1) gives 1 for no items and for one.
        return math.nan if divisor == 1 and result == 0 else divisor

    def _of_classes(self, named: Mapping[str, Batch]) -> Count | None:
        """Returns the denominator as torch's manual gives it, or None if the loss is no mean."""
        scores, targets, weights = named["input"], named["target"], named.get("weight")
        classes, ignored = (
            scores.shape[min(1, scores.ndim - 1)],
            named.get("ignore_index", NO_LABEL),
        )
        is_soft = targets.is_floating_point()
        rows = scores.numel() // max(1, classes)
        self.class_losses.append(ClassLoss(rows, classes, ignored, is_soft and scores.ndim == 1))
        if named.get("reduction", "mean") != "mean":
            return None
        if is_soft:
            return rows
        if weights is None:
            on_host = host_copy(targets) if self._trusts_versions else None
            return ((targets if on_host is None else on_host) != ignored).sum()
        counted = targets != ignored
        return (weights.detach()[(targets * counted).long()] * counted).sum(dtype=torch.float64)
