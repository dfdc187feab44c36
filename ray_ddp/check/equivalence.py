"""The check: takes a batch by a rung's method, and compares the outcome with the whole batch's."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

from torch import nn

from ray_ddp.check.measures import (
    Measure,
    differing_gradients,
    differing_state,
    has_same_loss,
    tensors_among,
    weighted_sum,
)
from ray_ddp.check.trial import Result, Trial
from ray_ddp.check.weights import proposals
from ray_ddp.engine import rows
from ray_ddp.engine.advice import is_out_of_memory
from ray_ddp.engine.calls import Span, SplitCalls
from ray_ddp.engine.method import By, Method, Rung, Signature, Weighting
from ray_ddp.engine.objective import StepOutput, Supervised
from ray_ddp.errors import PeerLost
from ray_ddp.parallel.buffers import copies, put_back
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.utils.snapshot import Snapshot
from ray_ddp.utils.wording import some_of

logger = logging.getLogger(__name__)

GROSS = 0.1  # of the whole gradient: a difference that no rounding explains

Found = TypeVar("Found")
Verdict = TypeVar("Verdict")


class Differs(Exception):
    """The method does not give what the whole batch gives. The text says in what, for the user."""

    def __init__(self, reason: str, is_final: bool = True, parameters: Sequence[int] = ()) -> None:
        super().__init__(reason)
        self.is_final = is_final  # or else rounding may be the cause
        self.parameters = parameters


class Inconclusive(Exception):
    """A part has counted for nothing, so that any weights would fit. Another batch may tell."""


@contextlib.contextmanager
def failure_as_difference() -> Iterator[None]:
    """Turns an error of the user's code on a part into `Differs`."""
    try:
        yield
    except (Differs, PeerLost):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        logger.debug("The check's pass on a part has failed.", exc_info=True)
        raise Differs("it cannot be taken on a part of a batch") from error


