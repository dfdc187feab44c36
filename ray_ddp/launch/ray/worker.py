"""The function that Ray Train runs on each worker."""

import atexit
import contextlib
import faulthandler
import os
import signal
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import ray
import ray.train

from ray_ddp.config import ResolvedConfig
from ray_ddp.errors import InputError
from ray_ddp.events import Event, Printed
from ray_ddp.launch.capture import lines_sent_to, notes_and_warnings_sent_to
from ray_ddp.launch.control.client import CoordinatorClient, report_of
from ray_ddp.launch.control.messages import Join
from ray_ddp.launch.control.transport import Address
from ray_ddp.launch.ray.backend import current_attempt
from ray_ddp.launch.ray.driver_process import DriverProcess
from ray_ddp.launch.ray.scheduling import leave_batch_policy
from ray_ddp.utils.imports import collector_paused


class RestartWorkers(Exception):
    """Asks Ray Train for a new set of workers."""


@dataclass(frozen=True, kw_only=True)
class WorkerTask:
    """A launch as it travels to the workers. Unpickling it loads neither torch nor the recipe."""

    config: ResolvedConfig
    recipe: bytes
    stored_recipe: bytes
    folder: str
    lock_token: str
    coordinator: Address
    cpus: float
    data_is_ready: bool
    scratch: str
    driver: DriverProcess

    def run(self) -> None:
        """Returns if the launch is over, and raises RestartWorkers if it is to go on."""
        faulthandler.enable(sys.__stderr__ or 2, all_threads=False)
        # Ray's own handler exits without a word.
        faulthandler.register(signal.SIGTERM, sys.__stderr__ or 2, all_threads=False, chain=True)
        leave_batch_policy()
        client = self._join()

        def emit_and_keep(event: Event) -> None:
            """A crash loses the events that are not yet sent, but not Ray's log."""
            if isinstance(event, Printed):
                print(event.text, file=sys.__stderr__, flush=True)
            client.emit(event)

        with (
            lines_sent_to(client.emit),
            lines_sent_to(emit_and_keep, stderr=True),
            notes_and_warnings_sent_to(client.emit),
        ):
            # A SIGTERM ends the main thread, and training would go on while torch is taken apart.
            leave_at_once = atexit.register(lambda: os._exit(1))
            try:
                self._train(client)
            except BaseException as error:
                client.send_report(report_of(error))
            atexit.unregister(leave_at_once)
        if client.close().retry or client.unreachable:
            raise RestartWorkers

    def _join(self) -> CoordinatorClient:
        join = Join(
            attempt=current_attempt(),
            rank=ray.train.get_context().get_world_rank(),
            host=socket.gethostname(),
            pid=os.getpid(),
            node=ray.get_runtime_context().get_node_id(),
            stderr=os.path.realpath("/dev/stderr"),
        )
        try:
            return CoordinatorClient(
                self.coordinator,
                join,
                self.config.timeout,
                abandon=lambda: os._exit(1),
                in_driver=True,
            )
        except OSError as error:
            raise InputError(
                f"host {join.host} cannot reach the driver at {self.coordinator.host} "
                f"({error.strerror or error}). Allow TCP on all ports between the nodes."
            ) from None

    def _train(self, client: CoordinatorClient) -> None:
        context = ray.train.get_context()
        os.environ.update(
            RANK=str(context.get_world_rank()),
            WORLD_SIZE=str(context.get_world_size()),
            LOCAL_RANK=str(context.get_local_rank()),
            LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
        )
        with _modules_required():
            with collector_paused(for_good=True):
                self.driver.imitate()

                import torch._dynamo  # every optimizer imports it
                from ray.train.torch import get_device

                from ray_ddp.data.sets import Sets
                from ray_ddp.data.streams.kinds import is_ray_data
                from ray_ddp.launch.preflight import check_storage
                from ray_ddp.launch.ray.cluster import worker_resources
                from ray_ddp.launch.ray.ray_data import require_room
                from ray_ddp.launch.spec import LaunchSpec
                from ray_ddp.launch.worker import WorkerEnv, run_worker
                from ray_ddp.packaging.bundle import open_bundle, open_script
                from ray_ddp.store.folder import open_folder
                from ray_ddp.store.lock import guard_by_token
                from ray_ddp.utils.device import accelerator

            # Storage that fails at once is set up wrongly; later it may be away for a while.
            retry_seconds = self.config.storage_timeout if client.attempt > 1 else 0
            folder = open_folder(self.folder, retry_seconds=retry_seconds)
            if context.get_local_rank() == 0:
                check_storage(folder, self.lock_token)
            guard_by_token(folder, self.lock_token)

        def load() -> LaunchSpec:
            with _modules_required():
                unpack = open_script if self.config.script else open_bundle
                return LaunchSpec(self.config, unpack(self.recipe), self.stored_recipe)

        def check_streams(sets: Sets) -> None:
            if any(map(is_ray_data, sets.sources)):  # which the driver cannot always tell
                reserved = worker_resources(self.config, self.cpus)["CPU"]
                require_room(context.get_world_size(), reserved)

        env = WorkerEnv(
            address=ray.util.get_node_ip_address(),
            cpus=self.cpus,
            gpu=lambda: torch.device(accelerator().type, get_device().index),
            data_is_ready=self.data_is_ready,
            scratch=self.scratch,
            check_streams=check_streams,
        )
        run_worker(client, self.config, load, env, folder)


@contextlib.contextmanager
def _modules_required() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"host {socket.gethostname()} has no module {error.name!r}. Install it on every "
            "node, for example in the cluster file's setup_commands."
        ) from None
