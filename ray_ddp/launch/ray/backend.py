"""The hooks that run in Ray Train's controller, and tell the coordinator what Ray does.

The controller is an actor of its own, and starts faster because this module loads no torch.
"""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from typing import Protocol

from ray.train import UserCallback
from ray.train.backend import Backend, BackendConfig

from ray_ddp.errors import RayDDPError
from ray_ddp.launch.control.messages import (
    Failure,
    Reply,
    Request,
    Verdict,
    WorkersEnding,
    WorkersFailed,
    WorkersStarted,
)
from ray_ddp.launch.control.transport import Address, Connection
from ray_ddp.launch.ray import _compat

GROUP_VARIABLE = "RAY_DDP_GROUP"  # in the controller and in each worker
POLL_SECONDS = 0.1


class LaunchOver(Exception):
    """Ends `fit`: Ray Train does not retry after an exception in a hook."""


class WorkerGroup(Protocol):
    def __len__(self) -> int: ...
    def execute(self, function: object, /, *arguments: object) -> object: ...


@dataclass
class CoordinatedConfig(BackendConfig):
    """Takes the place of TorchConfig: the ranks make their process group after the preflight."""

    coordinator: Address
    is_elastic: bool
    backend: str = "ray_ddp"  # or TorchTrainer would choose one

    @property
    def backend_cls(self) -> type[Backend]:
        return CoordinatedBackend


class CoordinatedBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs

    def on_start(self, worker_group: WorkerGroup, backend_config: CoordinatedConfig) -> None:
        """Begins a group, and its first attempt."""
        reply = _ask(backend_config.coordinator, WorkersStarted(len(worker_group)))
        if reply.verdict:
            raise LaunchOver
        _set_group(reply.attempt)
        worker_group.execute(_set_group, reply.attempt)

    def on_shutdown(self, worker_group: WorkerGroup, backend_config: CoordinatedConfig) -> None:
        """Holds Ray back until the group's work is over, so that the ranks can save first."""
        ending = WorkersEnding(current_group())
        reply = _wait_for_verdict(backend_config.coordinator, ending)
        # Ray itself takes another 20 s or more to give up on a silent host.
        _compat.give_up_on(worker_group, [agent.worker for agent in reply.vanished])
        if reply.verdict == Verdict(retry=True) and backend_config.is_elastic:
            _compat.recount_nodes()


@dataclass
class FailureReporter(UserCallback):
    coordinator: Address
    is_elastic: bool

    def after_exception(self, run_context: object, worker_exceptions: dict[int, Exception]) -> None:
        """Holds Ray back while the other workers go on, and lets it restart them if need be."""
        known = [error for error in worker_exceptions.values() if isinstance(error, RayDDPError)]
        failure = Failure.of(known[0]) if known else None
        failed = WorkersFailed(current_group(), sorted(worker_exceptions), failure)
        reply = _wait_for_verdict(self.coordinator, failed)
        if reply.verdict != Verdict(retry=True):
            raise LaunchOver
        if reply.vanished and self.is_elastic:  # now, since Ray sizes the next attempt at once
            _compat.recount_nodes(without=[agent.node for agent in reply.vanished])


def current_group() -> int:
    return int(os.environ[GROUP_VARIABLE])


def _set_group(number: int) -> None:
    os.environ[GROUP_VARIABLE] = str(number)


def _wait_for_verdict(address: Address, request: Request) -> Reply:
    while not (reply := _ask(address, request)).verdict:
        time.sleep(POLL_SECONDS)
    return reply


def _ask(address: Address, request: Request) -> Reply:
    try:
        with contextlib.closing(Connection(address)) as connection:
            return connection.ask(request)
    except OSError:  # the driver has left
        return Reply(0, verdict=Verdict())
