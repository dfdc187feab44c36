"""A recipe's forward and loss, or its step, as one function: (model, batch) -> StepOutput."""

import contextlib
import copy
import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self, SupportsFloat, TypeAlias

import torch
from torch import Tensor, nn

from ray_ddp.config import Option
from ray_ddp.data import nested
from ray_ddp.data.cpu_fallback import CpuFallback, is_helped
from ray_ddp.data.describe import TARGET_KEYS, split_sample
from ray_ddp.engine.denominators import Denominators
from ray_ddp.engine.label_count import LabelCount, ModelDenominators
from ray_ddp.errors import InputError
from ray_ddp.integrations.keywords import OwnLossForward
from ray_ddp.recipe import Batch, MetricObject, Recipe, StepFunction, with_options
from ray_ddp.utils.logs import warn_once

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
NO_LABEL = -100  # torch's default ignore_index
# With eager's random numbers, dropout masks do not depend on --compile.
COMPILE_OPTIONS: dict[str, str | int | bool | Callable] = {"fallback_random": True}

Weight: TypeAlias = SupportsFloat | None  # None means the number of samples
Forward: TypeAlias = Callable[[nn.Module, Batch], tuple[Batch, Batch]]


class Combine(enum.Enum):
    """How the losses of a batch's parts make up the batch's."""

    SAMPLES = enum.auto()  # a mean, weighted by the samples that were drawn
    ROWS = enum.auto()  # by the rows that collate and forward made of them
    COUNTED = enum.auto()  # by what `Denominators` finds
    GIVEN = enum.auto()  # by what the step returns
    SUM = enum.auto()
    WHOLE = enum.auto()  # they do not: the loss needs all the outputs at once


@dataclass(frozen=True)
class Weighting:
    """What the dry run has found out about a loss."""

    combine: Combine = Combine.SAMPLES
    unit: float = 1.0  # the usual weight of one sample
    rows_count: bool = False  # whether a metric is a mean over rows rather than over samples
    watched: bool = False  # whether ignored labels, which the probe did not meet, would skew it
    scores_classes: bool = True  # false if outputs that look like class scores are embeddings
    layout: nested.Layout = field(default_factory=dict)  # of (outputs, targets)
    count: LabelCount | None = None  # gives a COUNTED weight without watching the pass
    weighted_metrics: frozenset[str] = frozenset()  # those that have the loss's weight


class StepOutput(NamedTuple):
    """What one forward pass gave."""

    loss: Tensor | None
    weight: Weight  # of the loss
    metrics: Mapping[str, tuple[SupportsFloat, Weight]]
    outputs: Batch = None
    targets: Batch = None


NOTHING = StepOutput(None, 0, {})


def as_part_of(output: StepOutput, weighting: Weighting, samples: int, total: int) -> StepOutput:
    """Restates a sum over `samples` as a mean, whose value over all `total` is the batch's sum."""
    if weighting.combine is not Combine.SUM:
        return output
    loss = torch.zeros(()) if output.loss is None else output.loss
    return output._replace(loss=loss * (total / samples), weight=None)


class Objective:
    """Computes a loss and metrics, in the run's precision."""

    def __init__(self, precision: str, device: torch.device) -> None:
        self._half, self._device = HALF_TYPES.get(precision), device
        self.weighting = Weighting()

    def __call__(self, model: nn.Module, batch: Batch) -> StepOutput:
        raise NotImplementedError

    def weighted(self, weighting: Weighting) -> Self:
        other = copy.copy(self)
        other.weighting = weighting
        return other

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self._half is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self._half)

    def compiled(self, dynamic: bool) -> Self:
        """Returns it with the user's function that runs the model under torch.compile."""
        raise NotImplementedError

    def in_full_precision(self) -> Self:
        other = copy.copy(self)
        other._half = None
        return other

    @property
    def traces(self) -> bool:
        is_counted = self.weighting.combine is Combine.COUNTED
        return (is_counted and self.weighting.count is None) or self.weighting.watched

    def _counted(self, tracer: Denominators, loss: Tensor, rows: int | None) -> Weight:
        if self.weighting.watched:
            if tracer.ignores_targets():
                warn_once(
                    "Warning: the loss leaves out ignored labels in some batches, but not in those "
                    "that were probed, so its result depends on how a batch is cut. Set "
                    "whole_batch_loss=True, or return (loss, weight, metrics) from the step."
                )
            return rows if self.weighting.combine is Combine.ROWS else None
        weight = tracer.of(loss)
        if weight is None and loss != 0:  # `outputs.sum() * 0` is how people say "nothing here"
            raise InputError(
                "the loss was a mean in the first batches, and now ends in another operation. "
                "Set whole_batch_loss=True, or return (loss, weight, metrics) from a step."
            )
        return 0 if weight is None else weight


