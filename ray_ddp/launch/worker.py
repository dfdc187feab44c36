"""What every rank does under every launcher: preflight, join the process group, train."""

import contextlib
import dataclasses
import functools
import gc
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from threadpoolctl import threadpool_limits

from ray_ddp.checkpoint.manifest import Checkpoints
from ray_ddp.config import Config, ResolvedConfig
from ray_ddp.data.sets import Sets
from ray_ddp.engine.advice import advised
from ray_ddp.engine.kernels import kernels_for
from ray_ddp.errors import InputError
from ray_ddp.events import Notice, RunOutcome
from ray_ddp.launch import gpu, machine, preflight
from ray_ddp.launch.control.client import CoordinatorClient, report_of
from ray_ddp.launch.loading import load_on_rank, share_samples
from ray_ddp.launch.process_group import joined_group
from ray_ddp.launch.ray.ray_data import with_ray_if_needed
from ray_ddp.launch.spec import LaunchSpec
from ray_ddp.monitor import WARM_UP_SECONDS
from ray_ddp.parallel.lockstep import LockstepWorld
from ray_ddp.parallel.reducers.base import has_sparse_gradients
from ray_ddp.parallel.world import World
from ray_ddp.script.spec import Script
from ray_ddp.startup.lifecycle import train
from ray_ddp.startup.resume import inherited_settings
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import BUNDLE
from ray_ddp.utils.device import accelerator
from ray_ddp.utils.wording import count

# Hangs are the coordinator's to notice, since it can name the rank. This is only the backstop.
BACKSTOP_SECONDS = 2 * WARM_UP_SECONDS


@dataclass(frozen=True)
class WorkerEnv:
    """What the launcher knows of a rank's place."""

    address: str  # at which other ranks reach this one
    cpus: float | None = None  # None: an even share of the machine
    gpu: Callable[[], torch.device] | None = None  # None: by position on the host
    store: dist.Store | None = None  # None: the ranks make one
    data_is_ready: bool = False  # the driver has loaded it on this host
    scratch: str | None = None  # a folder that the launcher removes, even if the rank is killed
    check_streams: Callable[[Sets], None] | None = None  # raises if they cannot be read here


class _Peer(NamedTuple):
    """A rank on this host."""

    rank: int
    address: str
    visible_gpus: str | None
    nccl_host: str | None  # NCCL takes ranks that differ in it for ranks on different hosts


