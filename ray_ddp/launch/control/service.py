"""Gives a coordinator a port and a clock."""

import time
from collections.abc import Iterable

from ray_ddp.errors import TrainingError
from ray_ddp.launch.control.coordinator import Coordinator
from ray_ddp.launch.control.transport import ControlServer

LONGEST_TICK = 1.0  # time in which this process was itself suspended counts against nobody


class CoordinatorService:
    def __init__(
        self,
        coordinator: Coordinator,
        host: str,
        probes_hosts: bool = False,
        digests: Iterable[str] = (),
    ) -> None:
        self._coordinator, self._ticked_at = coordinator, time.monotonic()
        self._server = ControlServer(host, coordinator, self._tick, probes_hosts, digests)
        self.address = self._server.address

    def wait_for_ranks(self, timeout: float, expected: int = 0) -> None:
        """Waits until all agents and ranks, of which `expected` must come, have left."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            if len(self._coordinator.workers) >= expected and self._coordinator.is_deserted:
                return
            time.sleep(0.01)

    def close(self) -> None:
        """Fails the launch, unless it is over, and ends all connections."""
        self._coordinator.fail(TrainingError("the launcher has left."))
        self._server.close()

    def _tick(self) -> None:
        before, self._ticked_at = self._ticked_at, time.monotonic()
        self._coordinator.tick(min(self._ticked_at - before, LONGEST_TICK))