class StepLoss(Objective):
    """A recipe's `step`, or one of its phases."""

    def __init__(self, step: StepFunction, precision: str, device: torch.device) -> None:
        super().__init__(precision, device)
        self.step = step

    def __call__(self, model: nn.Module, batch: Batch) -> StepOutput:
        rows = nested.rows(batch) if self.weighting.combine is Combine.ROWS else None
        tracer = Denominators(quotients=False, sees_all=True) if self.traces else None
        with self.autocast(), tracer or contextlib.nullcontext():
            returned = self.step(model, batch)
        if isinstance(returned, Tensor):
            loss = single(returned)
            return StepOutput(loss, self._counted(tracer, returned, rows) if tracer else rows, {})
        return output_of_step(returned)

    def compiled(self, dynamic: bool) -> Self:
        other = copy.copy(self)
        other.step = _compile(self.step, dynamic)
        return other


class Supervised(Objective):
    """A forward function, then a loss and metrics of its outputs and targets.

    Beside a `step` the default loss is for classifiers only, and others have none.
    """

    def __init__(
        self,
        recipe: Recipe,
        options: Mapping[str, Option],
        precision: str,
        device: torch.device,
        strays: CpuFallback,
    ) -> None:
        super().__init__(precision, device)
        self.run_model = strays.wrapped("forward", forward_of(recipe, options))
        default = _if_classification if recipe.step else nn.functional.cross_entropy
        self._own_loss = self.loss = default
        if recipe.loss is not None:
            self._own_loss = with_options(recipe.loss, options)
            self.loss = strays.wrapped("loss", self._own_loss)
        self.metrics = {
            name: strays.wrapped("metrics", with_options(metric, options))
            for name, metric in recipe.metrics.items()
            if not isinstance(metric, MetricObject)
        }
        self.labels_all_count = False  # known from the data, so that no pass needs to look
        self._hides_targets = recipe.forward is None  # from the model
        self._reshapes = bool(recipe.collate or recipe.forward)

    @property
    def has_fixed_weights(self) -> bool:
        """Whether a micro-batch's weight is known before its forward pass."""
        return self.weighting.combine in (Combine.SAMPLES, Combine.SUM) and not self._reshapes

    def __call__(self, model: nn.Module, batch: Batch) -> StepOutput:
        return self.measure(*self.forward(model, batch))

    def compiled(self, dynamic: bool) -> Self:
        other = copy.copy(self)
        other.run_model = _compile(self.run_model, dynamic)
        return other

    def forward(self, model: nn.Module, batch: Batch) -> tuple[Batch, Batch]:
        with self.autocast():
            return self.run_model(model, batch)

    def measure(self, outputs: Batch, targets: Batch) -> StepOutput:
        if self.loss is nn.functional.cross_entropy and not isinstance(outputs, Tensor):
            raise InputError(
                f"cross-entropy needs a tensor, and the model returns a {type(outputs).__name__}. "
                "Give the recipe a loss that takes it. If the model computes its own, give it dict "
                "batches with `labels`, so that model(**batch).loss is that, or write a step."
            )
        rows = nested.rows((targets, outputs)) if self.weighting.rows_count else None
        weight: Weight = rows if self.weighting.combine is Combine.ROWS else None
        tracer = Denominators(quotients=True, sees_all=self._hides_targets) if self.traces else None
        with self.autocast():
            with tracer or contextlib.nullcontext():
                returned = self.loss(outputs, targets)
            loss = (
                None if self.loss is _if_classification and returned is None else single(returned)
            )
            if tracer and loss is not None:
                weight = self._counted(tracer, returned, rows)
            outputs = nested.map_tensors(Tensor.detach, outputs)
            metrics: dict[str, tuple[SupportsFloat, Weight]] = {}
            if is_classification(outputs, targets):
                ignored = (
                    tracer.ignore_index if tracer else getattr(self._own_loss, "ignore_index", None)
                )
                metrics["accuracy"] = self._accuracy(outputs, targets, ignored)
            metrics |= {name: (each(outputs, targets), rows) for name, each in self.metrics.items()}
        return StepOutput(loss, weight, metrics, outputs, targets)

    def _accuracy(
        self, scores: Tensor, labels: Tensor, ignored: int | None
    ) -> tuple[Tensor, Weight]:
        right = scores.argmax(1) == labels
        if self.labels_all_count:
            return right.mean(dtype=torch.float64), None
        counted = (labels >= 0) & (labels != (NO_LABEL if ignored is None else ignored))
        count = counted.sum(dtype=torch.float64)
        return (right & counted).sum() / count, count


