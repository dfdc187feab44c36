"""What every rank does under every launcher: preflight, join the process group, train."""

import contextlib
import datetime
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ray_ddp.config import Config
from ray_ddp.engine.group import Group
from ray_ddp.engine.loop import FIRST_TIME_GRACE
from ray_ddp.engine.training import train
from ray_ddp.engine.workload import load_workload
from ray_ddp.launch import machine, preflight
from ray_ddp.launch.job import Job
from ray_ddp.launch.rank_link import RankLink
from ray_ddp.packaging.bundle import BUNDLE
from ray_ddp.store.folder import Folder

# Hangs are the supervisor's to notice, since it can name the rank. This is only the backstop.
BACKSTOP_SECONDS = 2 * FIRST_TIME_GRACE


@dataclass
class Seat:
    """What the launcher knows of a rank's place."""

    address: str  # at which other ranks reach this one
    cpus: float | None = None  # None: an even share of the machine
    gpu: Callable[[], torch.device] | None = None  # None: by position on the host
    store: dist.Store | None = None  # None: the ranks make one
    data_is_ready: bool = False  # the driver has loaded it on this host
    scratch: str = ""  # a private folder for that store's file


def run_rank(link: RankLink, job: Job, seat: Seat, folder: Folder | None) -> None:
    """Only rank 0 gets the folder. Ends by reporting to the supervisor, unless it raises."""
    config = job.config
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    seats = link.gather("seats", [socket.gethostname(), seat.address, visible])
    hosts = [host for host, _, _ in seats]
    neighbours = [rank for rank, other in enumerate(seats) if other[:2] == seats[link.rank][:2]]
    one_host = len(neighbours) == len(seats)
    cpus = seat.cpus or config.cpus_per_worker or machine.usable_cores() / len(neighbours)
    torch.set_num_threads(machine.threads_for(cpus))
    device = torch.device("cpu")
    if config.use_gpu:
        sharing = [rank for rank in neighbours if seats[rank][2] == visible]
        device = _claim_gpu(config, seat, sharing.index(link.rank), len(sharing))
    if not one_host:
        preflight.check_versions(link, hosts)
        preflight.check_reach(link, hosts, seat.address)
    # A host's first rank goes first: the recipe's data() may download or unpack, without a lock.
    goes_first = seat.data_is_ready or link.rank == neighbours[0]
    workload = load_workload(job.recipe, config) if goes_first else None
    link.gather("prepared", None)
    workload = workload or load_workload(job.recipe, config)
    preflight.check_data(link, hosts, workload.data_fingerprint)
    if config.launcher != "inline":  # where the process is the caller's, and lives on
        machine.keep_freed_memory()
    timeout = config.timeout + BACKSTOP_SECONDS
    if folder:
        folder.patience = config.storage_timeout
    with _process_group(link, config, seat, len(seats), one_host, timeout):
        group = Group(device, link, timeout)
        link.grace = 0.0
        try:
            link.leave(ending=train(workload, group, folder, {BUNDLE: job.bundle}))
        except BaseException as error:
            # Before any socket closes: the supervisor must hear the cause ahead of its effects.
            link.leave_with(error)
        finally:
            group.close()


def _claim_gpu(config: Config, seat: Seat, position: int, sharing: int) -> torch.device:
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if seat.gpu is None:
        machine.require_gpus(sharing)
    device = seat.gpu() if seat.gpu else torch.device("cuda", position)
    torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def _process_group(
    link: RankLink, config: Config, seat: Seat, size: int, one_host: bool, seconds: float
) -> Iterator[None]:
    if size == 1 or dist.is_initialized():  # the latter: the user's script has made its own
        yield
        return
    machine.use_interface_of(seat.address)
    timeout = datetime.timedelta(seconds=seconds)
    nccl = config.use_gpu and config.backend != "gloo"
    # With gloo beside NCCL, a meeting does not wait for the GPU's queue.
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    store = seat.store or _store(link, seat, size, one_host, timeout)
    dist.init_process_group(backend, store=store, rank=link.rank, world_size=size, timeout=timeout)
    yield
    if link.verdict is None:  # otherwise it could wait for a dead peer
        dist.destroy_process_group()


def _store(
    link: RankLink, seat: Seat, size: int, one_host: bool, timeout: datetime.timedelta
) -> dist.Store:
    """On one host a file, which needs no port and makes no name lookup."""
    if one_host:
        path = link.gather("store", os.path.join(seat.scratch, f"store-{secrets.token_hex(8)}"))[0]
        store = dist.FileStore(path, size)
        store.set_timeout(timeout)
        return store
    server = listening_store(seat.address, 0, timeout) if link.rank == 0 else None
    host, port = link.gather("store", [seat.address, server and server.port])[0]
    return server or dist.TCPStore(host, port, timeout=timeout)


def listening_store(address: str, port: int, timeout: datetime.timedelta) -> dist.TCPStore:
    """A TCPStore on one address. Given only a name, it would listen on all of them."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, timeout=timeout, wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )  # fmt: skip
