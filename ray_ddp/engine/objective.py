"""The user's code for a step, as one function: (model, batch) -> StepOutput."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self, SupportsFloat, TypeAlias

import torch
from torch import Tensor, nn

from ray_ddp.data import nested
from ray_ddp.data.labels import NO_LABEL
from ray_ddp.engine.compiled import compiled
from ray_ddp.engine.denominators import Count, Denominators
from ray_ddp.engine.kernels import precision_on
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch, StepFunction

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
UNWATCHED = contextlib.nullcontext()

Weight: TypeAlias = SupportsFloat | None  # None means the number of samples
Forward: TypeAlias = Callable[[nn.Module, Batch], tuple[Batch, Batch]]
Metrics: TypeAlias = Mapping[str, Callable[..., SupportsFloat]]


class StepOutput(NamedTuple):
    """What one forward pass gave."""

    loss: Tensor | None
    weight: Weight  # of the loss
    metrics: Mapping[str, tuple[SupportsFloat, Weight]]
    outputs: Batch = None
    targets: Batch = None
    denominators: Sequence[Count] = ()  # of the means in the loss, as far as they were watched

    def counts_nothing(self) -> bool:
        """Tells whether there is no loss, its weight is 0, or it is a mean over nothing."""
        if self.loss is None or (self.weight is not None and not self.weight):
            return True
        return not all(self.denominators) and bool(self.loss.isnan())


NOTHING = StepOutput(None, 0, {})


class Objective:
    """Computes a loss and metrics, in the run's precision."""

    is_users = True  # whether the loss is the user's own code, and so may be anything
    is_step = has_outputs = False  # the latter: whether it is a loss of the outputs alone
    is_mean_of_samples = False  # if it is a mean at all
    unwatched_denominators = 0  # that a pass gives without `watch`
    has_fixed_weights = False  # whether no code can drop samples, or skip a step

    def __init__(self, precision: str, device: torch.device) -> None:
        self.half, self._device = HALF_TYPES.get(precision_on(device, precision)), device

    def __call__(self, model: nn.Module, batch: Batch, watch: bool = False) -> StepOutput:
        """With `watch`, the output has the denominators of all means in the loss."""
        raise NotImplementedError

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        return UNWATCHED if self.half is None else torch.autocast(self._device.type, self.half)

    def compiled(self, dynamic: bool, cut_bytes: int | None) -> Self:
        """Returns a copy with the user's function that runs the model under torch.compile."""
        raise NotImplementedError

    def in_full_precision(self) -> Self:
        other = copy.copy(self)
        other.half = None
        return other


class StepLoss(Objective):
    """A function that runs the model and returns the loss."""

    is_step = True

    def __init__(self, step: StepFunction, precision: str, device: torch.device) -> None:
        super().__init__(precision, device)
        self.step = step

    def __call__(self, model: nn.Module, batch: Batch, watch: bool = False) -> StepOutput:
        tracer = Denominators(sees_all=True) if watch else None
        with self.autocast(), tracer or UNWATCHED:
            returned = self.step(model, batch)
        if returned is None:
            return NOTHING
        found = checked_denominators(tracer)
        if isinstance(returned, Tensor):
            return StepOutput(as_scalar(returned), None, {}, denominators=found)
        if isinstance(returned, tuple) and len(returned) == 3 and isinstance(returned[2], Mapping):
            loss, weight, given = returned
            detached = nested.map_tensors(Tensor.detach, dict(given))
            metrics = {name: (value, weight) for name, value in detached.items()}
            return StepOutput(as_scalar(loss), weight, metrics, denominators=found)
        raise InputError(
            "the recipe's step must return a loss, or (loss, weight, dict of metrics)."
        )

    def compiled(self, dynamic: bool, cut_bytes: int | None) -> Self:
        other = copy.copy(self)
        other.step = compiled(self.step, dynamic, cut_bytes)
        return other


