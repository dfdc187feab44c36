"""Keeps Ray Train going until the coordinator's launch is over, and tells it of the cluster."""

import logging
import time
from collections.abc import Callable

import ray

from ray_ddp.errors import TrainingError
from ray_ddp.events import Event
from ray_ddp.launch.control.client import UNWIND_SECONDS
from ray_ddp.launch.control.coordinator import ACTIVE, Coordinator, State
from ray_ddp.launch.ray import _compat, cluster, local
from ray_ddp.launch.ray.task import WorkerTask
from ray_ddp.launch.ray.trainer import RayTrainRun
from ray_ddp.launch.ray.waiting import WorkerWait

POLL_SECONDS, CLUSTER_POLL_SECONDS = 0.1, 1.0
RETURN_SECONDS = 15 + UNWIND_SECONDS  # for `fit` to end its workers and helpers by itself

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        coordinator: Coordinator,
        emit: Callable[[Event], None],
        task: WorkerTask,
        need: cluster.Resources,
    ) -> None:
        self._coordinator, self._emit = coordinator, emit
        self._task, self._need = task, need
        self._is_local = local.is_running()
        self._wait: WorkerWait | None = None
        self._nodes = cluster.alive_nodes(), set[str]()  # and those being drained
        self._known_nodes: set[str] = set()  # from before the group lost any worker
        _compat.start_node_counter()
        self._ray_train = RayTrainRun(task, need)

    def run(self) -> None:
        """Returns when the launch is over."""
        coordinator, looked_at = self._coordinator, time.monotonic()
        while not coordinator.is_over:
            time.sleep(POLL_SECONDS)
            if self._is_local and (daemon := local.dead_daemon()):
                coordinator.fail(TrainingError(f"Ray's {daemon} process was lost."))
                return
            if coordinator.state in ACTIVE:
                self._wait = None
            if not self._ray_train.is_running:
                self._after_fit()
            elif time.monotonic() - looked_at > CLUSTER_POLL_SECONDS:
                self._look_at_cluster()
                looked_at = time.monotonic()

    def close(self, gently: bool) -> None:
        """Frees the workers. `gently` lets `fit` return, so Ray records it and ends its helpers."""
        if not (self._is_local and local.dead_daemon()):
            # A `fit` that waits for resources would never return.
            will_return = gently and (self._wait is None or self._ray_train.is_placed)
            self._ray_train.close(RETURN_SECONDS if will_return else 0)

    def _after_fit(self) -> None:
        """Calls `fit` again, if it ended through a loss while the launch is not over."""
        coordinator, error = self._coordinator, self._ray_train.error
        if coordinator.is_over:
            return
        logger.debug("fit ended before the launch", exc_info=error)
        if isinstance(error, ray.exceptions.RayActorError):
            coordinator.lose_workers("Ray Train's controller was lost")
        elif error and _compat.is_startup_failure(error):
            coordinator.lose_workers("a worker was lost while it started")
        else:
            coordinator.fail(TrainingError(f"Ray Train failed: {error or 'it ended early'}"))
        if not coordinator.is_over:
            self._ray_train.close(0)
            self._ray_train = RayTrainRun(self._task, self._need)

    def _look_at_cluster(self) -> None:
        coordinator = self._coordinator
        draining = set() if self._is_local else _compat.draining_nodes()
        is_elastic = self._task.config.is_elastic
        if is_elastic and (nodes := (cluster.alive_nodes(), draining)) != self._nodes:
            self._nodes = nodes
            _compat.recount_nodes()
        if coordinator.state is State.WAITING:
            if self._wait is None:
                scales = not self._is_local and cluster.has_autoscaler()
                self._wait = WorkerWait(self._emit, self._task.config, self._need, scales)
            if error := self._wait.check(self._ray_train.is_placed, coordinator.has_trained):
                coordinator.fail(error)
            return
        for worker in coordinator.workers:
            if worker.joined.node in draining:
                coordinator.preempt(f"host {worker.joined.host} is being drained")
        if is_elastic:
            self._grow_again(draining)

    def _grow_again(self, draining: set[str]) -> None:
        """Ray Train's own policy is held back while a group goes on without some of its workers."""
        lost, nodes = self._coordinator.lost_nodes(), cluster.nodes_for(self._need)
        if lost:
            new = (nodes.keys() - self._known_nodes) | (nodes.keys() & lost)
            self._coordinator.grow(
                {node for node in new - draining if cluster.answers(nodes[node])}
            )
        else:
            self._known_nodes = set(nodes)
