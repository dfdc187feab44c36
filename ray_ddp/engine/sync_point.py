"""Sync points, where the ranks pool their metrics and agree on saving and stopping.

They come a few times a second, so that an ordinary step pays for none of that.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

from ray_ddp.distributed.communicator import Communicator
from ray_ddp.engine.cadence import Cadence
from ray_ddp.engine.metrics import Entry
from ray_ddp.engine.step import TrainStep
from ray_ddp.events import StopReason
from ray_ddp.report.diagnosis import StepTimes

TARGET_SECONDS = 0.25
MAX_STEPS_APART = 100
WARM_UP_STEPS = 3  # a launch's first steps, which say nothing about its speed


@dataclass(frozen=True)
class Interval:
    """The steps since the last sync point. All but `seconds` is the same on every rank."""

    steps: range  # each as the number finished after it
    seconds: float  # of training; evaluation is left out
    entries: list[Entry]  # of all ranks
    times: list[StepTimes]  # each rank's totals since the launch began
    seconds_since_save: float  # by rank 0's clock
    is_writing: bool  # whether a save is not yet stored
    was_paused: bool  # as by Ctrl-Z, so that its times say nothing
    stop: StopReason | None


class _Contribution(NamedTuple):
    entries: list[Entry]
    times: StepTimes
    step_seconds: float
    seconds_since_save: float
    is_writing: bool
    was_paused: bool
    stop: StopReason | None


class SyncPoints:
    def __init__(self, communicator: Communicator, cadence: Cadence, train_step: TrainStep) -> None:
        self._communicator, self._cadence, self._train_step = communicator, cadence, train_step
        self._steps_apart, self._steps_taken, self._pauses = 1, 0, 0
        self.last_step, self._last_time = 0, 0.0
        self.next_step = 0  # after which `sync` is due; the same on every rank

    def start_interval(self, step: int) -> None:
        """Call whenever training goes on after something else, with the steps finished."""
        self.last_step, self._last_time = step, time.perf_counter()
        self.next_step = min(step + self._steps_apart, self._cadence.next_action(step))

    def sync(self, step: int, seconds_since_save: float, is_writing: bool) -> Interval:
        """Pools the interval that ends with `step`, and starts the next. It is a collective."""
        steps, started = range(self.last_step + 1, step + 1), self._last_time
        metrics, pauses = self._train_step.metrics, self._pauses
        self._pauses = self._communicator.monitor.pauses
        own = _Contribution(
            entries=metrics.take(),
            times=self._train_step.times(),
            step_seconds=(time.perf_counter() - started) / len(steps),
            seconds_since_save=seconds_since_save,
            is_writing=is_writing,
            was_paused=pauses != self._pauses,
            stop=self._communicator.monitor.stop_request,
        )
        ranks = self._communicator.all_gather_small(own)
        pooled, metrics.pooled = metrics.pooled, []
        self._steps_taken += len(steps)
        if self._steps_taken >= WARM_UP_STEPS:
            fitting = int(TARGET_SECONDS / max(rank.step_seconds for rank in ranks))
            self._steps_apart = max(1, min(fitting, 2 * self._steps_apart, MAX_STEPS_APART))
        self.start_interval(step)
        return Interval(
            steps=steps,
            seconds=self._last_time - started,
            entries=pooled + [entry for rank in ranks for entry in rank.entries],
            times=[rank.times for rank in ranks],
            seconds_since_save=ranks[0].seconds_since_save,
            is_writing=ranks[0].is_writing,
            was_paused=any(rank.was_paused for rank in ranks),
            stop=agreed_stop([rank.stop for rank in ranks]),
        )


def agreed_stop(requests: list[StopReason | None]) -> StopReason | None:
    """Returns the reason on which all ranks act. A signal outranks a preemption."""
    return min(filter(None, requests), key=lambda r: r is StopReason.PREEMPTED, default=None)