class Supervised(Objective):
    """A forward function, then a loss and metrics of its outputs and targets.

    Without a `loss`, a classifier gets cross-entropy and any other model no loss.
    """

    has_outputs = True
    labels_all_count = False  # known from the data, so that no pass needs to look
    reshapes = True  # whether user's code may change the rows, or the labels in them
    ignore_index = NO_LABEL

    def __init__(
        self,
        forward: Forward,
        loss: Callable[..., Tensor] | None,
        metrics: Metrics,
        precision: str,
        device: torch.device,
    ) -> None:
        super().__init__(precision, device)
        self.forward, self.loss, self.metrics = forward, loss, metrics

    def __call__(self, model: nn.Module, batch: Batch, watch: bool = False) -> StepOutput:
        with self.autocast():
            outputs, targets = self.forward(model, batch)
        return self.measure(outputs, targets, watch)

    def compiled(self, dynamic: bool, cut_bytes: int | None) -> Self:
        other = copy.copy(self)
        other.forward = compiled(self.forward, dynamic, cut_bytes)
        return other

    def outputs(self, model: nn.Module, batch: Batch) -> tuple[Batch, Batch]:
        """Returns (outputs, targets), and takes no loss."""
        with self.autocast():
            return self.forward(model, batch)

    def measure(self, outputs: Batch, targets: Batch, watch: bool = False) -> StepOutput:
        """Takes the loss and the metrics."""
        is_default = self.loss is nn.functional.cross_entropy
        if is_default and not isinstance(outputs, Tensor):
            raise InputError(
                f"cross-entropy needs a tensor, and the model returns a {type(outputs).__name__}. "
                "Give the recipe a loss that takes it. If the model computes its own, give it dict "
                "batches with `labels`, so that model(**batch).loss is that, or write a step."
            )
        classifies, loss = is_classification(outputs, targets), None
        watch = watch or (classifies and self.is_users)  # for the labels that accuracy leaves out
        tracer = Denominators(sees_all=not self.reshapes) if watch else None
        with self.autocast(), tracer or UNWATCHED:
            if self.loss is not None:
                loss = as_scalar(self.loss(outputs, targets))
            elif classifies:
                loss = nn.functional.cross_entropy(outputs, targets.long())
        outputs = nested.map_tensors(Tensor.detach, outputs)
        metrics = self.metrics_of(outputs, targets, tracer)
        found = checked_denominators(tracer, is_default)
        return StepOutput(loss, None, metrics, outputs, targets, found)

    def metrics_of(
        self, outputs: Batch, targets: Batch, tracer: Denominators | None
    ) -> dict[str, tuple[SupportsFloat, Weight]]:
        """Returns a classifier's accuracy and the metrics' values, each with its weight."""
        metrics: dict[str, tuple[SupportsFloat, Weight]] = {}
        if is_classification(outputs, targets):
            seen = tracer.class_losses if tracer else ()
            ignored = seen[0].ignore_index if seen else self.ignore_index
            metrics["accuracy"] = self._accuracy(outputs, targets, ignored)
        if self.metrics:
            rows = nested.rows((targets, outputs)) if self.reshapes else None
            with self.autocast():
                metrics |= {name: (f(outputs, targets), rows) for name, f in self.metrics.items()}
        return metrics

    def _accuracy(self, scores: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Weight]:
        right = scores.argmax(1) == labels
        if self.labels_all_count:
            return right.mean(dtype=torch.float64), None
        counted = (labels >= 0) & (labels != ignored)
        count = counted.sum(dtype=torch.float64)
        return (right & counted).sum() / count, count


def is_classification(outputs: object, targets: object) -> bool:
    """Tells whether they are a row of class scores and a label for each sample."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return False
    labels = targets.ndim == 1 and not targets.is_floating_point()
    return labels and outputs.ndim == 2 and outputs.shape[1] > 1 and len(outputs) == len(targets)


def as_scalar(loss: object) -> Tensor:
    """Returns the loss without axes. Raises InputError if it is not one number in a tensor."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"the loss must be one number in a tensor, the batch's mean; got {found}.")
    return loss.reshape(()) if loss.ndim else loss


def checked_denominators(tracer: Denominators | None, is_default: bool = False) -> list[Count]:
    """Returns what the tracer found. Raises InputError for a cross-entropy over one class."""
    if tracer is None:
        return []
    for call in tracer.class_losses if len(tracer.class_losses) == 1 else ():
        # A contrastive loss has one class when it gets one row.
        if call.classes == 1 < call.rows or (call.is_one_row and is_default):
            raise InputError(
                "cross-entropy needs an output for each class, and the model has one a sample, so "
                "it would learn nothing. Give the recipe loss=nn.MSELoss() for regression or "
                "loss=nn.BCEWithLogitsLoss() for yes or no, or give the model more outputs."
            )
    return tracer.found
