"""Joining a Ray cluster, and how many workers it has room for."""

import contextlib
import json
import math
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray
import yaml
from ray._private import state

from ray_ddp.config import Config
from ray_ddp.errors import PACKAGE, InputError

CONNECT_SECONDS = 5

Resources = Mapping[str, float]


@contextlib.contextmanager
def joined_cluster(address: str, verbose: bool) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    if "://" in address or not (address == "auto" or port.isdecimal()):
        raise InputError(
            f"the Ray address must be HOST:PORT (usually 6379) or 'auto', not {address!r}, and is "
            "used on a node of the cluster. From elsewhere, use `ray job submit`."
        )
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    # Workers get this very copy of ray_ddp. Ray refuses a field that the job has set too.
    runtime_env = {} if "py_modules" in job else {"py_modules": [str(PACKAGE)]}
    try:
        if address != "auto":  # Ray would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        ray.init(address, runtime_env=runtime_env, log_to_driver=verbose)
    except (OSError, OverflowError, ray.exceptions.RayError, RuntimeError) as error:
        raise InputError(
            f"cannot join a Ray cluster at {address}: {str(error).strip().splitlines()[0]} "
            "Check `ray status` on this machine, or drop --address to train locally."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def free_resources() -> list[Resources]:
    leaving = draining_nodes()
    return [
        free for node, free in state.available_resources_per_node().items() if node not in leaving
    ]


def room_for(need: Resources, nodes: list[Resources]) -> int:
    fits = (min(node.get(name, 0) / amount for name, amount in need.items()) for node in nodes)
    return sum(math.floor(fit + 1e-6) for fit in fits)


def _launcher_config() -> dict[str, Any]:
    """What `ray up` left on the head; empty on any other machine."""
    try:
        return dict(yaml.safe_load(Path("~/ray_bootstrap_config.yaml").expanduser().read_text()))
    except (OSError, TypeError, ValueError, yaml.YAMLError):
        return {}


def has_autoscaler() -> bool:
    return "provider" in _launcher_config() or "KUBERNETES_SERVICE_HOST" in os.environ


def standing_nodes() -> int:
    """The head, and the workers that the autoscaler keeps running without any demand."""
    kinds = _launcher_config().get("available_node_types", {}).values()
    return 1 + sum(kind.get("min_workers", 0) for kind in kinds)


def alive_nodes() -> int:
    return sum(node["Alive"] for node in ray.nodes())


def worker_resources(config: Config, cpus: float) -> dict[str, float]:
    """Ray takes whole CPUs, or a fraction of one in steps of 0.0001."""
    reserved = math.floor(cpus) if cpus >= 1 else max(1, math.floor(cpus * 1e4)) / 1e4
    return {"CPU": reserved} | ({"GPU": 1} if config.use_gpu else {})


def even_share(config: Config) -> int:
    """The most CPUs a worker with which the free nodes still take every worker; at least 1."""
    if ray.get_runtime_context().worker.mode != ray.SCRIPT_MODE:
        return 1  # one of several trials, which all see the same free CPUs
    nodes = free_resources()
    for cpus in range(int(max((node.get("CPU", 0) for node in nodes), default=0)), 1, -1):
        if room_for(worker_resources(config, cpus), nodes) >= config.workers[1]:
            return cpus
    return 1
