"""One call of the stock `TorchTrainer.fit()`, on a thread, which the driver can cut short.

Ray Train places, restarts and resizes the workers. The coordinator steers it through them: an agent
that raises asks for a restart, and agents that all return end the launch. The user's
RAY_TRAIN_ENABLE_STATE_TRACKING=1 turns on its view in a cluster's dashboard.
"""

import contextlib
import threading
import time

import ray
from ray.actor import ActorHandle
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from ray_ddp.config import Config
from ray_ddp.launch.control.detector import SETUP_SILENCE
from ray_ddp.launch.environment import environment
from ray_ddp.launch.ray import _compat
from ray_ddp.launch.ray.agent import run_agent
from ray_ddp.launch.ray.backend import CoordinatedConfig, FailureReporter
from ray_ddp.launch.ray.cluster import Resources
from ray_ddp.launch.ray.task import WorkerTask

RESIZE_SECONDS = 10.0
ELASTIC_PLACEMENT_SECONDS = 5  # a node counted a moment ago may be gone; then count again
FIXED_PLACEMENT_SECONDS = 1_000_000  # the driver has a limit of its own
JOIN_SECONDS = 5.0


class RayTrainRun:
    """Starts `fit` at once. Call `close` when done with it."""

    def __init__(self, task: WorkerTask, need: Resources) -> None:
        self.error: Exception | None = None  # what `fit` raised
        self._controller: ActorHandle | None = None
        self._thread = threading.Thread(
            target=self._fit, args=(_trainer(task, need),), name="ray-train", daemon=True
        )
        with environment(_variables(task.config)):  # `fit` hands them to its controller
            self._thread.start()
            while self._controller is None and self.is_running:
                time.sleep(0.005)
                self._controller = _compat.controller_in(self._thread)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_placed(self) -> bool:
        """Whether the workers have their resources."""
        return self._controller is not None and _compat.is_placed(self._controller)

    def close(self, timeout: float) -> None:
        """Gives `fit` that long to return, then ends it. Its workers and resources are freed."""
        self._thread.join(timeout)
        if self._controller is not None:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.kill(self._controller)
                self._thread.join(JOIN_SECONDS)
                _compat.release_orphaned_resources()

    def _fit(self, trainer: TorchTrainer) -> None:
        try:
            trainer.fit()
        except Exception as error:
            self.error = error


def _trainer(task: WorkerTask, need: Resources) -> TorchTrainer:
    config, is_elastic = task.config, task.config.is_elastic
    return TorchTrainer(
        lambda: run_agent(task),
        torch_config=CoordinatedConfig(task.coordinator, is_elastic),
        scaling_config=ScalingConfig(
            num_workers=config.workers if is_elastic else config.workers[0],
            use_gpu=config.use_gpu,
            resources_per_worker={"CPU": 0, **need},
            elastic_resize_monitor_interval_s=RESIZE_SECONDS,
        ),
        run_config=RunConfig(
            # Ray Train gets no checkpoints, so it has nothing of its own to resume or trip over.
            name=config.name,
            storage_path=task.scratch,
            # The coordinator applies --max-failures, since growing and draining must not count.
            failure_config=FailureConfig(
                max_failures=-1, controller_failure_limit=-1 if is_elastic else 0
            ),
            callbacks=[FailureReporter(task.coordinator, is_elastic)],
        ),
    )


def _variables(config: Config) -> dict[str, str]:
    placement = ELASTIC_PLACEMENT_SECONDS if config.is_elastic else FIXED_PLACEMENT_SECONDS
    # After the coordinator's own limit. It is what ends a group whose hosts are frozen.
    silence = max(config.timeout, SETUP_SILENCE) + JOIN_SECONDS
    return {
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
        "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": str(silence),
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(placement),
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches for drains, on every Ray
        # The recipe's `print` and `logging` work as they do in its own process.
        "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
        "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
    }
