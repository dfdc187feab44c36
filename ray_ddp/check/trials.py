"""Compares a loss and metrics on a batch with those on its parts."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ray_ddp.data import nested
from ray_ddp.data.seeding import seed_all
from ray_ddp.engine.denominators import Denominators, classes_of
from ray_ddp.engine.objective import (
    Combine,
    Supervised,
    is_classification,
)
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch

PRODUCTS = {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
TOLERANCES = {8: 1e-9, 4: 2e-5, 2: 3e-2}  # relative, by the bytes of a float
GPU_TOLERANCE = 2e-3  # of a model's float32 passes, whose kernels go by the batch's size


class Measured(NamedTuple):
    """A loss and metrics on one batch, and each weight that it might have."""

    loss: float
    weights: dict[Combine, float]
    metrics: dict[str, float]
    gradients: Sequence[Tensor] = ()  # with respect to the outputs
    has_labels: bool = False
    favours_labels: float = 1.0  # the share of rows whose gradient raises their label's output
    tolerance: float = 0.0  # of the loss's own type, which may be narrower than the model's


class Trial(NamedTuple):
    parts: list[Measured]
    whole: Measured
    tolerance: float
    part_of_whole: Sequence[Sequence[Tensor]] = ()  # the whole's gradient for each part

    def fits(self, combine: Combine) -> bool:
        if combine is Combine.SUM:
            shares = [1.0] * len(self.parts)
        elif all(combine in part.weights for part in self.parts):
            total = sum(part.weights[combine] for part in self.parts)
            shares = [part.weights[combine] / (total or 1) for part in self.parts]
        else:
            return False
        if not self.adds_up(shares, [part.loss for part in self.parts], self.whole.loss):
            return False
        for part, share, expected in zip(self.parts, shares, self.part_of_whole, strict=False):
            for own, wanted in zip(part.gradients, expected, strict=True):
                error = ((own * share if share else 0) - wanted).norm()
                if (
                    not error
                    <= 10 * max(self.tolerance, self.whole.tolerance) * wanted.norm() + 1e-12
                ):
                    return False
        return True

    def adds_up(self, shares: Sequence[float], values: Sequence[float], whole: float) -> bool:
        terms = [share * value for share, value in zip(shares, values, strict=True) if share]
        tolerance = max(self.tolerance, self.whole.tolerance)
        return abs(sum(terms) - whole) <= tolerance * sum(map(abs, terms)) + 1e-12


def metric_fits(trial: Trial, name: str, by: Combine) -> bool:
    """Tells whether the metric of the whole is the mean of the parts' with those weights."""
    weights = [part.weights.get(by, 0.0) for part in trial.parts]
    shares = [weight / (sum(weights) or 1) for weight in weights]
    loose = trial._replace(tolerance=max(trial.tolerance, TOLERANCES[4]))  # for `.float()`
    values = [part.metrics.get(name, math.nan) for part in trial.parts]
    whole = trial.whole.metrics[name]
    return not math.isfinite(whole) or loose.adds_up(shares, values, whole)


class _Refusal(InputError):
    """The one kind of error that a probe does not swallow."""


@contextlib.contextmanager
def unless_it_fails() -> Iterator[None]:
    try:
        yield
    except _Refusal:
        raise
    except Exception:
        return


@torch.enable_grad()
def measure(
    objective: Supervised, pair: Batch, size: int, leaves: Sequence[Tensor] = ()
) -> Measured:
    outputs, targets = pair
    if not leaves:
        outputs = _as_leaves(outputs, {})
    outputs = nested.map_tensors(torch.clone, outputs)  # a loss may work in place
    seed_all("probe")
    with Denominators(quotients=True) as tracer:
        loss = objective.loss(outputs, nested.map_tensors(torch.clone, targets))
    refuse_one_class(tracer, objective.loss is nn.functional.cross_entropy)
    weights = {Combine.SAMPLES: size, Combine.ROWS: nested.rows((targets, outputs))}
    counted = None if loss is None else tracer.of(loss)
    gradients: Sequence[Tensor] = [torch.zeros_like(leaf) for leaf in leaves]
    if leaves and loss is not None and loss.requires_grad:
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    metrics = {}
    for name, metric in objective.metrics.items():
        metrics[name] = math.nan
        with contextlib.suppress(Exception):
            metrics[name] = float(metric(nested.map_tensors(Tensor.detach, pair[0]), targets))
    return Measured(
        0.0 if loss is None else loss.item(),
        {k: float(w) for k, w in (weights | {Combine.COUNTED: counted}).items() if w is not None},
        metrics,
        gradients,
        tracer.has_labels,
        _favours(gradients, outputs, targets),
        0.0 if loss is None else tolerance_of(loss),
    )


