"""Decides which trials go on. All that a scheduler knows is in the record, so a sweep resumes."""

import math
import random

from ray_ddp.sweeps.record import Record, Status, TrialRecord
from ray_ddp.sweeps.settings import SweepSettings
from ray_ddp.sweeps.space import Space

REDUCTION_FACTOR = 3  # ASHA gives a third of the trials three times the length
REPLACED_SHARE = 0.25  # of a population, in each round
AT_WORK, AT_REST = (Status.WAITING, Status.RUNNING), (Status.PAUSED, Status.STOPPED)


class Scheduler:
    """Lets every trial finish."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def goes_on(self, trial: TrialRecord) -> bool:
        """Tells whether a trial that has just been scored trains on, or is paused."""
        return True

    def update(self) -> None:
        """Has paused trials go on, and stops them once none is at work. Call it after changes."""
        self._promote()
        if not self._record.with_status(*AT_WORK):
            for trial in self._record.with_status(Status.PAUSED):
                trial.status = Status.STOPPED

    def _promote(self) -> None:
        for trial in self._record.with_status(*AT_REST):
            trial.wake()


class Asha(Scheduler):
    """Asynchronous successive halving (Li and others, 2020), with rungs counted in evaluations.

    A trial pauses at a rung until it is among the best there. Ray Tune's own variant has to decide
    at once and for good, so it lets poor trials finish only because they came first.
    """

    def __init__(self, record: Record, first_rung: int) -> None:
        super().__init__(record)
        self._first_rung = first_rung

    def goes_on(self, trial: TrialRecord) -> bool:
        rung = self._rung_of(trial)
        return rung != len(trial.scores) or trial.name in self._best_at(rung)

    def _promote(self) -> None:
        resting = self._record.with_status(*AT_REST)
        for rung in sorted(set(map(self._rung_of, resting))):
            best = self._best_at(rung) if rung else set()
            for trial in resting:
                if self._rung_of(trial) == rung and (trial.name in best or not rung):
                    trial.wake()

    def _rung_of(self, trial: TrialRecord) -> int:
        """Returns the highest that the trial has reached, or 0."""
        rung, higher = 0, self._first_rung
        while higher <= len(trial.scores):
            rung, higher = higher, higher * REDUCTION_FACTOR
        return rung

    def _best_at(self, rung: int) -> set[str]:
        record = self._record
        there = [trial for trial in record.trials if len(trial.scores) >= rung]
        # The share is rounded up once no more can come, so that some trial finishes.
        more_come = any(len(trial.scores) < rung for trial in record.with_status(*AT_WORK))
        count = (math.floor if more_come else math.ceil)(len(there) / REDUCTION_FACTOR)
        sound = [t for t in there if record.is_sound(t) and t.scores[rung - 1] is not None]
        sound.sort(key=lambda trial: record.gain(trial.scores[rung - 1]), reverse=True)
        return {trial.name for trial in sound[:count]}


class PopulationBased(Scheduler):
    """Trains all trials equally far, and then replaces the worst by forks of the best.

    Ray Tune's own gives a trial new settings, whereas a run keeps those that it began with.
    """

    def __init__(self, record: Record, interval: int, space: Space, seed: int) -> None:
        super().__init__(record)
        self._interval, self._space, self._seed = interval, space, seed

    def goes_on(self, trial: TrialRecord) -> bool:
        return len(trial.steps) < (self._record.rounds + 1) * self._interval

    def _promote(self) -> None:
        record = self._record
        paused = record.with_status(Status.PAUSED)
        sound = [trial for trial in paused if trial.scores[-1] is not None]
        if record.with_status(*AT_WORK) or not sound:
            return
        sound.sort(key=lambda trial: record.gain(trial.scores[-1]), reverse=True)
        size = sum(trial.parent is None for trial in record.trials)
        size -= len(record.with_status(Status.FINISHED))
        share = math.ceil(REPLACED_SHARE * size)
        kept = sound[: max(1, size - share)]
        for trial in paused:
            trial.status = Status.STOPPED
        for trial in kept:
            trial.wake()
        record.rounds += 1
        chance = random.Random(f"{self._seed}/{record.rounds}")
        for _ in range(size - len(kept)):  # also in place of those that have diverged or failed
            parent = chance.choice(kept[:share])
            fork = record.add(self._space.perturb(parent.values, chance))
            fork.ancestors, fork.steps = [parent.name, *parent.ancestors], list(parent.steps)


def build_scheduler(settings: SweepSettings, record: Record, space: Space, seed: int) -> Scheduler:
    if settings.scheduler == "pbt":
        return PopulationBased(record, settings.decide_after, space, seed)
    if settings.scheduler == "asha":
        return Asha(record, settings.decide_after)
    return Scheduler(record)
