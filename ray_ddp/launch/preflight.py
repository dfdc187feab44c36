"""Checks across hosts before step 1. Each failure names the host and the fix."""

import os
import socket
from collections.abc import Mapping

from ray_ddp.checkpoint.identity import versions
from ray_ddp.data.fingerprint import Fingerprint, changed_shards, same_data
from ray_ddp.errors import InputError, StorageError
from ray_ddp.launch.control.client import CoordinatorClient
from ray_ddp.store.folder import Folder
from ray_ddp.store.lock import LockLost, guard_by_token, lock_owner
from ray_ddp.store.ownership import PROBE, is_run

CONNECT_SECONDS = 5
SHARE_IT = (
    "Give --storage-path (or RAY_DDP_STORAGE) an s3:// address or a folder that every node mounts."
)


def check_storage(folder: Folder, token: str) -> None:
    """Rank 0 may be on any node after a restart, so each must see the driver's own lock."""
    host, probe = socket.gethostname(), f"{PROBE}{socket.gethostname()}-{os.getpid()}"
    try:
        if lock_owner(folder).get("token") != token:
            if folder.retry_seconds and is_run(folder):  # a restart, so it was ours before
                guard_by_token(folder, token)
                folder.check_guards()
            raise InputError(
                f"storage is not shared: host {host} does not see the driver's {folder}. {SHARE_IT}"
            )
        folder.write(probe, b"")
        folder.remove(probe)
    except LockLost:
        raise
    except StorageError as error:
        raise InputError(
            f"host {host} {error} Give that node write access: credentials, a role or permissions."
        ) from None


def check_versions(client: CoordinatorClient, hosts: list[str]) -> None:
    everyone = client.all_gather("versions", versions())
    for host, theirs in zip(hosts, everyone, strict=True):
        for name in ("ray_ddp", "torch", "torchvision"):
            pair = [each.get(name, "none").split("+")[0] for each in (theirs, everyone[0])]
            if pair[0] != pair[1]:
                raise InputError(
                    f"host {host} has {name} {pair[0]} and host {hosts[0]} has {pair[1]}. "
                    "Install the same version on every node."
                )


def check_reach(client: CoordinatorClient, hosts: list[str], address: str) -> None:
    """Each rank calls rank 0 and the next rank, on a port as arbitrary as gloo's will be."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family, backlog=2 * len(hosts)) as listener:
        ports = client.all_gather("ports", listener.getsockname()[:2])
        failures = []
        for peer in {0, (client.rank + 1) % len(hosts)} - {client.rank}:
            try:
                socket.create_connection(tuple(ports[peer]), CONNECT_SECONDS).close()
            except OSError as error:
                failures.append(
                    f"host {hosts[client.rank]} cannot reach host {hosts[peer]} at "
                    f"{ports[peer][0]} ({error.strerror or error}). "
                    "Allow TCP on all ports between the nodes."
                )
        for reported in client.all_gather("reach", failures):
            if reported:
                raise InputError(reported[0])


def check_data(
    client: CoordinatorClient, hosts: list[str], fingerprint: Mapping[str, Fingerprint | None]
) -> None:
    everyone = client.all_gather("data", fingerprint)
    for rank, theirs in enumerate(everyone):
        for part, title in (("train", "training"), ("val", "validation")):
            if not same_data(theirs[part], everyone[0][part]):
                sizes = [
                    each["samples"] if each else 0 for each in (theirs[part], everyone[0][part])
                ]
                raise InputError(
                    f"rank {rank} on host {hosts[rank]} has other {title} data ({sizes[0]:,} "
                    f"samples) than rank 0 on host {hosts[0]} ({sizes[1]:,})"
                    f"{changed_shards(everyone[0][part], theirs[part])}. Put the same data on "
                    "every node, and let the recipe depend on nothing else, unseeded generators "
                    "included."
                )
