"""Finds out what a model's own loss is the mean of. It keeps no logits, which may be huge."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ray_ddp.check.draws import Draws
from ray_ddp.check.inexact import (
    BALANCED,
    OWN_LOSS,
    OWN_LOSS_UNCHECKED,
    PADDED_SPANS,
    metric_guess,
    metric_warning,
)
from ray_ddp.check.probe import LATER_TOLERANCE, Probe, Read, in_evaluation_mode, unit_of
from ray_ddp.check.trials import (
    GPU_TOLERANCE,
    Measured,
    Trial,
    metric_fits,
    tolerance_of,
    unless_it_fails,
)
from ray_ddp.data import nested
from ray_ddp.data.seeding import seed_all
from ray_ddp.engine.label_count import LabelCount, LabelTracer, ModelDenominators, SpanCount
from ray_ddp.engine.objective import Combine, Objective, OwnLoss, Weighting
from ray_ddp.errors import InputError
from ray_ddp.integrations.keywords import SPAN, Answer, target_names, targets_of
from ray_ddp.recipe import Batch

TRIALS = 2
COMPARED_SAMPLES = 32  # by their lengths alone
MIN_SAMPLES, MAX_SAMPLES = 3, 6  # of a trial, which takes them in one pass


@dataclass
class OwnLossProbe:
    """Runs the model, so call it where that leaves no trace."""

    probe: Probe

    def weigh(self, objective: Objective, whole: bool | None) -> tuple[Weighting, list[str]]:
        """Returns how to combine the parts' losses, and warnings of what stays inexact."""
        assert isinstance(objective, OwnLoss)
        if whole:
            raise InputError(
                "whole_batch_loss needs a loss of the outputs, and the model computes its own. "
                "Write it as forward=lambda model, batch: (outputs, targets) and loss=."
            )
        objective = objective.in_full_precision()
        seen, count, balances = self._watch(objective)
        trials = list(self._trials(objective))
        parts = [part for trial in trials for part in trial.parts] or seen
        candidates = [Combine.SAMPLES, Combine.SUM]
        if all(part.weights.get(Combine.ROWS) for part in parts):
            packs = any(p.weights[Combine.ROWS] != p.weights[Combine.SAMPLES] for p in parts)
            candidates.insert(packs, Combine.ROWS)
        if any(Combine.COUNTED in part.weights for part in parts):
            candidates.insert(0, Combine.COUNTED)
        fitting = next((c for c in candidates if all(trial.fits(c) for trial in trials)), None)
        combine, notes = fitting or candidates[0], []
        # A balancing loss has so small a factor that rounding may hide it from a trial.
        if whole is None and balances:
            notes.append(BALANCED)
        elif whole is None and isinstance(count, SpanCount) and self._has_unequal_lengths():
            notes.append(PADDED_SPANS)
        elif whole is None and fitting is None:
            notes.append(OWN_LOSS)
        elif whole is None and not trials:
            notes.append(OWN_LOSS_UNCHECKED)
        like_loss, of_metrics = _metric_weights(objective, trials, combine)
        weighting = Weighting(
            combine,
            unit_of(parts, combine),
            count=count if combine is Combine.COUNTED else None,
            weighted_metrics=like_loss,
        )
        return weighting, notes + of_metrics

    def still_fits(self, objective: Objective) -> bool:
        """Tells whether the objective's weighting holds with the model's present weights."""
        assert isinstance(objective, OwnLoss)
        return all(
            trial._replace(tolerance=LATER_TOLERANCE).fits(objective.weighting.combine)
            for trial in self._trials(objective.in_full_precision())
            if abs(trial.whole.loss) > LATER_TOLERANCE
        )

    @property
    def _size(self) -> int:
        return min(max(self.probe.batching.micro_batch_size, MIN_SAMPLES), MAX_SAMPLES)

    def _has_unequal_lengths(self) -> bool:
        """A trial misses that if each of its parts has a sample of the greatest length."""
        alone = (self.probe.read(n, n + 1) for n in range(COMPARED_SAMPLES))
        return len({tuple(t.shape for _, t in nested.tensors(batch)) for batch in alone}) > 1

    def _watch(self, objective: OwnLoss) -> tuple[list[Measured], LabelCount | None, bool]:
        """Returns a small pass, the rule that gives its denominator, and its `balances`."""
        for size in (min(2, self.probe.batching.micro_batch_size), self._size):
            with unless_it_fails():
                batch = self.probe.read(0, size)
                answer, labels, tracer = self._traced(objective, batch)
                seen = _measured(objective, batch, size, answer, labels, tracer.of(answer.loss))
                return [seen], self._count(objective, batch, answer, tracer), answer.balances
        return [], None, False

    def _count(
        self, objective: OwnLoss, batch: Batch, answer: Answer, tracer: LabelTracer
    ) -> LabelCount | None:
        names, labels, ignored = target_names(batch), targets_of(batch), tracer.ignore_index
        if names == SPAN:
            ends = [call.kwargs["ignore_index"] for call in tracer.class_losses]
            is_span = isinstance(answer.logits, tuple) and ends == [answer.logits[0].shape[1]] * 2
            return SpanCount() if is_span else None
        if not (isinstance(labels, Tensor) and tracer.takes_labels_as_they_are):
            return None
        ignored = ignored if tracer.has_labels else None
        cases = [(labels, tracer.of(answer.loss))]
        if ignored is not None and (labels == ignored).any():
            # An ignored first label, as in a masked prompt, would hide whether they are shifted.
            filled = labels.masked_fill(labels == ignored, int(ignored == 0))
            answer, _, tracer = self._traced(objective, {**batch, names[0]: filled})
            cases.append((filled, tracer.of(answer.loss)))
        rules = (LabelCount(ignored, shifted) for shifted in (False, True))
        return next((r for r in rules if all(r(None, each) == n for each, n in cases)), None)

    def _traced(self, objective: OwnLoss, batch: Batch) -> tuple[Answer, Batch, LabelTracer]:
        def traced(_: object, own: Batch) -> tuple[Answer, Batch, LabelTracer]:
            with LabelTracer(targets_of(own)) as tracer:
                return *objective.forward(self.probe.model, own), tracer

        return self.probe.run(traced, batch)

    def _trials(self, objective: OwnLoss) -> Iterator[Trial]:
        """Compares a pass on a few samples with one on each of two parts of them."""
        model, size = self.probe.model, self._size
        weights, cut = list(model.parameters()), (size - 1) // 2
        tolerance = max(tolerance_of(weights), 0 if weights[0].is_cpu else GPU_TOLERANCE)
        for start in range(0, TRIALS * size, size):
            # Dropout in attention goes by the flags of the model's own layers.
            with unless_it_fails(), in_evaluation_mode(list(model.modules())[1:]):
                read, draws, found = self._reader(start, size), Draws(size), []
                for seed, (a, b) in enumerate([(0, size), (0, cut), (cut, size)]):
                    batch = read(a, b)
                    seed_all("probe", seed, device=weights[0].device)
                    with draws.of(a, b) if seed else draws:
                        found.append(self._measure(objective, batch, b - a))
                trial = Trial(found[1:], found[0], tolerance)
                if not any(map(trial.fits, Combine)):
                    batch = read(0, size)
                    seed_all("probe", "again", device=weights[0].device)
                    with draws.of(0, size):
                        again = self._measure(objective, batch, size)
                    # With randomness from outside torch, there is nothing to compare.
                    if not math.isclose(again.loss, trial.whole.loss, rel_tol=1e-6):
                        continue
                if math.isfinite(trial.whole.loss):
                    yield trial

    def _reader(self, start: int, size: int) -> Read:
        """A collator that masks at random is called once, and its batch is cut by rows."""
        if not self.probe.random_collate:
            return lambda a, b: self.probe.read(start + a, start + b)
        return functools.partial(_rows_of, self.probe.read(start, start + size), size)

    def _measure(self, objective: OwnLoss, batch: Batch, size: int) -> Measured:
        with ModelDenominators() as tracer:
            answer, labels = self.probe.run(objective.forward, batch)
        return _measured(objective, batch, size, answer, labels, tracer.of(answer.loss))


