"""Finds out how a loss over a batch follows from its parts, by comparing the two."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from ray_ddp.check.draws import Draws
from ray_ddp.check.inexact import (
    UNCHECKED,
    UNLIKE_WHOLE,
    loss_warning,
    metric_warnings,
    unjoinable_message,
)
from ray_ddp.check.trials import (
    GPU_TOLERANCE,
    Measured,
    Trial,
    WarmedUp,
    blended,
    joined_trial,
    measure,
    refuse_one_class,
    sharpened,
    tolerance_of,
    unless_it_fails,
)
from ray_ddp.data import nested
from ray_ddp.data.sampler import Batching
from ray_ddp.data.seeding import seed_all
from ray_ddp.engine.denominators import Denominators
from ray_ddp.engine.objective import (
    Combine,
    Objective,
    StepLoss,
    Supervised,
    Weighting,
    output_of_step,
)
from ray_ddp.errors import InputError
from ray_ddp.parallel.buffers import NormLayer, copies, put_back
from ray_ddp.recipe import Batch
from ray_ddp.utils.snapshot import unchanged

Value = TypeVar("Value")
# (first sample, last sample) of the probe's own order -> a batch, or None if all were dropped
Read: TypeAlias = Callable[[int, int], Batch]

MAX_PART = 16  # samples
MAX_IMITATED = 4096  # samples of a whole batch, which repeated parts stand for
MAX_IMITATED_VALUES = 1 << 24
PLAIN = (Combine.SAMPLES, Combine.ROWS)
RECOMPUTED_TRIALS = 3
LATER_TOLERANCE = 1e-2  # a trained model's small losses round badly


class LossProbe(Protocol):
    """What the dry run asks about an objective. `Probe` and `OwnLossProbe` answer it."""

    def weigh(self, objective: Objective, whole: bool | None) -> tuple[Weighting, list[str]]: ...
    def still_fits(self, objective: Objective) -> bool: ...


class Recomputed(NamedTuple):
    trial: Trial
    sizes: list[int]
    parts: list[Batch]  # (outputs, targets) of each, unless the objective is a step
    whole: Batch


@dataclass
class Probe:
    """Runs the model, so call it where that leaves no trace. It never fails a recipe that works."""

    model: nn.Module
    read: Read
    batching: Batching
    reshapes: bool  # whether a collate or forward function may drop or add rows
    random_collate: bool = False

    def weigh(self, objective: Objective, whole: bool | None) -> tuple[Weighting, list[str]]:
        """Returns how to combine the objective's parts, and warnings of what stays inexact."""
        objective = objective.in_full_precision()
        sizes, pairs = self._parts(objective)
        recomputed = list(self._recomputed(objective))
        layout = _layout(pairs, sizes, recomputed)
        joined, unjoinable = [], ""
        if isinstance(objective, Supervised):
            try:
                joined = self._joined_trials(objective, pairs, sizes, layout)
            except nested.Unjoinable as reason:
                unjoinable = str(reason)
        if whole and unjoinable:
            raise InputError(unjoinable_message(unjoinable))
        trials = joined or [each.trial for each in recomputed]
        parts = [part for trial in trials for part in trial.parts]
        parts = parts or self._unchecked_parts(objective, pairs, sizes)
        rows_count = self.reshapes and _rows_are_samples(pairs, layout)
        candidates = self._candidates(objective, parts, rows_count)
        fitting = (c for c in candidates if all(trial.fits(c) for trial in trials))
        combine = Combine.WHOLE if whole else next(fitting, None)
        warnings = []
        if combine is Combine.WHOLE or (combine is None and joined and whole is None):
            assert isinstance(objective, Supervised)
            combine = Combine.WHOLE
            if not _joins_as_whole(objective, recomputed, layout, pairs, sizes):
                warnings.append(UNLIKE_WHOLE)
        elif combine is None or not all(each.trial.fits(combine) for each in recomputed):
            combine = combine or candidates[0]
            warnings += [] if whole is False else [loss_warning(objective, unjoinable)]
        elif parts and not trials and combine in PLAIN and whole is None:
            warnings.append(UNCHECKED)
        watched = combine in PLAIN and isinstance(objective, Supervised) and not warnings
        watched = watched and whole is None and any(part.has_labels for part in parts)
        if combine is not Combine.WHOLE:
            warnings += metric_warnings(
                trials, combine, rows_count, isinstance(objective, StepLoss)
            )
        by_class = all(trial.whole.favours_labels > 0.75 for trial in joined[:1])
        unit = unit_of(parts, combine)
        return Weighting(combine, unit, rows_count, watched, by_class, layout), warnings

    def still_fits(self, objective: Objective) -> bool:
        """Tells whether the objective's weighting holds with the model's present weights."""
        objective, trials = objective.in_full_precision(), []
        if isinstance(objective, Supervised):
            sizes, pairs = self._parts(objective)
            with contextlib.suppress(nested.Unjoinable):
                trials = joined_trial(objective, pairs, sizes, objective.weighting.layout)
        else:
            found = (each.trial for each in self._recomputed(objective))
            trials = [trial._replace(tolerance=LATER_TOLERANCE) for trial in found]
        return all(
            trial._replace(part_of_whole=()).fits(objective.weighting.combine)
            for trial in trials
            if abs(trial.whole.loss) > LATER_TOLERANCE and all(p.weights for p in trial.parts)
        )

    def layout(self, objective: Objective) -> nested.Layout:
        """Returns only how the outputs and targets join."""
        sizes, pairs = self._parts(objective)
        return _layout(pairs, sizes, [])

    def _candidates(
        self, objective: Objective, parts: list[Measured], rows_count: bool
    ) -> list[Combine]:
        if any(Combine.GIVEN in part.weights for part in parts):
            return [Combine.GIVEN]
        plain = [Combine.ROWS, Combine.SAMPLES] if rows_count else [Combine.SAMPLES]
        if not (parts and all(Combine.COUNTED in part.weights for part in parts)):
            return [*plain, Combine.SUM]
        # Watching a whole step is slow, and is worth it only for a rare class or ignored label.
        is_even = len(_ratios(parts, Combine.COUNTED)) == 1
        if isinstance(objective, StepLoss) and is_even and not any(p.has_labels for p in parts):
            return [*plain, Combine.SUM]
        return [Combine.COUNTED, *plain, Combine.SUM]

    def _parts(self, objective: Objective) -> tuple[list[int], list[Batch]]:
        """Returns parts of unequal sizes: (outputs, targets) of each, or for a step its batch."""
        size = min(max(self.batching.micro_batch_size, 3), MAX_PART)
        sizes, found, start = [], [], 0
        for count in (size, size - 1, 2, size):
            with contextlib.suppress(Exception):  # a model may take only batches of one size
                if (batch := self.read(start, start + count)) is not None:
                    if isinstance(objective, Supervised):
                        batch = self.run(objective.forward, batch)
                        batch = nested.map_tensors(lambda t: t.detach().clone(), batch)
                    sizes.append(count)
                    found.append(batch)
            start += count
        return sizes, found

    def _unchecked_parts(
        self, objective: Objective, parts: list[Batch], sizes: list[int]
    ) -> list[Measured]:
        found = []
        for part, size in zip(parts, sizes, strict=True):
            with unless_it_fails():
                if isinstance(objective, Supervised):
                    found.append(measure(objective, part, size))
                else:
                    found.append(self._measure_step(objective, part, size))
        return found

    def _joined_trials(
        self, objective: Supervised, pairs: list[Batch], sizes: list[int], layout: nested.Layout
    ) -> list[Trial]:
        """Compares the loss of the parts' joined outputs with theirs, in value and gradient."""
        if len(set(sizes)) < 2:
            raise nested.Unjoinable("the model takes batches of only one size")
        values = sum(tensor.numel() for _, tensor in nested.tensors(pairs))
        wanted = -(-min(self.batching.size(0), MAX_IMITATED) // sum(sizes))
        times = max(1, min(wanted, MAX_IMITATED_VALUES // max(values, 1)))
        with unchanged(objective.loss):
            trials = joined_trial(objective, pairs, sizes, layout)
            trials += joined_trial(objective, pairs * times, sizes * times, layout, blended)
            with WarmedUp():
                return trials + joined_trial(objective, pairs, sizes, layout, sharpened)

    def _recomputed(self, objective: Objective) -> Iterator[Recomputed]:
        """Compares a forward pass on a few samples with one on each of two parts of them."""
        size = min(max(self.batching.micro_batch_size, 5), MAX_PART)
        weights = list(self.model.parameters())
        count = RECOMPUTED_TRIALS if isinstance(objective, StepLoss) else 1
        for start in range(0, 0 if self.random_collate else count * size, size):
            cut, draws, measured, pairs = (size - 1) // 2, Draws(size), [], []
            with unless_it_fails(), _without_noise(self.model):
                for seed, (a, b) in enumerate([(0, size), (0, size), (0, cut), (cut, size)]):
                    batch, mode = self.read(start + a, start + b), draws.of(a, b) if seed else draws
                    seed_all("probe", seed, device=weights[0].device)
                    if isinstance(objective, Supervised):
                        with mode:
                            pairs.append(self.run(objective.forward, batch))
                        measured.append(_measure_alone(objective, pairs[-1], b - a, bool(seed > 1)))
                    else:
                        with mode:
                            measured.append(self._measure_step(objective, batch, b - a))
                whole, again, *parts = measured
                # With randomness from outside torch, there is nothing to compare.
                if math.isclose(again.loss, whole.loss, rel_tol=0 if weights[0].is_cpu else 1e-6):
                    least = 0 if weights[0].is_cpu else GPU_TOLERANCE
                    trial = Trial(parts, whole, max(tolerance_of(weights), least))
                    yield Recomputed(
                        trial, [cut, size - cut], pairs[2:], pairs[0] if pairs else None
                    )

    def _measure_step(self, objective: Objective, batch: Batch, size: int) -> Measured:
        assert isinstance(objective, StepLoss)
        rows, tracer = nested.rows(batch), Denominators(quotients=False)
        with tracer:
            returned = self.run(objective.step, batch)
        refuse_one_class(tracer)
        output = output_of_step(returned)
        weights = {Combine.SAMPLES: size, Combine.ROWS: rows, Combine.GIVEN: output.weight}
        if isinstance(returned, Tensor):
            weights[Combine.COUNTED] = tracer.of(returned)
        if output.loss is None:
            raise _NoLoss
        return Measured(
            output.loss.item(),
            {kind: float(weight) for kind, weight in weights.items() if weight is not None},
            {name: float(value) for name, (value, _) in output.metrics.items()},
            has_labels=tracer.has_labels,
            tolerance=tolerance_of(output.loss),
        )

    def run(self, function: Callable[[nn.Module, Batch], Value], batch: Batch) -> Value:
        """Starts each pass from the same buffers, and spares the memory of a graph if it can."""
        before = copies(self.model, dict(self.model.named_buffers()))
        try:
            with torch.no_grad():
                return function(self.model, nested.map_tensors(torch.clone, batch))
        except RuntimeError:  # a model may take gradients in its forward pass
            with torch.enable_grad():
                return function(self.model, nested.map_tensors(torch.clone, batch))
        finally:
            put_back(self.model, before, resize=False)


def _measure_alone(objective: Supervised, pair: Batch, size: int, may_fail: bool) -> Measured:
    """Leaves the loss's own state as it was. A loss that fails on a part needs the whole batch."""
    with unchanged(objective.loss), unless_it_fails() if may_fail else contextlib.nullcontext():
        return measure(objective, pair, size)
    return Measured(math.nan, {}, {})


def _layout(pairs: list[Batch], sizes: list[int], recomputed: list[Recomputed]) -> nested.Layout:
    layout = dict(nested.layout_of(pairs, sizes)) if len(set(sizes)) > 1 else {}
    for each in recomputed[:1]:
        for path, rule in nested.blocks_in(each.whole, each.parts, each.sizes).items():
            rows = [len(dict(nested.tensors(pair)).get(path, ())) for pair in pairs]
            if rows == [rule.times * size for size in sizes]:  # or else it was chance
                layout[path] = rule
    return layout


def _joins_as_whole(
    objective: Supervised,
    recomputed: list[Recomputed],
    layout: nested.Layout,
    pairs: list[Batch],
    sizes: list[int],
) -> bool:
    """Tells whether the loss of the parts' joined outputs is that of a pass on all the samples."""
    if not recomputed:  # several rows for each sample may be in any order
        rows = nested.rows(pairs[0][0]) if pairs and layout.get((0,)) == 0 else None
        return rows is None or rows <= sizes[0]
    trial, own_sizes, parts, _ = recomputed[0]
    try:
        joined = _measure_alone(objective, nested.join(parts, own_sizes, layout), sum(sizes), True)
    except nested.Unjoinable:
        return False
    loose = trial._replace(tolerance=10 * trial.tolerance)
    return not math.isfinite(trial.whole.loss) or loose.adds_up(
        [1.0], [joined.loss], trial.whole.loss
    )


class _NoLoss(Exception):
    """There is nothing to compare on this batch."""


def _without_noise(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Turns off dropout and batch statistics, but not the flags by which a model picks its path."""
    noisy = (NormLayer, nn.modules.dropout._DropoutNd, nn.MultiheadAttention, nn.RNNBase)
    return in_evaluation_mode(layer for layer in model.modules() if isinstance(layer, noisy))


@contextlib.contextmanager
def in_evaluation_mode(chosen: Iterable[nn.Module]) -> Iterator[None]:
    """Sets the flag of these layers alone, and not of their children."""
    layers = [layer for layer in chosen if layer.training]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in layers:
            layer.training = True


def _rows_are_samples(parts: list[Batch], layout: nested.Layout) -> bool:
    """Is false for sequence-first batches, whose first axis is time."""
    rules = (0 if isinstance(rule, nested.Blocks) else rule for rule in layout.values())
    by_axis = [rule for rule in rules if isinstance(rule, int)]
    return (
        bool(parts)
        and all(nested.rows(part) for part in parts)
        and by_axis[:1] + by_axis[-1:] == [0, 0]
    )


def _ratios(parts: list[Measured], combine: Combine) -> set[float]:
    known = (part.weights for part in parts if combine in part.weights)
    return {weights[combine] / weights[Combine.SAMPLES] for weights in known}


def unit_of(parts: list[Measured], combine: Combine) -> float:
    """Returns a sample's weight if it is constant, else a power of two, which scales exactly."""
    ratios = _ratios(parts, combine)
    top = max(filter(math.isfinite, ratios), default=0.0)
    if top <= 0:
        return 1.0
    return top if len(ratios) == 1 and top.is_integer() else 2.0 ** round(math.log2(top))
