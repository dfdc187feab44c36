"""How fast a launch trains, and where each rank's time goes."""

import dataclasses
import math
import operator
import socket
from typing import NamedTuple

from ray_ddp.engine.metrics import TOKENS, added, means
from ray_ddp.events import StepsTaken
from ray_ddp.loop.epochs import known
from ray_ddp.loop.run import BuiltInCallback, Run
from ray_ddp.loop.sync_point import WARM_UP_STEPS, Interval
from ray_ddp.report.diagnosis import StepTimes, diagnose


class Totals(NamedTuple):
    steps: int
    seconds: float
    own: StepTimes
    total: StepTimes  # of all ranks
    tokens: float = 0.0  # if the model is a causal language model

    def since(self, earlier: "Totals") -> "Totals":
        own = StepTimes(*map(operator.sub, self.own, earlier.own))
        total = StepTimes(*map(operator.sub, self.total, earlier.total))
        steps, seconds = self.steps - earlier.steps, self.seconds - earlier.seconds
        return Totals(steps, seconds, own, total, self.tokens - earlier.tokens)

    def figures(self, ranks: int) -> dict[str, float]:
        """Returns samples a second over all ranks, and the mean rank's milliseconds a step."""
        if not self.steps:
            return {}
        total, to_ms = self.total, 1000 / self.steps / ranks
        return {
            "samples_per_second": total.samples / self.seconds,
            **({"tokens_per_second": self.tokens / self.seconds} if self.tokens else {}),
            "data_ms": total.data * to_ms,
            "compute_ms": total.compute * to_ms,
            "sync_ms": total.sync * to_ms,
        }


class Throughput(BuiltInCallback):
    """Reports progress, logs the speed, and adds it and a diagnosis to the summary."""

    def __init__(
        self, sync_is_auto: bool, data_is_batched: bool, a_sample: float, a_token: float
    ) -> None:
        """A sample or a token takes a GPU so many seconds at its peak rate, or 0 if unknown."""
        self._a_sample, self._a_token = a_sample, a_token
        self._sync_is_auto, self._data_is_batched = sync_is_auto, data_is_batched

    def on_start(self, run: Run) -> None:
        nothing = Totals(0, 0.0, StepTimes(), StepTimes())
        self._now = self._warm = self._logged = nothing
        self._memory: dict[str, float] = {}
        self._compile_seconds = 0.0

    def after_sync(self, run: Run, interval: Interval) -> None:
        before = self._now
        steps, seconds = before.steps + len(interval.steps), before.seconds + interval.seconds
        sums = added({}, interval.entries)
        tokens = before.tokens + sums.get(TOKENS, [0.0])[0]
        self._now = Totals(steps, seconds, interval.own, interval.total, tokens)
        has_compiled = interval.compile_seconds != self._compile_seconds
        self._compile_seconds = interval.compile_seconds
        if steps <= WARM_UP_STEPS:
            self._warm = self._now
        elif interval.was_paused or has_compiled:  # moving a start on leaves the interval out
            self._warm = self._now.since(before.since(self._warm))
            self._logged = self._now.since(before.since(self._logged))
        overall, size = self._overall(), run.world.size
        latest = self._now.since(before).figures(size)
        self._event = StepsTaken(
            step=run.step,
            last_step=known(run.cadence.last_step),
            loss=means(sums).get("loss", math.nan),
            samples_per_second=latest["samples_per_second"],
            step_seconds=overall.seconds / overall.steps,
            tokens_per_second=latest.get("tokens_per_second", 0.0),
        )
        run.records.event(self._event)
        if interval.peak_memory:
            self._memory = {"peak_memory_gb": interval.peak_memory / 1e9}
        if run.cadence.logs(run.step):
            for name, value in self._figures(self._now.since(self._logged), size).items():
                run.log(name, value)
            self._logged = self._now

    def between_syncs(self, run: Run) -> None:
        run.records.event(dataclasses.replace(self._event, step=run.step))

    def on_end(self, run: Run) -> None:
        overall, sync = self._overall(), run.strategy.reducer.name
        run.summary |= self._figures(overall, run.world.size)
        if self._compile_seconds:
            run.summary["compile_seconds"] = self._compile_seconds
        if ranks := run.world.gather((overall.own, socket.gethostname())):
            times, hosts = zip(*ranks, strict=True)
            run.summary["diagnosis"] = diagnose(
                times, hosts, sync, self._sync_is_auto, self._data_is_batched
            )

    def _figures(self, totals: Totals, ranks: int) -> dict[str, float]:
        least = totals.total.samples * self._a_sample + totals.tokens * self._a_token
        share = {"mfu": least / ranks / totals.seconds} if least else {}
        return totals.figures(ranks) | share | self._memory

    def _overall(self) -> Totals:
        """Leaves out the warm-up, unless the launch had no more than that."""
        return self._now.since(self._warm) if self._now.steps > self._warm.steps else self._now


class NoCheckpoints(BuiltInCallback):
    """For runs that only measure speed."""

    def allows_save(self, run: Run) -> bool:
        return False
