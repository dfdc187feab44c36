"""Checks across hosts before step 1. Each failure names the host and the fix."""

import os
import socket
from collections.abc import Mapping

from ray_ddp.checkpoint.identity import versions
from ray_ddp.data.fingerprint import Fingerprint, abridged, changed_shards, same_data
from ray_ddp.data.sets import title_of
from ray_ddp.errors import InputError, StorageError
from ray_ddp.launch.control.client import CoordinatorClient
from ray_ddp.store.folder import Folder
from ray_ddp.store.lock import LockLost, guard_by_token, lock_owner
from ray_ddp.store.ownership import PROBE, is_run

CONNECT_SECONDS = 5
CALLERS = 32  # of one rank, so that a small run's all call rank 0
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


def check_versions(client: CoordinatorClient) -> None:
    host, own = socket.gethostname(), versions()
    first_host, first = client.broadcast("versions", (host, own))
    for name in ("ray_ddp", "torch", "torchvision"):
        pair = [each.get(name, "none").split("+")[0] for each in (own, first)]
        if pair[0] != pair[1]:
            raise InputError(
                f"host {host} has {name} {pair[0]} and host {first_host} has {pair[1]}. "
                "Install the same version on every node."
            )


def check_reach(client: CoordinatorClient, address: str) -> None:
    """Each rank calls an earlier rank and the next, on a port as arbitrary as gloo's will be."""
    family, host = socket.AF_INET6 if ":" in address else socket.AF_INET, socket.gethostname()
    called = sorted({client.rank // CALLERS, (client.rank + 1) % client.size} - {client.rank})
    failures = []
    with socket.create_server((address, 0), family=family, backlog=2 * CALLERS) as listener:
        own = host, address, listener.getsockname()[1]
        for peer, peers_address, port in client.gather("ports", own, called):
            try:
                socket.create_connection((peers_address, port), CONNECT_SECONDS).close()
            except OSError as error:
                failures.append(f"host {peer} at {peers_address} ({error.strerror or error})")
        client.barrier("called")  # a port that closed earlier would have a sound host blamed
    if failures:
        raise InputError(
            f"host {host} cannot reach {failures[0]}. Allow TCP on all ports between the nodes."
        )
    client.barrier("reached")


def check_data(client: CoordinatorClient, own: Mapping[str, Fingerprint | None]) -> None:
    """A rank gets rank 0's list of shards only if the digest of its own is another."""
    host, brief = socket.gethostname(), {part: abridged(each) for part, each in own.items()}
    first_host, first = client.broadcast("data", (host, brief))
    differs = not all(same_data(brief.get(part), first.get(part)) for part in brief | first)
    for whole in client.gather("whole data", None if client.rank else own, [0] * differs):
        assert whole is not None
        for part in brief | first:
            if not same_data(mine := own.get(part), theirs := whole.get(part)):
                sizes = [each["samples"] if each else 0 for each in (mine, theirs)]
                raise InputError(
                    f"rank {client.rank} on host {host} has other {title_of(part, 'data')} "
                    f"({sizes[0]:,} samples) than rank 0 on host {first_host} ({sizes[1]:,})"
                    f"{changed_shards(theirs, mine)}. Put the same data on "
                    "every node, and let the recipe depend on nothing else, unseeded generators "
                    "included."
                )
    client.barrier("same data")
