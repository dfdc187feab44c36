"""Works out what a loss is the mean of, by watching the torch functions that compute it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ray_ddp.data.transfer import host_copy

CLASS_LOSSES = {functional.cross_entropy, functional.nll_loss}
CLASS_ARGUMENTS = "input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction"
CLASS_DEFAULTS: dict[str, object] = {"weight": None, "ignore_index": -100, "reduction": "mean"}
ELEMENTWISE_LOSSES = {
    functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss,
    functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits,
    functional.poisson_nll_loss, functional.gaussian_nll_loss, functional.soft_margin_loss,
    functional.kl_div,
}  # fmt: skip
MEANS = {torch.mean, Tensor.mean}
QUOTIENTS = {torch.div, Tensor.div, Tensor.__truediv__}
CLAMPS = {torch.clamp, Tensor.clamp, Tensor.clip, torch.clamp_min, Tensor.clamp_min}
# With no other tensor among their arguments, these leave a mean a mean of the same things.
SCALINGS = {
    Tensor.mul, Tensor.__mul__, Tensor.__rmul__, Tensor.neg, Tensor.__neg__, Tensor.float,
    Tensor.double, Tensor.to,
}  # fmt: skip


class Call(NamedTuple):
    function: Callable[..., object]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Tensor  # held, so that its id stays its own


class Denominators(TorchFunctionMode):
    """Compute the loss inside it, then ask `of`. Whether the answer fits is a probe's to check.

    With `quotients`, a sum that is divided by a count, such as a mask's, is also understood.
    If it `sees_all` code that could change the labels, it counts them without waiting for a GPU.
    """

    def __init__(self, quotients: bool, sees_all: bool = False) -> None:
        super().__init__()
        self._trusts_versions = sees_all
        self._quotients = quotients
        self._scalars: dict[int, Call] = {}
        self.class_losses: list[Call] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__self__", None) is Tensor.data:  # whose changes no version shows
            self._trusts_versions = False
        if isinstance(result, Tensor):
            call = Call(func, args, kwargs or {}, result)
            if func in CLASS_LOSSES:
                # torch.compile passes the arguments on as they were written.
                named = CLASS_DEFAULTS | dict(zip(CLASS_ARGUMENTS, args, strict=False))
                named |= call.kwargs
                call = Call(func, (named["input"], named["target"]), named, result)
                self.class_losses.append(call)
            if result.ndim == 0 and args:
                if result is not args[0]:
                    self._scalars[id(result)] = call
                elif func.__name__.endswith("_"):  # changed in place, as by `loss += penalty`
                    self._scalars.pop(id(result), None)
        return result

    def of(self, loss: Tensor) -> Tensor | int | None:
        """Returns the weight of what the loss is a mean of, or None if it cannot tell."""
        if (call := self._scalars.get(id(loss))) is None:
            return None
        function, (first, *others), kwargs, _ = call
        reduces_by_mean = kwargs.get("reduction", "mean") == "mean"
        if function in CLASS_LOSSES:
            return counted_targets(call, self._labels(call)) if reduces_by_mean else None
        if function in ELEMENTWISE_LOSSES:
            return first.numel() if reduces_by_mean else None
        if function in MEANS:
            return first.numel() if first.ndim else self.of(first)
        tensor = next((each for each in others if isinstance(each, Tensor)), None)
        if function in SCALINGS:
            return self.of(first) if tensor is None else None
        if function in QUOTIENTS and self._quotients and tensor is not None:
            clamp = self._scalars.get(id(tensor))  # it only guards against 0/0
            count = clamp.args[0] if clamp and clamp.function in CLAMPS else tensor
            return None if count.requires_grad else count
        return None

    @property
    def ignore_index(self) -> int | None:
        return self.class_losses[0].kwargs["ignore_index"] if self.class_losses else None

    @property
    def has_labels(self) -> bool:
        return any(not call.args[1].is_floating_point() for call in self.class_losses)

    def ignores_targets(self) -> bool:
        """Tells whether any mean over class labels has left some of them out."""
        return any(
            call.kwargs["reduction"] == "mean"
            and (self._labels(call) == call.kwargs["ignore_index"]).any()
            for call in self.class_losses
        )

    def _labels(self, call: Call) -> Tensor:
        on_host = host_copy(call.args[1]) if self._trusts_versions else None
        return call.args[1] if on_host is None else on_host


def classes_of(call: Call) -> int:
    scores = call.args[0]
    return scores.shape[min(1, scores.ndim - 1)]


def counted_targets(call: Call, labels: Tensor) -> Tensor | int:
    """Returns the denominator of cross_entropy or nll_loss, as torch's manual gives it."""
    scores, targets = call.args[:2]
    if targets.is_floating_point():
        return scores.numel() // classes_of(call)
    ignored, weights = call.kwargs["ignore_index"], call.kwargs["weight"]
    if weights is None:
        return (labels != ignored).sum()
    counted = targets != ignored
    return (weights.detach()[(targets * counted).long()] * counted).sum(dtype=torch.float64)