def run_worker(
    client: CoordinatorClient,
    config: Config,
    load: Callable[[], LaunchSpec],
    env: WorkerEnv,
    folder: Folder,
) -> None:
    """Trains as one rank, and reports to the coordinator how that ended, whatever is raised.

    `load` runs the recipe's file, and is called once the rank's own GPU is the default.
    Unless the run is sharded, only rank 0 must reach the folder. The process's settings and
    groups are left as they were.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # which also turns gradients on
        try:
            variables = map(os.environ.get, ("CUDA_VISIBLE_DEVICES", "NCCL_HOSTID"))
            own = _Peer(client.rank, env.address, *variables)
            named_alike = (_Peer(*each) for each in client.gather("peers", own, None))
            peers = [peer for peer in named_alike if peer.address == own.address]
            device = torch.device("cpu")
            if config.use_gpu:
                find = env.gpu or _gpu_by_position(client, config, own, peers)
                device = stack.enter_context(gpu.claimed_gpu(client, find))
            spec = with_ray_if_needed(load, stack)
            client.send_report(_run(client, spec, env, folder, peers, device, stack))
        except BaseException as error:  # also sys.exit in a recipe
            # Before any socket closes: the coordinator must hear the cause ahead of its effects.
            client.send_report(report_of(error))
    if not isinstance(client.report, RunOutcome):
        gc.collect()  # DDP holds the group's sockets, and peers wait in a sum until they close


def _run(
    client: CoordinatorClient,
    spec: LaunchSpec,
    env: WorkerEnv,
    folder: Folder,
    peers: list[_Peer],
    device: torch.device,
    stack: contextlib.ExitStack,
) -> RunOutcome:
    inherited = inherited_settings(Checkpoints(folder), spec.config) if client.rank == 0 else {}
    spec = spec.inheriting(client.broadcast("inherited", inherited))
    if spec.config.shard != "none" and client.size == 1:
        client.emit(Notice("Note: --shard has no effect on one worker.", once=True))
        spec = spec.inheriting({"shard": "none"})
    elif spec.config.shard == "full" and spec.config.script:
        note = "Note: in your own loop --shard full splits only the optimizer's state."
        client.emit(Notice(f"{note} A recipe's model can be split too.", once=True))
    config, rank, size = spec.config, client.rank, client.size
    local_ranks = [peer.rank for peer in peers]
    one_host = len(local_ranks) == size
    machine.allow_open_files(size)  # gloo connects each rank to every other

    cpus = env.cpus or config.cpus_per_worker or machine.usable_cores() / len(local_ranks)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1 if config.reproducible else machine.threads_for(cpus))
    if config.reproducible:  # kernels round by the number of threads, and so do numpy's
        stack.enter_context(threadpool_limits(1))
    is_exact = config.deterministic or config.reproducible
    if config.use_gpu and is_exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    stack.enter_context(kernels_for(device, config.precision, autotune=not is_exact))
    if not one_host:
        preflight.check_versions(client)
        preflight.check_reach(client, env.address)
    if saves_memory := config.shard != "none" and not config.use_gpu:
        machine.return_freed_memory()
    goes_first = env.data_is_ready or rank == local_ranks[0]
    script = spec.recipe if isinstance(spec.recipe, Script) else None
    if not script:
        with advised(None):
            workload = load_on_rank(client, spec, goes_first, env.check_streams, stack)
        preflight.check_data(client, workload.fingerprints)
        if config.uses_nccl and size > 1 and has_sparse_gradients(workload.model):
            workload.config = config = _without_nccl(client, config)

    if config.launcher != "inline" and not saves_memory:  # inline, the process is the caller's
        machine.keep_freed_memory()
    folder.retry_seconds = config.storage_timeout
    folder.guards.append(client.check_may_write)
    stack.callback(folder.guards.remove, client.check_may_write)
    timeout = config.timeout + BACKSTOP_SECONDS
    group = None
    if size > 1 and not dist.is_initialized():  # or else the user's script has made a group
        meeting = env.address, env.store, env.scratch, one_host, timeout
        group = stack.enter_context(joined_group(client, config.uses_nccl, *meeting))
    if config.use_gpu and size > 1:
        gpu.check_link(client, device, one_host)
    world = (LockstepWorld if script else World)(device, client, rank, size, timeout)
    stack.callback(world.close)
    world.has_own_group = group is not None
    local = world.local

    def interrupt() -> None:
        if local:
            local.interrupt()
        if group:
            group.interrupt(releases_gpu=world.awaits_sums)

    client.interrupt = interrupt
    if script and isinstance(world, LockstepWorld):
        from ray_ddp.script.session import run_script  # loads dynamo, which takes seconds

        # A host's first rank goes first, since the lines before `start` may download.
        wait = functools.cache(lambda: client.barrier("prepared"))
        if not (rank == local_ranks[0] or script.is_running):
            wait()
        with advised(config.micro_batch_size):
            return run_script(script, config, world, folder, spec.bundle, wait)
    share_samples(workload, world)
    return train(workload, world, folder, {BUNDLE: spec.bundle})


def _gpu_by_position(
    client: CoordinatorClient, config: Config, own: _Peer, peers: list[_Peer]
) -> Callable[[], torch.device]:
    """Ranks that see the same GPUs take them in turn.

    Several may share one over gloo, or if NCCL takes them for different hosts.
    """
    sharing = [peer.rank for peer in peers if peer.visible_gpus == own.visible_gpus]
    gpu.require_gpus(sum(peer[1:] == own[1:] for peer in peers) if config.uses_nccl else 1)
    if len(sharing) > (found := accelerator().count()):
        note = f"Note: {len(sharing)} workers share {count(found, 'GPU')}, and gain no speed."
        client.emit(Notice(note, once=True))
    return lambda: torch.device(accelerator().type, sharing.index(client.rank) % found)


def _without_nccl(client: CoordinatorClient, config: ResolvedConfig) -> ResolvedConfig:
    if config.reproducible:  # which sums such gradients on the CPU
        return config
    if config.backend or (dist.is_initialized() and "nccl" in dist.get_backend()):
        raise InputError(
            "NCCL cannot sum the sparse gradients of this model. Use --backend gloo, or give its "
            "embeddings sparse=False."
        )
    note = "Note: NCCL cannot sum sparse gradients, so this run uses gloo, which is slower."
    client.emit(Notice(note, once=True))
    return dataclasses.replace(config, backend="gloo")