def _measured(
    objective: OwnLoss,
    batch: Batch,
    size: int,
    answer: Answer,
    labels: Batch,
    counted: Tensor | int | None,
) -> Measured:
    weights = {Combine.SAMPLES: size, Combine.ROWS: nested.rows(batch), Combine.COUNTED: counted}
    metrics = dict.fromkeys(objective.metrics, math.nan)
    for name, metric in objective.metrics.items():
        with contextlib.suppress(Exception):
            metrics[name] = float(metric(answer.logits, labels))
    return Measured(
        answer.loss.item(),
        {kind: float(weight) for kind, weight in weights.items() if weight is not None},
        metrics,
        tolerance=tolerance_of(answer.loss),
    )


def _metric_weights(
    objective: OwnLoss, trials: list[Trial], combine: Combine
) -> tuple[frozenset[str], list[str]]:
    """Returns the metrics that are means over the loss's labels rather than rows, and notes."""
    parts = [part.weights for trial in trials for part in trial.parts]
    counts = combine is Combine.COUNTED
    uneven = len({p.get(Combine.COUNTED, 0) / p[Combine.SAMPLES] for p in parts}) > 1
    like_loss, notes = set(), []
    for name in objective.metrics:
        by_rows = all(metric_fits(trial, name, Combine.ROWS) for trial in trials)
        if counts and all(metric_fits(trial, name, combine) for trial in trials):
            like_loss.add(name)
            notes += [metric_guess(name)] if by_rows and uneven else []
        elif not by_rows:
            notes.append(metric_warning(name, of_step=False))
    return frozenset(like_loss), notes


def _rows_of(batch: Batch, size: int, start: int, stop: int) -> Batch:
    if nested.rows(batch) != size:
        raise nested.Unjoinable("the batch has no row for each sample")
    return nested.map_tensors(lambda t: t[start:stop] if t.shape[:1] == (size,) else t, batch)
