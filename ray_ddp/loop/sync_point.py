"""Sync points, where the ranks pool their metrics and agree on saving and stopping.

They come a few times a second, so that an ordinary step pays for none of that. Pooling waits for
a GPU, so there it is left to the steps that log or save, and the others only ask whether to stop.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

from ray_ddp.checkpoint.clock import Due
from ray_ddp.engine.engine import Engine
from ray_ddp.engine.metrics import Entry, joined
from ray_ddp.events import StopReason
from ray_ddp.loop.cadence import Cadence
from ray_ddp.parallel.world import World
from ray_ddp.report.diagnosis import StepTimes
from ray_ddp.utils.device import accelerator, is_gpu

TARGET_SECONDS = 0.25
MAX_STEPS_APART = 100
WARM_UP_STEPS = 3  # a launch's first steps, which say nothing about its speed


@dataclass(frozen=True)
class Interval:
    """The steps since the last sync point. Only `seconds` and `own` differ between the ranks."""

    steps: range  # each as the number finished after it
    seconds: float  # of training; evaluation is left out
    entries: list[Entry]  # of all ranks
    own: StepTimes  # this rank's totals since the launch began
    total: StepTimes  # and the sum of all ranks'
    save: Due  # by rank 0's clock
    is_writing: bool  # whether a save is not yet stored
    was_paused: bool  # as by Ctrl-Z, so that its times say nothing
    stop: StopReason | None
    peak_memory: int = 0  # bytes, of the GPU that has needed most since the launch began
    compile_seconds: float = 0.0  # of the mean rank, since the launch began


class _Contribution(NamedTuple):
    """What one rank, or several together, bring to a sync point."""

    entries: list[Entry]
    times: StepTimes
    step_seconds: float
    save: Due
    is_writing: bool
    was_paused: bool
    stop: StopReason | None
    peak_memory: int
    compile_seconds: float
    waits_too_long: bool


def _merged(parts: list[_Contribution]) -> _Contribution:
    return _Contribution(
        entries=joined([each.entries for each in parts]),
        times=StepTimes(*map(sum, zip(*(each.times for each in parts), strict=True))),
        step_seconds=max(each.step_seconds for each in parts),
        save=parts[0].save,
        is_writing=parts[0].is_writing,
        was_paused=any(each.was_paused for each in parts),
        stop=agreed_stop([each.stop for each in parts]),
        peak_memory=max(each.peak_memory for each in parts),
        compile_seconds=sum(each.compile_seconds for each in parts),
        waits_too_long=any(each.waits_too_long for each in parts),
    )


def _highest(parts: list[tuple[bool, float]]) -> tuple[bool, float]:
    return any(flag for flag, _ in parts), max(number for _, number in parts)


class SyncPoints:
    def __init__(self, world: World, cadence: Cadence, engine: Engine) -> None:
        self._world, self._cadence, self._engine = world, cadence, engine
        self._steps_apart, self._steps_taken, self._pauses = 1, 0, 0
        self.last_step, self._last_time = 0, 0.0
        self._on_gpu = is_gpu(world.device)
        self._planned_step, self._revision = 0, 0

    @property
    def next_step(self) -> int:
        """The step after which `sync` is due. It is the same on every rank."""
        if self._revision != self._cadence.epochs_at.revision:  # an epoch's end has moved since
            self._revision = self._cadence.epochs_at.revision
            self._planned_step = min(self._planned_step, self._cadence.next_action(self.last_step))
        return self._planned_step

    def start_interval(self, step: int) -> None:
        """Call whenever training goes on after something else, with the steps finished."""
        self.last_step, self._last_time = step, time.perf_counter()
        self._plan_next(step)

    def can_put_off(self, step: int, save: Due) -> bool:
        """Tells whether the `sync` that is due can wait. It is a collective of the hosts alone."""
        is_warm = self._steps_taken >= WARM_UP_STEPS
        if not (self._on_gpu and is_warm) or step >= self._cadence.next_action(self.last_step):
            return False
        pace = (time.perf_counter() - self._last_time) / (step - self.last_step)
        is_needed = bool(self._world.monitor.stop_request or (save and self._world.rank == 0))
        is_needed_anywhere, slowest = self._world.combine((is_needed, pace), _highest)
        if is_needed_anywhere or self._cadence.saves(step):
            return False
        self._follow_pace(slowest)
        self._plan_next(step)
        return True

    def sync(self, step: int, save: Due, is_writing: bool) -> Interval:
        """Pools the interval that ends with `step`, and starts the next. It is a collective."""
        steps, started = range(self.last_step + 1, step + 1), self._last_time
        metrics, pauses = self._engine.metrics, self._pauses
        self._pauses = self._world.monitor.pauses
        entries, times = metrics.take(), self._engine.times()
        own = _Contribution(
            entries=entries,
            times=times,
            step_seconds=(time.perf_counter() - started) / len(steps),
            save=save,
            is_writing=is_writing,
            was_paused=pauses != self._pauses,
            stop=self._world.monitor.stop_request,
            peak_memory=accelerator().peak_memory(self._world.device) if self._on_gpu else 0,
            compile_seconds=self._engine.compile_clock.seconds,
            waits_too_long=self._waits_too_long(times),
        )
        ranks = self._world.combine(own, _merged)
        pooled, metrics.pooled = metrics.pooled, []
        self._steps_taken += len(steps)
        if self._steps_taken >= WARM_UP_STEPS:
            self._follow_pace(ranks.step_seconds)
        if ranks.waits_too_long:
            self._world.awaits_sums = False
        self.start_interval(step)
        return Interval(
            steps=steps,
            seconds=self._last_time - started,
            entries=pooled + ranks.entries,
            own=times,
            total=ranks.times,
            save=ranks.save,
            is_writing=ranks.is_writing,
            was_paused=ranks.was_paused,
            stop=ranks.stop,
            peak_memory=ranks.peak_memory,
            compile_seconds=ranks.compile_seconds / self._world.size,
        )

    def _waits_too_long(self, times: StepTimes) -> bool:
        if not (self._world.awaits_sums and (wait := self._engine.sum_wait)):
            return False
        seconds = times.data, times.data + times.compute + times.sync
        if self._steps_taken < WARM_UP_STEPS:
            wait.restart(*seconds)
        return wait.costs_too_much(*seconds)

    def _follow_pace(self, step_seconds: float) -> None:
        fitting = int(TARGET_SECONDS / step_seconds)
        self._steps_apart = max(1, min(fitting, 2 * self._steps_apart, MAX_STEPS_APART))

    def _plan_next(self, step: int) -> None:
        self._planned_step = min(step + self._steps_apart, self._cadence.next_action(step))


def agreed_stop(requests: list[StopReason | None]) -> StopReason | None:
    """Returns the reason on which all ranks act. A signal outranks a preemption."""
    return min(filter(None, requests), key=lambda r: r is StopReason.PREEMPTED, default=None)
