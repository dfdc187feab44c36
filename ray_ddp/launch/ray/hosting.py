"""Starts or joins Ray for `evaluate` and `predict`, and finds what each of their workers gets."""

import contextlib
import logging
from collections.abc import Iterator

from ray_ddp.config import Config
from ray_ddp.launch import machine
from ray_ddp.launch.gpu import require_gpus
from ray_ddp.launch.ray import _compat, local
from ray_ddp.launch.ray.ray_data import require_room


@contextlib.contextmanager
def joined(address: str | None) -> Iterator[None]:
    """Joins the cluster for the block, if there is an address and the caller has joined none."""
    _compat.check_supported()
    import ray

    from ray_ddp.launch.ray import cluster

    with contextlib.ExitStack() as stack:
        stack.enter_context(_quiet())
        if address and not ray.is_initialized():
            stack.enter_context(cluster.joined_cluster(address, verbose=False))
        yield


@contextlib.contextmanager
def with_room(config: Config, beside_ray_data: bool) -> Iterator[dict[str, float]]:
    """Starts a local Ray unless one is running, and yields each worker's resources."""
    import ray

    from ray_ddp.launch.ray import cluster

    workers, is_local = config.workers[1], local.is_running() or not ray.is_initialized()
    if is_local and config.use_gpu:
        require_gpus(workers)
    with contextlib.nullcontext() if ray.is_initialized() else local.started(False, None):
        if is_local:
            cpus = machine.usable_cores() / workers
        else:  # a small cluster takes more workers than it has CPUs, as one machine does
            total = ray.cluster_resources().get("CPU", 0)
            is_small = 0 < total < workers and not cluster.has_autoscaler()
            cpus = total / workers if is_small else cluster.even_share(config)
        need = cluster.worker_resources(config, cpus / 2 if beside_ray_data else cpus)
        if beside_ray_data:
            require_room(workers, need["CPU"])
        yield need


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keeps Ray's messages off the terminal. The pool raises its errors, and notes lost workers."""
    import ray.data  # noqa: F401  # which sets its logger up

    with contextlib.ExitStack() as stack:
        for name in ("ray", "ray.data"):
            logger = logging.getLogger(name)
            stack.callback(setattr, logger, "handlers", logger.handlers)
            logger.handlers = [logging.NullHandler()]
        stack.enter_context(_compat.cluster_messages_logged())
        yield
