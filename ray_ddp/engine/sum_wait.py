"""Under NCCL, holds each update back until its sum has ended well, while that costs little.

Otherwise an update is queued before a rank can know that the sum has failed, and no rank can save.
"""

import time

from ray_ddp.engine.metrics import MetricAccumulator, joined
from ray_ddp.parallel.world import World

MOST_SHARE, FREE_SECONDS = 0.02, 0.25  # of training, and besides that in a launch


class SumWait:
    """The wait lasts while `world.awaits_sums`, which every rank must change at the same step."""

    def __init__(self, world: World) -> None:
        self._world, world.awaits_sums = world, True
        self._exchanging = self._waiting = self._queueing = 0.0  # seconds so far
        self._ended_at: float | None = None
        self._at_restart = 0.0, 0.0  # the seconds of data and of steps by then

    def after_sum(self, metrics: MetricAccumulator) -> None:
        """Returns once the sum has ended on every rank. Their metrics are the proof."""
        began = time.perf_counter()
        self._world.wait_for_device()
        summed = time.perf_counter()
        metrics.pooled += self._world.combine(metrics.take(), joined)
        self._ended_at = time.perf_counter()
        self._waiting += summed - began
        self._exchanging += self._ended_at - summed

    def after_update(self) -> None:
        if self._ended_at is not None:
            self._queueing += time.perf_counter() - self._ended_at
        self._ended_at = None

    def restart(self, data_seconds: float, step_seconds: float) -> None:
        """Leaves out of the cost what came before these totals, such as the warm-up."""
        self._exchanging = self._waiting = self._queueing = 0.0
        self._at_restart = data_seconds, step_seconds

    def costs_too_much(self, data_seconds: float, step_seconds: float) -> bool:
        """Takes this rank's totals.

        The GPU is idle during the exchange. It also waits for the host to queue the update and
        load a batch, which a host that had not waited would have done in that time.
        """
        data, steps = data_seconds - self._at_restart[0], step_seconds - self._at_restart[1]
        lost = self._exchanging + min(self._waiting, self._queueing + data)
        return lost > FREE_SECONDS + MOST_SHARE * steps
