"""The process of a rank under Ray, which the fork server makes and an agent gives its orders."""

import contextlib
import faulthandler
import importlib
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection

from ray_ddp.errors import InputError
from ray_ddp.events import Event, Printed
from ray_ddp.launch.capture import end_lines, lines_sent_to, notes_and_warnings_sent_to
from ray_ddp.launch.control.client import CoordinatorClient, report_of
from ray_ddp.launch.control.messages import Join, LostContact
from ray_ddp.launch.ray.task import Order, Site, WorkerTask

# What a rank would import before its first step. None of them starts a thread or a device.
MODULES = (
    "ray_ddp.launch.worker",
    "torch._dynamo",  # every optimizer imports it
    "ray_ddp.script.session",
    "ray_ddp.launch.reuse",
)


def warm_up() -> None:
    for name in MODULES:
        importlib.import_module(name)


def main(channel: Connection) -> None:
    """Serves one attempt, and further ones for as long as the process is as good as new."""
    site, task = channel.recv(), channel.recv()
    clients: list[CoordinatorClient] = []

    def emit(event: Event) -> None:
        clients[-1].emit(event)

    def emit_and_keep(event: Event) -> None:
        """A crash loses the events that are not yet sent, but not Ray's log."""
        if isinstance(event, Printed):
            print(event.text, file=sys.__stderr__, flush=True)
        emit(event)

    # The same streams throughout, since a library's logging handler holds on to them.
    with lines_sent_to(emit), lines_sent_to(emit_and_keep, stderr=True):
        while True:
            _settle(site)
            order = channel.recv()
            clients[:] = [client := _join(site, task, order, channel, is_kept=bool(clients))]
            try:
                with notes_and_warnings_sent_to(emit):
                    _train(site, task, order, client)
            except BaseException as error:
                client.send_report(report_of(error))
            end_lines()
            can_stay = _can_stay(task, client)
            channel.send(stays := client.close().retry and can_stay)
            if not stays:
                return


def _can_stay(task: WorkerTask, client: CoordinatorClient) -> bool:
    """A script may have done anything to its process, and so may Ray and torch's compiler."""
    config = task.config
    has_survived = client.training and isinstance(client.report, LostContact)
    if not has_survived or config.script or config.compile or "ray" in sys.modules:
        return False
    from ray_ddp.launch.reuse import forget_recipe

    client.interrupt = lambda: None  # which holds the attempt's world
    return forget_recipe(config.recipe)


def _settle(site: Site) -> None:
    """Makes this process like its worker."""
    os.environ.clear()
    os.environ.update(site.variables)
    tempfile.tempdir, sys.path = None, list(site.import_path)
    os.chdir(site.directory)
    faulthandler.enable(2, all_threads=False)
    faulthandler.register(signal.SIGTERM, 2, all_threads=False, chain=True)


def _join(
    site: Site, task: WorkerTask, order: Order, channel: Connection, is_kept: bool
) -> CoordinatorClient:
    join = Join(
        order.attempt, order.place.rank, socket.gethostname(), os.getpid(), site.node, is_kept
    )

    def abandon() -> None:
        with contextlib.suppress(OSError):
            channel.send(False)
        os._exit(1)

    return CoordinatorClient(
        task.coordinator,
        join,
        order.place.size,
        task.config.timeout,
        abandon=abandon,
        in_driver=True,
    )


def _train(site: Site, task: WorkerTask, order: Order, client: CoordinatorClient) -> None:
    place, config = order.place, task.config
    os.environ.update(
        RANK=str(place.rank),
        WORLD_SIZE=str(place.size),
        LOCAL_RANK=str(place.local_rank),
        LOCAL_WORLD_SIZE=str(place.local_size),
    )
    with _modules_required():
        task.driver.imitate()

        import numpy as np
        import torch

        from ray_ddp.data.sets import Sets
        from ray_ddp.data.streams.kinds import is_ray_data
        from ray_ddp.launch.preflight import check_storage
        from ray_ddp.launch.spec import LaunchSpec
        from ray_ddp.launch.worker import WorkerEnv, run_worker
        from ray_ddp.packaging.bundle import open_bundle, open_script
        from ray_ddp.store.folder import open_folder
        from ray_ddp.store.lock import guard_by_token
        from ray_ddp.utils.device import accelerator

        # Or else the server's children would all draw alike, which hides an unseeded recipe.
        np.random.seed()
        torch.default_generator.seed()
        # Storage that fails at once is set up wrongly; later it may be away for a while.
        retry_seconds = config.storage_timeout if client.attempt > 1 else 0
        folder = open_folder(task.folder, retry_seconds=retry_seconds)
        if place.local_rank == 0:
            check_storage(folder, task.lock_token)
        guard_by_token(folder, task.lock_token)

    def load() -> LaunchSpec:
        with _modules_required():
            unpack = open_script if config.script else open_bundle
            return LaunchSpec(config, unpack(task.recipe), task.stored_recipe)

    def check_streams(sets: Sets) -> None:
        if any(map(is_ray_data, sets.sources)):  # which the driver cannot always tell
            from ray_ddp.launch.ray.cluster import worker_resources
            from ray_ddp.launch.ray.ray_data import require_room

            workers = place.size * (config.trial.at_once if config.trial else 1)
            require_room(workers, worker_resources(config, task.cpus).get("CPU", 0))

    env = WorkerEnv(
        address=site.address,
        cpus=task.cpus,
        gpu=lambda: torch.device(accelerator().type, site.gpu or 0),
        data_is_ready=task.data_is_ready,
        scratch=task.scratch,
        check_streams=check_streams,
    )
    run_worker(client, config, load, env, folder)


@contextlib.contextmanager
def _modules_required() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"host {socket.gethostname()} has no module {error.name!r}. Install it on every "
            "node, for example in the cluster file's setup_commands."
        ) from None
