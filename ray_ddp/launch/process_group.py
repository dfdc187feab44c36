"""torch's process group of an attempt: how the ranks join it, are woken from it, and leave it."""

import contextlib
import datetime
import os
import sys
import tempfile
import threading
from collections.abc import Iterator

import torch.distributed as dist

from ray_ddp.events import RunOutcome
from ray_ddp.launch import gpu, machine
from ray_ddp.launch.control.client import CoordinatorClient
from ray_ddp.launch.environment import environment_defaults
from ray_ddp.launch.rendezvous import listening_store
from ray_ddp.parallel.interrupt import Socket, open_sockets, shut_down
from ray_ddp.utils.device import accelerator


class ProcessGroup:
    """A group that we have made. Any thread may call `interrupt`, at any time."""

    def __init__(self, connections: set[Socket], nccl: bool) -> None:
        self._connections, self._nccl = connections, nccl
        self._group = dist.group.WORLD  # which `World.alone` hides
        self._lock = threading.Lock()

    def interrupt(self, releases_gpu: bool) -> None:
        """Makes each collective of the hosts fail, and only then ends those on the GPU.

        NCCL's abort lets sums end with wrong values, on other ranks too. In this order, any
        collective of the hosts that still succeeds shows that the sums before it were right.
        """
        with self._lock:
            shut_down(self._connections)
            if releases_gpu and self._group:
                with contextlib.suppress(RuntimeError):
                    self._group.abort()

    def leave(self, in_order: bool) -> None:
        with self._lock:
            self._group = None
            if in_order or not self._nccl:
                dist.destroy_process_group()
                return
            shut_down(self._connections)
            # NCCL's orderly end could wait for a dead peer, and torch publishes no other.
            with contextlib.suppress(RuntimeError):  # a GPU that has failed must not hide why
                dist.distributed_c10d._abort_process_group()


@contextlib.contextmanager
def joined_group(
    client: CoordinatorClient,
    nccl: bool,
    address: str,
    store: dist.Store | None,
    scratch: str | None,
    one_host: bool,
    seconds: float,
) -> Iterator[ProcessGroup]:
    """Without a `store` the ranks make one: on `one_host` a file, in `scratch` if that exists."""
    timeout = datetime.timedelta(seconds=seconds)
    # With gloo beside NCCL, a sync point does not wait for the GPU's queue.
    backend = f"cpu:gloo,{accelerator().type}:{accelerator().backend}" if nccl else "gloo"
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment_defaults(machine.interface_variables(address)))
        if nccl:
            stack.enter_context(gpu.nccl_variables())
        stack.callback(setattr, sys, "excepthook", sys.excepthook)  # torch replaces it
        if store is None and one_host:  # a file needs no port and makes no name lookup
            scratch = scratch if scratch and os.path.isdir(scratch) else None
            if nccl:  # whose monitor would wait for the file, if rank 0 took its folder away first
                folder = tempfile.mkdtemp(dir=scratch) if client.rank == 0 else ""
            else:
                folder = stack.enter_context(tempfile.TemporaryDirectory(dir=scratch))
            store = dist.FileStore(f"{client.broadcast('store', folder)}/store", client.size)
            store.set_timeout(timeout)
        elif store is None:
            server = listening_store(address, 0, timeout) if client.rank == 0 else None
            host, port = client.broadcast("store", (address, server.port if server else 0))
            store = server or dist.TCPStore(host, port, timeout=timeout)
        others = open_sockets()
        dist.init_process_group(
            backend, store=store, rank=client.rank, world_size=client.size, timeout=timeout
        )
        del store  # so that it goes with the group, before its folder does
        group = ProcessGroup(open_sockets() - others, nccl)
        yield group
        group.leave(in_order=isinstance(client.report, RunOutcome))