class OwnLoss(Supervised):
    """A model that returns its loss beside its logits. Metrics get (logits, labels)."""

    def __call__(self, model: nn.Module, batch: Batch) -> StepOutput:
        rows, weighting = nested.rows(batch), self.weighting
        tracer = ModelDenominators() if self.traces else None
        with tracer or contextlib.nullcontext():
            answer, labels = self.forward(model, batch)
        logits = nested.map_tensors(Tensor.detach, answer.logits)
        weight: Weight = rows if weighting.combine is Combine.ROWS else None
        if weighting.count:
            weight = weighting.count(logits, labels)
        elif tracer:
            weight = self._counted(tracer, answer.loss, rows)
        metrics: dict[str, tuple[SupportsFloat, Weight]] = {}
        if is_classification(logits, labels):
            ignored = tracer.ignore_index if tracer else getattr(weighting.count, "ignored", None)
            metrics["accuracy"] = self._accuracy(logits, labels, ignored)
        with self.autocast():
            for name, metric in self.metrics.items():
                own = weight if name in weighting.weighted_metrics else rows
                metrics[name] = metric(logits, labels), own
        return StepOutput(single(answer.loss), weight, metrics, logits, labels)


def objectives_of(
    recipe: Recipe,
    options: Mapping[str, Option],
    precision: str,
    device: torch.device,
    strays: CpuFallback,
) -> tuple[dict[str, Objective], dict[str, Objective]]:
    """Returns the phases of training and those of validation. A lone one has the name ""."""
    kind = OwnLoss if isinstance(recipe.forward, OwnLossForward) else Supervised
    supervised: dict[str, Objective] = {"": kind(recipe, options, precision, device, strays)}
    if not recipe.step:
        return supervised, supervised
    steps = recipe.step if isinstance(recipe.step, Mapping) else {"": recipe.step}
    phases: dict[str, Objective] = {
        name: StepLoss(strays.wrapped("step", with_options(step, options)), precision, device)
        for name, step in steps.items()
    }
    return phases, supervised if recipe.forward else phases


def needs_whole_batch(phases: Mapping[str, Objective]) -> bool:
    return any(each.weighting.combine is Combine.WHOLE for each in phases.values())


def forward_of(recipe: Recipe, options: Mapping[str, Option]) -> Forward:
    """Returns the recipe's `forward`, or the default rule."""
    if recipe.forward is None:
        return _default_forward
    own = with_options(recipe.forward, options)

    def forward(model: nn.Module, batch: Batch) -> tuple[Batch, Batch]:
        returned = own(model, batch)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise InputError(
                "the recipe's forward must return (outputs, targets), and targets may be None; "
                f"it returned a {type(returned).__name__}."
            )
        return returned[0], returned[1]

    return forward


def _compile(function: Callable[..., Batch], dynamic: bool) -> Callable[..., Batch]:
    if is_helped(function):
        warn_once("Warning: --compile has no effect while the pass uses tensors on the CPU.")
        return function
    return torch.compile(function, dynamic=dynamic, options=COMPILE_OPTIONS)


def _default_forward(model: nn.Module, batch: Batch) -> tuple[Batch, Batch]:
    inputs, targets = split_sample(batch)
    if targets is None:
        raise InputError(
            "samples must be (input, target), or dicts with one of the keys "
            f"{', '.join(TARGET_KEYS)}. For anything else give the recipe a forward or a step."
        )
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs), targets


def is_classification(outputs: object, targets: object) -> bool:
    """Tells whether they are a row of class scores and a label for each sample."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return False
    labels = targets.ndim == 1 and not targets.is_floating_point()
    return labels and outputs.ndim == 2 and outputs.shape[1] > 1 and len(outputs) == len(targets)


def _if_classification(outputs: Batch, targets: Batch) -> Batch:
    if not is_classification(outputs, targets):
        return None
    return nn.functional.cross_entropy(outputs, targets.long())


def output_of_step(returned: object) -> StepOutput:
    if returned is None:
        return NOTHING
    if isinstance(returned, Tensor):
        return StepOutput(single(returned), None, {})
    if isinstance(returned, tuple) and len(returned) == 3 and isinstance(returned[2], Mapping):
        loss, weight, metrics = returned
        detached = nested.map_tensors(Tensor.detach, dict(metrics))
        return StepOutput(single(loss), weight, {k: (v, weight) for k, v in detached.items()})
    raise InputError("the recipe's step must return a loss, or (loss, weight, dict of metrics).")


def single(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"the loss must be one number in a tensor, the batch's mean; got {found}.")
    return loss.reshape(()) if loss.ndim else loss
