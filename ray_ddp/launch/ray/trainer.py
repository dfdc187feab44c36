"""TorchTrainer, with its controller run in the driver and steered by the supervisor.

Ray Train places, restarts and resizes the workers. The supervisor tells it when: it can tell a
lost worker from a bug, and can have the ranks save before a resize. Running the controller here
also saves starting five helper actors. This file extends Ray's internals, hence the exact pin.
"""

import asyncio
import time
from typing import Any
from unittest import mock

import ray
from ray._private import auto_init_hook
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks import AcceleratorSetupCallback
from ray.train.v2._internal.exceptions import (
    WorkerGroupStartupFailedError,
    WorkerGroupStartupTimeoutError,
)
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.controller.state import ResizingState
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import (
    ElasticScalingPolicy,
    FixedScalingPolicy,
    NoopDecision,
)
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2.api.exceptions import TrainingFailedError

from ray_ddp.errors import InputError, TrainingError
from ray_ddp.launch.ray import cluster
from ray_ddp.launch.ray.local import environment
from ray_ddp.launch.ray.worker import Assignment, OwnProcessGroup
from ray_ddp.launch.supervisor import Supervisor

CONTROLLER_VARIABLES = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_CONTROLLER_STRUCTURED_LOGGING": "0",  # it would take over the root logger
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # Steering watches for drains
}
DRAIN_POLL_SECONDS = 1.0
RESIZE_SECONDS = 10.0
ELASTIC_PLACEMENT_SECONDS = 10.0  # a node counted a moment ago may be gone; then count again


class _Interrupted(TrainingFailedError):
    """The supervisor has ended the attempt."""


class Steering(ControllerCallback, WorkerGroupCallback, FailurePolicy):
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.placed = False  # the workers have their resources
        self._nodes: dict[str, str] = {}  # id -> host
        self._drains_seen_at = 0.0

    def before_init_train_context(self, workers: list) -> dict[str, list]:
        return {"dataset_shard_provider": [None] * len(workers)}

    def after_worker_group_start(self, worker_group: WorkerGroup) -> None:
        workers = worker_group.get_workers()
        self._nodes = {worker.metadata.node_id: worker.metadata.hostname for worker in workers}
        self.supervisor.begin(len(workers))

    def after_worker_group_poll_status(self, worker_group_status: Any) -> None:
        supervisor = self.supervisor
        for rank, error in worker_group_status.errors.items():
            if isinstance(error, InputError):
                supervisor.fail(error)
            member = supervisor.attempt.members.get(rank, f"rank {rank}")
            supervisor.lose(f"{member} was lost")
        if time.monotonic() - self._drains_seen_at > DRAIN_POLL_SECONDS:
            self._drains_seen_at = time.monotonic()
            for node in cluster.draining_nodes() & self._nodes.keys():
                supervisor.hand_over(f"host {self._nodes[node]} is being drained")
        if worker_group_status.finished:
            supervisor.lose("the workers ended early")
        if supervisor.over or supervisor.attempt.ended:
            raise _Interrupted

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        """Ray would end the workers without notice. They save first, so that no step is lost."""
        if isinstance(current_state, ResizingState):
            workers = current_state.scaling_decision.num_workers
            self.supervisor.hand_over(f"the cluster now has room for {workers}")
            while not (self.supervisor.attempt.ended or self.supervisor.over):
                time.sleep(0.05)

    def before_worker_group_start(self, worker_group_context: Any) -> None:
        if self.supervisor.over:
            raise _Interrupted

    def after_worker_group_shutdown(self, worker_group_context: Any) -> None:
        self.placed = False

    def make_decision(self, training_failed_error: TrainingFailedError) -> FailureDecision:
        cause = getattr(training_failed_error, "controller_failure", training_failed_error)
        if isinstance(cause, WorkerGroupStartupFailedError):
            self.placed = False
            self.supervisor.count_failure("a worker was lost while it started")
        elif not isinstance(cause, _Interrupted | WorkerGroupStartupTimeoutError):
            self.supervisor.fail(TrainingError(f"Ray Train failed: {cause}"))
        return FailureDecision.RAISE if self.supervisor.over else FailureDecision.RETRY


class _Fixed(FixedScalingPolicy):
    """The waiting placement group is request enough for an autoscaler: no coordinator actor."""

    def _send_resource_request(self) -> None:
        pass

    _maybe_send_resource_request = _cancel_resource_request = _send_resource_request


