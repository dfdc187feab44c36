"""The fork server that the workers of a local Ray share. This module imports no torch."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

from ray_ddp.config import Config
from ray_ddp.launch import machine
from ray_ddp.launch.fork_server import fork_server

RANK_MODULE = "ray_ddp.launch.ray.rank"
_address = contextvars.ContextVar[str | None]("fork server", default=None)


@contextlib.contextmanager
def shared_fork_server(config: Config) -> Iterator[str]:
    """Yields its address. A block inside another gets the same server."""
    if address := _address.get():
        yield address
        return
    cpus = config.cpus_per_worker or machine.usable_cores() / config.workers[1]
    threads = {"OMP_NUM_THREADS": str(machine.threads_for(cpus))}  # as Ray gives its workers
    with fork_server(RANK_MODULE, threads | os.environ, quiet=True) as address:
        token = _address.set(address)
        try:
            yield address
        finally:
            _address.reset(token)


def warming_up(config: Config) -> contextlib.AbstractContextManager[object]:
    """Starts the server if the launch will be on a local Ray, so that it imports while we do."""
    is_local = config.chosen_launcher == "ray" and not config.cluster_address
    return shared_fork_server(config) if is_local else contextlib.nullcontext()