def spans_of(count: int, least: int) -> list[Span]:
    """Cuts rows into two parts, which are unequal where there are enough."""
    middle = max(least, (count - 1) // 2)
    return [Span(0, 0, middle, count), Span(1, middle, count, count)]


def accumulates(trial: Trial, kept: Mapping[str, Weighting], insists: bool) -> Method:
    """Returns the first rung's method, with the `kept` weightings where those still fit.

    Raises Differs if no weights give the whole batch's step. One that `insists` takes any.
    """

    def judge(found: dict[str, list[Result]], whole: Mapping[str, Result]) -> dict[str, Weighting]:
        return {phase: weigh(phase, parts, whole[phase]) for phase, parts in found.items()}

    def weigh(phase: str, parts: list[Result], whole: Result) -> Weighting:
        counts = whole.counts, [part.counts for part in parts]
        objective = trial.objectives[phase]
        tells = all(
            p.measure.gradients.any() or (p.measure.loss and math.isfinite(p.measure.loss))
            for p in parts
        )
        offered = list(proposals(objective, *counts, verifies=not insists))
        if before := kept.get(phase):
            offered.sort(key=lambda each: (each[0].by, each[0].index) != (before.by, before.index))
        failures = []
        for weighting, shares in offered:
            try:
                if not insists:
                    _compare_state(trial, whole, parts)
                _compare(trial, phase, weighted_sum([p.measure for p in parts], shares), whole)
            except Differs as failure:
                failures.append(failure)
                continue
            is_kept = before and before.covers(weighting)
            if not (tells or is_kept or insists or objective.is_mean_of_samples):
                if not trial.is_last:
                    raise Inconclusive
                if weighting.by not in (By.GIVEN, By.DENOMINATOR):  # which say so themselves
                    failures.append(Differs("its loss is 0 on many samples"))
                    continue
            return before if before and is_kept else weighting
        if insists and (trial.floors or all(each.is_final for each in failures)):
            return offered[0][0]
        raise min(failures, key=lambda failure: failure.is_final)

    if any(each.touched for each in trial.whole.values()) and not insists:
        raise Differs("it takes or resets the parameters' gradients itself")
    advancing = advancing_tensors(trial)
    take = functools.partial(_in_parts, trial, advancing, not insists)
    return Method(Rung.ACCUMULATE, _confirmed(trial, take, judge), advancing=advancing)


def gathers(trial: Trial) -> Method:
    """Returns the method that gathers `forward`'s outputs. Raises Differs if it is not exact."""
    ((phase, objective),) = trial.objectives.items()
    assert isinstance(objective, Supervised)
    subject, advancing = trial.subject, advancing_tensors(trial)
    advancing = [name for name in advancing if name.startswith("model.")]
    spans, alone = (
        spans_of(trial.size, subject.least_rows),
        World.single(subject.world.device),
    )
    if trial.whole[phase].touched:
        raise Differs("it takes or resets the parameters' gradients itself")

    def step(model: nn.Module, batches: list[Batch], watch: bool) -> StepOutput:
        at_start, parts, states = copies(subject.trained, advancing), [], []
        for span, batch in zip(spans, batches, strict=True):
            put_back(subject.trained, at_start if span.slot else {}, resize=False)
            trial.draws.replay(trial.whole[phase].first_draw, span)
            if batch is not None:
                parts.append(rows.Part(span.slot, objective.outputs(model, batch)))
                states.append(trial.changes())
        _require_same_state(trial, states[0], states[-1])
        trial.draws.replay(trial.draws.count)
        read_again = Snapshot([model, objective.forward])
        with read_again.watching():
            outputs, targets = rows.gather(parts, alone, "the loss")
            output = objective.measure(outputs, targets, watch)
        _require_same_state(trial, {}, trial.changes(read_again))
        return output

    def take() -> dict[str, Result]:
        with trial.experiment():
            result = trial.take(step, _collated(trial, spans), trial.size)
        _require_same_values_normalized(trial)
        _require_draws_by_sample(trial)
        return {phase: result}

    _confirmed(trial, take, functools.partial(_compare_wholes, trial))
    return Method(Rung.GATHER, advancing=advancing)


def splits(
    trial: Trial, modules: Mapping[str, Sequence[Signature]]
) -> tuple[Method, list[SplitCalls]]:
    """Returns the method that splits these modules' calls. Raises Differs if it is not exact."""
    subject = trial.subject
    method = Method(Rung.SPLIT, modules=modules, advancing=advancing_tensors(trial))
    made: list[SplitCalls] = []

    def take() -> dict[str, Result]:
        found, made[:] = {}, []
        with trial.experiment():
            trial.draws.replay(0)
            batch = trial.read(0, trial.size)
            for phase, objective in trial.objectives.items():
                least, device = subject.least_rows, subject.world.device
                calls = SplitCalls.alone(subject.trained, method, 2, least, trial.draws, device)
                calls.is_sharded = bool(subject.strategy)
                made.append(calls)
                trial.draws.replay(trial.whole[phase].first_draw)
                with calls.applied():
                    found[phase] = trial.take(objective, batch, trial.size, calls.aliases.values())
        return found

    _confirmed(trial, take, functools.partial(_compare_wholes, trial))
    return method, made


def advancing_tensors(trial: Trial) -> list[str]:
    """Returns the names of the buffers and parameters that the whole batch's pass has changed."""
    changes = {key: each for result in trial.whole.values() for key, each in result.changes.items()}
    return tensors_among(changes, trial.subject.trained) if changes else []


def _confirmed(
    trial: Trial,
    take: Callable[[], Found],
    judge: Callable[[Found, Mapping[str, Result]], Verdict],
) -> Verdict:
    """Returns the verdict on what `take` gives, or raises Differs.

    A small difference is held against what rounding does, and must then show a second time, since
    rounding can tip a ReLU.
    """
    with failure_as_difference():
        found, whole = take(), trial.whole
    for is_measured in (False, True) if not trial.floors else ():
        try:
            return judge(found, whole)
        except Differs as failure:
            if failure.is_final:
                raise
        if not is_measured:
            trial.measure_rounding()
        else:
            with failure_as_difference():
                found, whole = take(), trial.whole
    return judge(found, whole)


def _collated(trial: Trial, spans: Sequence[Span]) -> list[Batch]:
    batches = []
    for span in spans:
        trial.draws.replay(0, span)
        batches.append(trial.read(span.start, span.stop))
    return batches


def _in_parts(trial: Trial, advancing: Sequence[str], is_strict: bool) -> dict[str, list[Result]]:
    trained, spans = trial.subject.trained, spans_of(trial.size, trial.subject.least_rows)
    found: dict[str, list[Result]] = {}
    with trial.experiment():
        batches = _collated(trial, spans)
        for phase, objective in trial.objectives.items():
            at_start, found[phase] = copies(trained, advancing), []
            for span, batch in zip(spans, batches, strict=True):
                put_back(trained, at_start if span.slot else {}, resize=False)
                trial.draws.replay(trial.whole[phase].first_draw, span)
                found[phase].append(trial.take(objective, batch, span.stop - span.start))
    if is_strict:
        _require_same_values_normalized(trial)
        _require_draws_by_sample(trial)
    return found


def _require_same_values_normalized(trial: Trial) -> None:
    if trial.subject.norms_see_all and trial.normalized != trial.whole_normalized:
        raise Differs("BatchNorm's statistics include the padding")


def _require_draws_by_sample(trial: Trial) -> None:
    if not trial.batch_draws.is_by_sample(trial.whole_batch_draws):
        raise Differs("it draws a random number for the whole batch")


def _compare_wholes(trial: Trial, found: Mapping[str, Result], whole: Mapping[str, Result]) -> None:
    for phase, result in found.items():
        _compare_state(trial, whole[phase], [result])
        _compare(trial, phase, result.measure, whole[phase])


def _compare_state(trial: Trial, whole: Result, parts: Sequence[Result]) -> None:
    for part in parts:
        if part.counts.has_loss:
            _require_same_state(trial, whole.changes, part.changes)


def _require_same_state(
    trial: Trial, one: Mapping[Hashable, Batch], other: Mapping[Hashable, Batch]
) -> None:
    keys = differing_state(one, other, trial.tolerance)
    if not trial.subject.all_find(not keys):
        changes = {key: one.get(key) or other[key] for key in keys}
        names = tensors_among(changes, trial.subject.trained.model)
        names = names or [change.name for change in changes.values() if change.name]
        raise Differs(f"it changes {some_of(dict.fromkeys(names)) or 'a variable'} as it goes")


def _compare(trial: Trial, phase: str, found: Measure, whole: Result) -> None:
    expected, floor, agreed = whole.measure, trial.floors.get(phase), trial.subject.all_find
    differing = differing_gradients(found, expected, trial.sizes, trial.tolerance, floor)
    if agreed(has_same_loss(found, expected, trial.loss_tolerance, floor) and not differing):
        return
    error = found.minus(expected).gradients.norm()
    is_near = agreed(bool(error <= max(GROSS, 10 * trial.tolerance) * expected.gradients.norm()))
    reason = "its loss is no mean or sum over parts of a batch"
    padding = ", or depends on padding that the model does not mask"
    raise Differs(reason + padding * bool(trial.subject.samples.collate), not is_near, differing)
