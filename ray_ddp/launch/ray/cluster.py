"""Joining a Ray cluster, and how many workers it has room for."""

import contextlib
import json
import math
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import ray
import yaml

from ray_ddp.config import Config
from ray_ddp.errors import PACKAGE, InputError
from ray_ddp.launch.ray import _compat
from ray_ddp.store.run import Document

CONNECT_SECONDS, ANSWER_SECONDS = 5, 0.3
NODE_SHARE = 0.0001  # of a node's own resource, which keeps a process on that node

Resources: TypeAlias = Mapping[str, float]


@contextlib.contextmanager
def joined_cluster(address: str, verbose: bool) -> Iterator[None]:
    """Connects to a running cluster for the block. Raises InputError if that fails."""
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
            f"cannot join a Ray cluster at {address}: {' '.join(str(error).split())} "
            "Check `ray status` on this machine, or drop --address to train locally."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def free_resources() -> list[Resources]:
    """Returns what is free on each node that is not being drained."""
    leaving = _compat.draining_nodes()
    return [free for node, free in _compat.free_resources_by_node().items() if node not in leaving]


def room_for(need: Resources, nodes: list[Resources]) -> int:
    fits = (min(node.get(name, 0) / amount for name, amount in need.items()) for node in nodes)
    return sum(math.floor(fit + 1e-6) for fit in fits)


def _launcher_config() -> Document:
    """Returns what `ray up` left on the head; empty on any other machine."""
    try:
        return dict(yaml.safe_load(Path("~/ray_bootstrap_config.yaml").expanduser().read_text()))
    except (OSError, TypeError, ValueError, yaml.YAMLError):
        return {}


def has_autoscaler() -> bool:
    return "provider" in _launcher_config() or "KUBERNETES_SERVICE_HOST" in os.environ


def standing_nodes() -> int:
    """Counts the head and the workers that the autoscaler keeps running without any demand."""
    kinds = _launcher_config().get("available_node_types", {}).values()
    return 1 + sum(kind.get("min_workers", 0) for kind in kinds)


def own_node() -> tuple[str, Resources]:
    """Returns the resource that only this node has, and all of the node's resources."""
    own = ray.get_runtime_context().get_node_id()
    (node,) = (each for each in ray.nodes() if each["NodeID"] == own)
    return f"node:{node['NodeManagerAddress']}", node["Resources"]


def alive_nodes() -> int:
    return sum(node["Alive"] for node in ray.nodes())


def nodes_for(need: Resources) -> dict[str, tuple[str, int]]:
    """Returns the address of each node that Ray takes for alive, and that a worker fits on."""
    return {
        node["NodeID"]: (node["NodeManagerAddress"], node["NodeManagerPort"])
        for node in ray.nodes()
        if node["Alive"] and room_for(need, [node["Resources"]])
    }


def answers(address: tuple[str, int]) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(address, ANSWER_SECONDS):
        return True
    return False


def worker_resources(config: Config, cpus: float) -> dict[str, float]:
    """Ray takes whole CPUs, or a fraction of one in steps of 0.0001."""
    gpu = {"GPU": 1.0} if config.use_gpu else {}
    if config.trial and config.trial.node:
        return gpu or {config.trial.node: NODE_SHARE}
    reserved = math.floor(cpus) if cpus >= 1 else max(1, math.floor(cpus * 1e4)) / 1e4
    return {"CPU": reserved} | gpu


def _machines_to_start() -> list[Resources]:
    """Returns the resources of each kind of worker node that the autoscaler may start."""
    launcher = _launcher_config()
    return [
        kind.get("resources") or {}
        for name, kind in launcher.get("available_node_types", {}).items()
        if name != launcher.get("head_node_type") and kind.get("max_workers") != 0
    ]


def even_share(config: Config) -> int:
    """Returns the most CPUs each with which the free nodes take every worker; at least 1.

    If they are too few, the fewest machines that the autoscaler must add count too. So a job gets
    the same threads on a cold cluster as on the one it leaves, and rents nothing for threads alone.
    """
    if not _compat.is_driver():
        return 1  # one of several trials, which all see the same free CPUs
    nodes, least = free_resources(), worker_resources(config, 1)
    missing = max(0, config.workers[1] - room_for(least, nodes))
    outlooks = [
        nodes + [machine] * math.ceil(missing / room)
        for machine in _machines_to_start()
        if (room := room_for(least, [machine]))
    ]
    # The least of them fits whichever kind the autoscaler picks.
    return min(_share_of(config, each) for each in outlooks or [nodes])


def _share_of(config: Config, nodes: list[Resources]) -> int:
    for cpus in range(int(max((node.get("CPU", 0) for node in nodes), default=0)), 1, -1):
        if room_for(worker_resources(config, cpus), nodes) >= config.workers[1]:
            return cpus
    return 1