def _favours(gradients: Sequence[Tensor], outputs: Batch, labels: Batch) -> float:
    if not (gradients and is_classification(outputs, labels)):
        return 1.0
    rows = torch.cat(list(gradients))
    own = rows.gather(1, labels.long().clamp(0, rows.shape[1] - 1)[:, None])[:, 0]
    return (own <= rows.mean(1)).double().mean().item()


def joined_trial(
    objective: Supervised,
    pairs: list[Batch],
    sizes: list[int],
    layout: nested.Layout,
    vary: Callable[[Tensor], Tensor] | None = None,
) -> list[Trial]:
    """Returns one trial, or none if the loss has no value on these outputs."""
    parts = [(_as_leaves(outputs, layout, vary), targets) for outputs, targets in pairs]
    leaves = [[t for _, t in nested.tensors(part) if t.requires_grad] for part in parts]
    with torch.enable_grad():
        whole = nested.join(parts, sizes, layout)
    with unless_it_fails():
        measured = measure(objective, whole, sum(sizes), [t for ts in leaves for t in ts])
        gradients = iter(measured.gradients)
        expected = [[next(gradients) for _ in each] for each in leaves]
        each = []
        for part, size, own in zip(parts, sizes, leaves, strict=True):
            each.append(Measured(math.nan, {}, {}))  # a loss that fails on a part needs all
            with unless_it_fails():
                each[-1] = measure(objective, part, size, own)
        if math.isfinite(measured.loss):
            return [Trial(each, measured, tolerance_of(whole), expected)]
    return []


def _as_leaves(
    outputs: Batch, layout: nested.Layout, vary: Callable[[Tensor], Tensor] | None = None
) -> Batch:
    paths = (path for path, _ in nested.tensors(outputs, (0,)))

    def leaf(tensor: Tensor) -> Tensor:
        shared = layout.get(next(paths)) is nested.Rule.SHARED
        tensor = tensor.detach()
        if shared or not tensor.is_floating_point():
            return tensor
        return (
            vary(tensor) if vary and tensor.ndim and tensor.numel() else tensor
        ).requires_grad_()

    return nested.map_tensors(leaf, outputs)


def blended(outputs: Tensor) -> Tensor:
    """An untrained model may give every sample the same. Probabilities stay between 0 and 1."""
    return (outputs + _by_row(outputs) * torch.rand_like(outputs)) / 2


def sharpened(outputs: Tensor) -> Tensor:
    """Imitates a model that is sure of some samples. Probabilities stay between 0 and 1."""
    if not (outputs < 0).any():
        return torch.rand_like(outputs) * outputs.amax().clamp(min=1)
    return outputs + 10 ** (2 * _by_row(outputs) - 1) * torch.randn_like(outputs)


class WarmedUp(TorchFunctionMode):
    """Takes a term's factor of 0 for 1, as a warm-up will make it."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        is_term = [isinstance(each, Tensor) and each.requires_grad for each in args]
        if func in PRODUCTS and sorted(is_term) == [False, True]:
            term, factor = args if is_term[0] else reversed(args)
            is_number = isinstance(factor, int | float | Tensor) and not getattr(factor, "ndim", 0)
            if is_number and factor == 0:
                return term
        return func(*args, **(kwargs or {}))


def _by_row(tensor: Tensor) -> Tensor:
    return torch.rand_like(tensor[(slice(None), *[slice(1)] * (tensor.ndim - 1))])


def refuse_one_class(tracer: Denominators, by_default: bool = False) -> None:
    for call in tracer.class_losses if len(tracer.class_losses) == 1 else ():
        one_row = call.args[0].ndim == 1 and call.args[1].is_floating_point()
        if classes_of(call) == 1 or (one_row and by_default):
            raise _Refusal(
                "cross-entropy needs an output for each class, and the model has one a sample, so "
                "it would learn nothing. Give the recipe loss=nn.MSELoss() for regression or "
                "loss=nn.BCEWithLogitsLoss() for yes or no, or give the model more outputs."
            )


def tolerance_of(tree: Batch) -> float:
    floats = [tensor for _, tensor in nested.tensors(tree) if tensor.is_floating_point()]
    return TOLERANCES.get(min((tensor.itemsize for tensor in floats), default=4), TOLERANCES[2])
