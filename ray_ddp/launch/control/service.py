"""Gives a coordinator a port and a clock."""

import threading
import time
from collections.abc import Iterable

from ray_ddp.errors import TrainingError
from ray_ddp.launch.control.coordinator import Coordinator
from ray_ddp.launch.control.transport import ControlServer

TICK_SECONDS = 0.1
LONGEST_TICK = 1.0  # time in which this process was itself suspended counts against nobody


class CoordinatorService:
    def __init__(
        self,
        coordinator: Coordinator,
        host: str,
        probes_hosts: bool = False,
        digests: Iterable[str] = (),
    ) -> None:
        self._coordinator = coordinator
        self._server = ControlServer(host, coordinator, probes_hosts, digests)
        self.address = self._server.address
        threading.Thread(target=self._keep_time, name="coordinator", daemon=True).start()

    def wait_for_ranks(self, timeout: float, expected: int = 0) -> None:
        """Waits until all ranks, and at least `expected`, have heard the verdict and left."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            workers = self._coordinator.workers
            if len(workers) >= expected and not any(worker.connected for worker in workers):
                return
            time.sleep(0.01)

    def close(self) -> None:
        """Fails the launch, unless it is over, and takes no more connections."""
        self._coordinator.fail(TrainingError("the launcher has left."))
        self._server.close()

    def _keep_time(self) -> None:
        before = time.monotonic()
        while not self._coordinator.is_over:
            time.sleep(TICK_SECONDS)
            now = time.monotonic()
            self._coordinator.tick(min(now - before, LONGEST_TICK))
            before = now
