"""Picks the lowest rung that gives the whole batch's step, and checks it again later on."""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ray_ddp.callback import StateDict
from ray_ddp.check.equivalence import Differs, Inconclusive, accumulates, gathers, spans_of, splits
from ray_ddp.check.findings import describe
from ray_ddp.check.row_wise import row_wise_modules
from ray_ddp.check.trial import Subject, Trial
from ray_ddp.engine.advice import is_out_of_memory
from ray_ddp.engine.method import By, Method, Rung, Weighting
from ray_ddp.engine.objective import Objective
from ray_ddp.errors import PeerLost, RayDDPError

logger = logging.getLogger(__name__)

FIRST_SAMPLES, LATER_SAMPLES = 33, 7  # at most; odd, so that few other axes are as long
STEADY_STEPS = 256  # before the second check of a step in which only the weights change
DRAWS = 8  # of samples, until a batch has a loss
# What may be gathered unasked: a row of class scores or an embedding for each sample.
SMALL_SAMPLE_BYTES, SMALL_BATCH_BYTES = 8 << 10, 16 << 20
WHOLE = Method(Rung.SPLIT)


class Wishes(NamedTuple):
    """What the user has said about the rung."""

    couples_samples: bool | None = None  # `whole_batch_loss`
    allows_inexact: bool = False
    groups_by_length: bool = False