class _Elastic(ElasticScalingPolicy):
    supervisor: Supervisor

    def _get_reserved_resources(self) -> dict | None:
        """Counted afresh. Ray's own count is up to 20 s old, and includes draining nodes."""
        call = self._autoscaling_coordinator.get_reserved_resources
        try:
            reserved = ray.get(call.remote(self._requester_id, recompute=True), timeout=5)
        except ray.exceptions.RayError:
            return None
        leaving = cluster.draining_nodes()
        return {node: held for node, held in reserved.items() if node not in leaving}

    def make_decision_for_non_running_worker_group(self) -> Any:
        if self.supervisor.over:
            raise _Interrupted
        return super().make_decision_for_non_running_worker_group()

    def make_decision_for_running_worker_group(
        self, worker_group_state: Any, worker_group_status: Any
    ) -> Any:
        """Only growth, and only while training: a drain or a loss ends the attempt by itself."""
        decision = super().make_decision_for_running_worker_group(
            worker_group_state, worker_group_status
        )
        grows = getattr(decision, "num_workers", 0) > worker_group_state.num_workers
        return decision if grows and self.supervisor.attempt.training else NoopDecision()


class _Workers(WorkerGroup):
    @property
    def _steering(self) -> Steering:
        return next(callback for callback in self._callbacks if isinstance(callback, Steering))

    def _create_placement_group(self, scaling_config: Any, worker_group_context: Any) -> Any:
        """Waits here, where a stop can end the wait."""
        handle = super()._create_placement_group(scaling_config, worker_group_context)
        deadline = time.monotonic() + ELASTIC_PLACEMENT_SECONDS
        while not handle.wait(1):
            recount = scaling_config.elasticity_enabled and time.monotonic() > deadline
            if recount or self._steering.supervisor.over:
                handle.shutdown()
                raise WorkerGroupStartupTimeoutError(worker_group_context.num_workers)
        self._steering.placed = True
        return handle

    def _init_train_context_on_workers(
        self, workers: list, sync_actor: Any, train_context_args: dict[str, list]
    ) -> None:
        """Ray's own version insists that the controller be an actor."""
        calls = [
            worker.actor.init_train_context.remote(
                train_run_context=self._train_run_context,
                distributed_context=worker.distributed_context,
                synchronization_actor=sync_actor,
                storage_context=self._storage_context,
                worker_callbacks=self._worker_callbacks_to_propagate,
                controller_actor=None,
                **{name: values[rank] for name, values in train_context_args.items()},
            )
            for rank, worker in enumerate(workers)
        ]
        ray.get(calls)


class _Controller(TrainController):
    worker_group_cls = _Workers


class SupervisedTrainer(TorchTrainer):
    def __init__(
        self, assignment: Assignment, need: dict[str, float], steering: Steering, scratch: str
    ) -> None:
        least, most = assignment.config.workers
        scaling = ScalingConfig(
            num_workers=most if least == most else (least, most),
            use_gpu=assignment.config.use_gpu,
            resources_per_worker=need,
            elastic_resize_monitor_interval_s=RESIZE_SECONDS,
        )
        self.steering = steering
        super().__init__(
            lambda: assignment.run(),
            torch_config=OwnProcessGroup(),
            scaling_config=scaling,
            # Ray Train gets no checkpoints, so it has nothing of its own to resume or trip over.
            run_config=RunConfig(name="launch", storage_path=scratch),
        )

    def run(self) -> None:
        """For a thread. The outcome is the supervisor's to tell."""
        # Should this thread outlive ray.shutdown(), its next call must not start a new Ray.
        with mock.patch.object(auto_init_hook, "enable_auto_connect", False):
            try:
                self.fit()
            except Exception as error:
                self.steering.supervisor.fail(TrainingError(f"Ray Train failed: {error}"))

    def _create_default_callbacks(self) -> list:
        return [AcceleratorSetupCallback(self.backend_config, self.scaling_config), self.steering]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        scaling: Any = _Fixed(self.scaling_config)
        if self.scaling_config.elasticity_enabled:
            scaling = _Elastic(self.scaling_config)
            scaling.supervisor = self.steering.supervisor
        chosen = {"scaling_policy": scaling, "failure_policy": self.steering}
        with environment(CONTROLLER_VARIABLES):
            controller = _Controller(**arguments | chosen)
        asyncio.run(controller.run())
        return controller.get_result()
