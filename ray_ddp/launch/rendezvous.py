"""How ranks that torchrun or the user has started find each other, through torch's store."""

import datetime
import functools
import itertools
import json
import os
import socket
import time
from typing import NamedTuple

import torch.distributed as dist

from ray_ddp.config import Config
from ray_ddp.errors import InputError
from ray_ddp.launch import machine

VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
DEFAULT_START_SECONDS = 900
LOOKUP_PAUSE_SECONDS = 1.0
_launches = itertools.count()  # a script may call fit more than once


class Meeting(NamedTuple):
    rank: int
    size: int
    digests: list[str]  # of each rank's token, on rank 0
    address: str  # at which other ranks reach this one
    store: dist.Store | None = None


def meet(config: Config, digest: str) -> Meeting:
    """Waits for all ranks, and tells rank 0 `digest`. Raises InputError if they do not come."""
    rank, size, master, port = _read_variables()
    if config.num_workers and config.workers[1] != size:
        raise InputError(f"--num-workers disagrees with WORLD_SIZE={size}. Drop --num-workers.")
    machine.allow_open_files(3 * size if rank == 0 else size)  # the store, gloo, the coordinator
    wait = datetime.timedelta(seconds=config.start_timeout or DEFAULT_START_SECONDS)
    prefix = f"ray_ddp/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_launches)}"
    one_host = size == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    try:
        store = dist.PrefixStore(prefix, _launch_store(rank, master, port, one_host, wait))
        # The master may know its own name as 127.0.1.1; what the others resolve is the truth.
        own = machine.LOOPBACK if one_host else _resolve(master, wait)
        store.set(f"rank/{rank}", json.dumps([own, digest]))
        posts = [json.loads(store.get(f"rank/{other}")) for other in range(0 if rank else size)]
        if rank == 0:
            outside = (resolved for resolved, _ in posts if not machine.is_loopback(resolved))
            store.set("outside", json.dumps(next(outside, None)))
        peer = json.loads(store.get("outside"))
    except (OSError, dist.DistError) as error:
        raise InputError(
            f"the {size} ranks did not meet at {master}:{port} ({str(error).splitlines()[0]}). "
            "Check that all have started, with the same MASTER_ADDR and a free MASTER_PORT."
        ) from None
    address = machine.address_towards(peer) if peer else machine.LOOPBACK
    return Meeting(rank, size, [each for _, each in posts], address, store)


def _read_variables() -> tuple[int, int, str, int]:
    if missing := [name for name in VARIABLES if not os.environ.get(name)]:
        raise InputError(
            f"--launcher torchrun needs {', '.join(missing)} to be set. Start the command with "
            f"torchrun, or set {', '.join(VARIABLES)} on each machine."
        )
    rank, size, master, port = (os.environ[name] for name in VARIABLES)
    numeric = all(value.isdecimal() for value in (rank, size, port))
    if not (numeric and int(rank) < int(size) and 0 < int(port) < 65536):
        raise InputError(
            f"RANK={rank}, WORLD_SIZE={size}, MASTER_PORT={port}: RANK must be a "
            "number below WORLD_SIZE, and MASTER_PORT a port."
        )
    return int(rank), int(size), master, int(port)


@functools.cache
def _launch_store(
    rank: int, master: str, port: int, one_host: bool, wait: datetime.timedelta
) -> dist.Store:
    """Returns the store of the user's own group, or torchrun's, or else one that rank 0 serves."""
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        master = machine.LOOPBACK if one_host else store_address(master, wait)
        if rank == 0:
            is_own = machine.is_loopback(master) or master in machine.outside_addresses()
            # Or else it is a public or a service's address, which forwards to this machine.
            own = master if is_own else machine.address_towards(master)
            return listening_store(own, port, wait)
    return dist.TCPStore(master, port, timeout=wait, wait_for_workers=False)


def store_address(master: str, wait: datetime.timedelta) -> str:
    """Returns the one address that MASTER_ADDR stands for. Raises InputError if that is unclear."""
    address = _resolve(master, wait)
    if machine.is_loopback(master) or not machine.is_loopback(address):
        return address
    # The name of this very machine, for which the others have one of its outside addresses.
    outside = machine.outside_addresses()
    if len(outside) > 1:
        raise InputError(
            f"MASTER_ADDR={master} is {address} on this machine, which other machines cannot "
            f"reach. Set it on every rank to the one of {', '.join(outside)} that they use, or "
            f"to {machine.LOOPBACK} if all ranks are here."
        )
    return outside[0] if outside else address


def _resolve(name: str, wait: datetime.timedelta) -> str:
    """Keeps trying, since a pod's name is known only once that pod runs."""
    deadline = time.monotonic() + wait.total_seconds()
    while True:
        try:
            return socket.gethostbyname(name)
        except socket.gaierror:
            if time.monotonic() > deadline:
                raise
            time.sleep(LOOKUP_PAUSE_SECONDS)


def listening_store(address: str, port: int, timeout: datetime.timedelta) -> dist.TCPStore:
    """Serves a TCPStore on one address. Given only a name, it would listen on all of them."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    return dist.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
