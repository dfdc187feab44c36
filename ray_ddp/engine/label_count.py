"""Counts what a model's own loss is the mean of from the labels, so that no pass is watched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ray_ddp.data import nested
from ray_ddp.data.transfer import host_copy
from ray_ddp.engine.denominators import (
    CLASS_LOSSES,
    ELEMENTWISE_LOSSES,
    Denominators,
    counted_targets,
)
from ray_ddp.recipe import Batch
from ray_ddp.utils.logs import warn_once

# What these return holds the labels that they were given, whatever their values.
REARRANGING = {
    "view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "to", "long",
    "float", "pad", "__getitem__",
}  # fmt: skip


@dataclass(frozen=True)
class LabelCount:
    """The labels that count: all but the `ignored`, and if `shifted` not the first of a row."""

    ignored: int | None = None
    shifted: bool = False

    def __call__(self, logits: Batch, labels: Batch) -> Tensor | int:
        labels = _on_host(labels)[..., 1:] if self.shifted else _on_host(labels)
        return labels.numel() if self.ignored is None else (labels != self.ignored).sum()


class SpanCount(LabelCount):
    """The answers that lie inside the text. The loss is that of their starts plus their ends'."""

    def __call__(self, logits: Batch, labels: Batch) -> Tensor | int:
        starts, ends = ((_on_host(each) < logits[0].shape[1]).sum() for each in labels)
        if starts != ends:
            warn_once(
                "Warning: an answer starts inside its text and ends beyond it, so the loss depends "
                "on how a batch is cut. Set both positions of such an answer to 0."
            )
        return starts.maximum(ends)


class ModelDenominators(Denominators):
    """Watches a model's pass. A loss of several terms goes by its first cross-entropy."""

    def __init__(self) -> None:
        super().__init__(quotients=True, sees_all=True)

    def of(self, loss: Tensor) -> Tensor | int | None:
        found = super().of(loss)
        means = [call for call in self.class_losses if call.kwargs["reduction"] == "mean"]
        if found is None and means:
            return counted_targets(means[0], self._labels(means[0]))
        return found


class LabelTracer(ModelDenominators):
    """Also tells whether the labels reach the loss as they are, so that a `LabelCount` can hold."""

    def __init__(self, labels: Batch) -> None:
        super().__init__()
        self._intact = {id(each): each for _, each in nested.tensors(labels)}
        self._losses: list[bool] = []  # whether each one got intact labels, and no class weights

    @property
    def takes_labels_as_they_are(self) -> bool:
        return self._losses == [True]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Batch] = (),
        kwargs: Mapping[str, Batch] | None = None,
    ) -> object:
        result = super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        if func in CLASS_LOSSES or func in ELEMENTWISE_LOSSES:
            weighs = func in CLASS_LOSSES and (kwargs or {}).get("weight") is not None
            self._losses.append(id(args[1]) in self._intact and not weighs)
        elif args and id(args[0]) in self._intact:
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                self._intact.clear()  # the others may be views of it
            elif name in REARRANGING and isinstance(result, Tensor):
                picks = name == "__getitem__" and any(nested.tensors(args[1:]))
                self._intact |= {} if picks else {id(result): result}
        return result


def _on_host(labels: Tensor) -> Tensor:
    copy = host_copy(labels)
    return labels if copy is None else copy