class Ladder:
    """The phases of a step, and the method that shares them out. It is a part of the run's state.

    Every rank must make the same calls. If the batch is not cut, nothing is checked.
    """

    def __init__(
        self, objectives: Mapping[str, Objective], subject: Subject, wishes: Wishes, is_cut: bool
    ) -> None:
        self.objectives, self.method = objectives, Method()
        self.subject, self._wishes, self.is_cut = subject, wishes, is_cut
        self._is_settled = False  # whether a check with these conditions has found the method
        self._last_climb = -1

    def check_if_due(self, step: int, has_switched: bool) -> None:
        """Checks if no method is settled, after a switch, and before steps 4, 16, 64 and so on."""
        number = step + 1
        may_change = self.subject.is_steered or self.method.advancing or number >= STEADY_STEPS
        is_due = has_switched or (may_change and is_power_of_four(number))
        if self.is_cut and (not self._is_settled or (is_due and self.method != WHOLE)):
            self.check(step)

    def climb(self, step: int) -> None:
        """Finds another method, after a step that this one did not fit."""
        before, is_again, self._last_climb = self.method, self._last_climb == step, step
        if before.rung is Rung.ACCUMULATE and not is_again:  # the loss may have a new term
            self.check(step)
        if self.method == before:
            self.check(step, Rung(before.rung + 1), "a batch had means over different things")

    def check(self, step: int, lowest: Rung = Rung.ACCUMULATE, reason: str = "") -> None:
        """Sets `method`. Rank 0 does the work, unless each pass is a collective."""
        subject, world = self.subject, self.subject.world
        speaks, found = world.rank == 0 and subject.trains, None
        if speaks and not self._is_settled and step == 0:
            logger.info("Checking how the step can be shared out.")
        with world.monitor.extend_timeout():
            with subject.without_trace():
                if world.rank == 0 or subject.strategy:
                    found = self._search(step, lowest, reason)
            method, reason, is_settled = world.broadcast(found)
        if speaks and is_settled and (method.rung, [*method.modules]) != self._described:
            logger.info("%s", describe(method, reason, step, subject))
        self.method, self._is_settled = method, is_settled

    def forget(self) -> None:
        """Has the next step begin with a new check, from the first rung."""
        self._is_settled = False

    def state_dict(self) -> StateDict:
        if not self._is_settled:
            return {}
        return {"conditions": self._conditions(), "method": self.method.as_state()}

    def load_state_dict(self, state: StateDict) -> None:
        if self.is_cut and state["conditions"] == self._conditions():
            self.method, self._is_settled = Method.from_state(state["method"]), True

    @property
    def _described(self) -> tuple[Rung, list[str]]:
        method = self.method if self._is_settled else Method()
        return method.rung, [*method.modules]

    def _conditions(self) -> list[object]:
        """Returns all that a verdict goes by, beside the user's code."""
        subject = self.subject
        held = bool(subject.norms), subject.norms_see_all, bool(subject.strategy)
        return [subject.micro_batch_size, *held, *self._wishes, [*self.objectives]]

    def _search(self, step: int, lowest: Rung, reason: str) -> tuple[Method, str, bool]:
        """Returns the method, why no lower one will do, and whether any batch could tell."""
        subject, micro = self.subject, self.subject.micro_batch_size
        most = FIRST_SAMPLES if subject.trains and not self._is_settled else LATER_SAMPLES
        size = min(max(micro - 1 | 1, 5), most, 2 * micro, subject.batch_size)
        if size > micro and not subject.strategy:
            try:
                return self._search_on(size, step, lowest, reason)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            size = micro  # which may be all that fits
        return self._search_on(size, step, lowest, reason)

    def _search_on(
        self, size: int, step: int, lowest: Rung, reason: str
    ) -> tuple[Method, str, bool]:
        kept = self.method if self._is_settled else None
        for draw in range(DRAWS):
            with self._trial(max(2 * self.subject.least_rows, size), step, draw) as trial:
                if trial is None:
                    return self._unchecked, "", True
                results = trial.whole.values()
                if all(r.counts.has_loss and math.isfinite(r.measure.loss) for r in results):
                    trial.is_last = draw >= DRAWS // 2
                    with contextlib.suppress(Inconclusive):
                        return *self._best(trial, kept, lowest, reason), True
        if kept and lowest <= kept.rung:
            return kept, reason, True
        # Nothing is known, so this step is taken whole.
        return self._unchecked if self._wishes.allows_inexact else WHOLE, reason, False

    @property
    def _unchecked(self) -> Method:
        """Weights each micro-batch by what its step returns, or else by its samples."""
        weightings = dict.fromkeys(self.objectives, Weighting(By.GIVEN))
        return Method(weightings=weightings, is_checked=False)

    @contextlib.contextmanager
    def _trial(self, size: int, step: int, draw: int) -> Iterator[Trial | None]:
        """Yields a trial that has taken its whole batch, or raises the error of the user's code.

        It yields None for code that takes only a micro-batch, whose plain loop must accumulate.
        """
        subject, micro = self.subject, self.subject.micro_batch_size
        is_first = subject.trains and not self._is_settled
        precise = {name: each.in_full_precision() for name, each in self.objectives.items()}
        # Some code takes only its own precision, or only a full batch.
        ways = [(precise, size), (self.objectives, size), (self.objectives, subject.batch_size)]
        for number, (objectives, count) in enumerate([*ways, (self.objectives, micro)]):
            first = spans_of(count, subject.least_rows)[0].stop
            read = subject.samples.draw(count, step, draw, shorter=first)
            with Trial(subject, objectives, read, count) as trial:
                try:
                    if is_first and number < 2:
                        trial.move_from_initial_weights()
                    trial.take_whole()
                except Exception as error:
                    is_ours = isinstance(error, RayDDPError | PeerLost)
                    lacks_room = is_out_of_memory(error) and not self._wishes.allows_inexact
                    if number == len(ways) or is_ours or lacks_room:
                        raise
                    continue
                yield trial if number < len(ways) else None
                return

    def _best(
        self, trial: Trial, kept: Method | None, lowest: Rung, reason: str
    ) -> tuple[Method, str]:
        wishes, (objective, *_) = self._wishes, self.objectives.values()
        lowest = max(lowest, kept.rung if kept else lowest)
        if wishes.couples_samples:
            lowest, reason = max(lowest, Rung.GATHER), reason or "whole_batch_loss is set"
        can_gather = objective.has_outputs and self.subject.trains
        # One batch shows little of a loss that is the user's own code. Where it is cheap, a
        # higher rung makes sure of all batches.
        prefers_higher = self.subject.trains and not (kept or lowest or any(wishes[1:]))
        prefers_higher &= wishes.couples_samples is None
        if prefers_higher and can_gather and objective.is_users:
            with contextlib.suppress(Differs):
                if self._are_small(trial, next(iter(trial.whole.values())).shapes):
                    return gathers(trial), ""
        first = None
        if lowest is Rung.ACCUMULATE:
            try:
                first = accumulates(trial, kept.weightings if kept else {}, wishes.allows_inexact)
            except Differs as failure:
                reason = str(failure)
                if wishes.allows_inexact:
                    return self._unchecked, ""
        if first:
            return (prefers_higher and self._cheap_split(trial, first)) or first, ""
        if can_gather and lowest <= Rung.GATHER:
            with contextlib.suppress(Differs):
                return gathers(trial), reason
        if kept and kept.rung is Rung.SPLIT:
            with contextlib.suppress(Differs):
                return splits(trial, kept.modules)[0], reason
        return self._split(trial)[0], reason

    def _cheap_split(self, trial: Trial, first: Method) -> Method | None:
        """Returns split calls for a bare step, if little travels and all weights are shared."""
        is_bare = all(
            each.is_step and first.weightings[name].by is not By.GIVEN
            for name, each in self.objectives.items()
        )
        if not (is_bare and self._fits(trial, trial.batch_bytes)):
            return None
        method, shapes = self._split(trial)
        trained = self.subject.trained
        inside = {p for name in method.modules for p in trained.get_submodule(name).parameters()}
        outside = sum(p.numel() for p in trained.parameters() if p not in inside)
        is_shared = outside <= 0.01 * sum(p.numel() for p in inside)
        return method if is_shared and self._are_small(trial, shapes) else None

    def _split(self, trial: Trial) -> tuple[Method, list[tuple[torch.Size, torch.dtype]]]:
        """Returns the method with the most modules that it can split, and what is gathered."""
        wrong: set[Tensor] = set()
        for _ in range(2 if self.subject.trains or not self.subject.strategy else 0):
            try:
                if modules := row_wise_modules(trial, wrong):
                    method, calls = splits(trial, modules)
                    return method, [shape for each in calls for shape in each.gathered]
            except Differs as failure:  # as from a layer whose gradient alone couples the rows
                wrong = {trial.parameters[number] for number in failure.parameters}
            if not wrong or self.subject.strategy:
                break
        return WHOLE, []

    def _are_small(self, trial: Trial, shapes: Sequence[tuple[torch.Size, torch.dtype]]) -> bool:
        """Is false for scores of each token or pixel, which are never gathered unasked."""
        by_sample = all(
            len(shape) <= 2 and shape[:1].numel() <= 4 * trial.size for shape, _ in shapes
        )
        return by_sample and self._fits(
            trial, sum(s.numel() * dtype.itemsize for s, dtype in shapes)
        )

    def _fits(self, trial: Trial, size: int) -> bool:
        limit = min(SMALL_SAMPLE_BYTES, SMALL_BATCH_BYTES / self.subject.batch_size)
        return size / trial.size <= limit


def is_power_of_four(number: int) -> bool:
    return number.bit_count() == 1 and number.bit_length() % 2 == 1
