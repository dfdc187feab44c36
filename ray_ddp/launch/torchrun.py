"""Launchers in which this process is a rank: inline, torchrun, and variables set by hand."""

import contextlib
import datetime
import functools
import itertools
import json
import os
import socket
from typing import NoReturn

import torch.distributed as dist

from ray_ddp.errors import InputError, RayDDPError, TrainingError
from ray_ddp.events import Printed, RunOutcome, StopReason
from ray_ddp.launch import machine
from ray_ddp.launch.capture import notes_and_warnings_sent_to
from ray_ddp.launch.control.client import UNWIND_SECONDS, CoordinatorClient, report_of
from ray_ddp.launch.control.coordinator import Coordinator, Policy
from ray_ddp.launch.control.messages import Join, WorkersStarted
from ray_ddp.launch.control.service import CoordinatorService
from ray_ddp.launch.control.transport import Address
from ray_ddp.launch.signals import Signals
from ray_ddp.launch.spec import LaunchRequest, LaunchSpec
from ray_ddp.launch.worker import WorkerEnv, listening_store, run_worker
from ray_ddp.report.terminal import Terminal
from ray_ddp.store.lock import guard_by_token, locked

VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
DEFAULT_START_SECONDS = 900
ONLY_ATTEMPT = 1  # torchrun restarts whole processes, and with them the coordinator
_launches = itertools.count()  # a script may call fit more than once


def launch_as_rank(request: LaunchRequest, terminal: Terminal, signals: Signals) -> RunOutcome:
    """Trains in this process. Rank 0 also holds the run folder's lock and runs the coordinator."""
    inline = request.launcher == "inline"
    rank, size, env = (0, 1, WorkerEnv(machine.LOOPBACK)) if inline else _rendezvous(request)
    timeout = None if inline else request.config.timeout  # a debugger may pause for long
    with contextlib.ExitStack() as stack:
        coordinator, address = None, None
        if rank == 0:
            name_hosts = not machine.is_loopback(env.address)
            policy = Policy(timeout, None, name_hosts, request.resume_hint)
            coordinator = Coordinator(terminal.show, policy)
            coordinator.handle(WorkersStarted(size))
            service = stack.enter_context(
                contextlib.closing(CoordinatorService(coordinator, env.address))
            )
            # The other ranks take their exit code from the coordinator.
            stack.callback(service.wait_for_ranks, 2 * UNWIND_SECONDS, expected=size)
            address = service.address

        def failure() -> RayDDPError:
            failed = client.verdict.failure if client.verdict else None
            error = failed.to_error() if failed else TrainingError("the other ranks were lost.")
            error.reported = rank > 0 and not client.unreachable
            if coordinator and coordinator.has_trained:
                request.record_failure(error)
            return error

        def on_stop(reason: StopReason) -> bool:
            client.stop_request = reason
            if coordinator and client.training:
                coordinator.request_stop(reason)
            return client.training

        client = CoordinatorClient(
            _share_with_ranks(env, address, request),
            Join(ONLY_ATTEMPT, rank, socket.gethostname(), os.getpid()),
            timeout,
            abandon=lambda: _exit_now(terminal, failure()),
        )
        signals.on_stop = on_stop
        _train(client, request, env, stack)
        if client.close().failure or not isinstance(client.report, RunOutcome):
            raise failure()
        return client.report


def _train(
    client: CoordinatorClient, request: LaunchRequest, env: WorkerEnv, stack: contextlib.ExitStack
) -> None:
    """Ends with a report to the coordinator, whatever is raised. The lock goes on `stack`."""
    alone = request.launcher == "inline"  # so each warning shows once as it is

    def load() -> LaunchSpec:
        spec = request.load()
        token = stack.enter_context(locked(request.folder)) if client.rank == 0 else ""
        token = client.all_gather("lock", token)[0]
        if client.rank > 0:  # which writes only to save after a failure
            guard_by_token(request.folder, token)
        return spec

    try:
        with contextlib.nullcontext() if alone else notes_and_warnings_sent_to(client.emit):
            run_worker(client, request.config, load, env, request.folder)
    except BaseException as error:  # also sys.exit in a recipe
        client.send_report(report_of(error))


def _exit_now(terminal: Terminal, error: RayDDPError) -> NoReturn:
    """For a main thread that is stuck in a collective or the user's code, and cannot unwind."""
    if not error.reported:
        terminal.show(Printed(f"error: {error}", to_stderr=True))
    terminal.close(UNWIND_SECONDS)
    os._exit(error.exit_code)


def _share_with_ranks(env: WorkerEnv, address: Address | None, request: LaunchRequest) -> Address:
    """Gives every rank the coordinator's address and the run's name, which rank 0 has."""
    if env.store is None:
        assert address
        return address
    if address:
        env.store.set("coordinator", json.dumps([address, request.name]))
    shared, request.name = json.loads(env.store.get("coordinator"))
    return Address(*shared)


def _rendezvous(request: LaunchRequest) -> tuple[int, int, WorkerEnv]:
    """Waits for all ranks, and returns this one's rank, their number and its place."""
    if missing := [name for name in VARIABLES if not os.environ.get(name)]:
        raise InputError(
            f"--launcher torchrun needs {', '.join(missing)} to be set. Start the command with "
            f"torchrun, or set {', '.join(VARIABLES)} on each machine."
        )
    given = [os.environ[name] for name in VARIABLES]
    numeric = all(value.isdecimal() for value in (*given[:2], given[3]))
    if not (numeric and int(given[0]) < int(given[1]) and 0 < int(given[3]) < 65536):
        raise InputError(
            f"RANK={given[0]}, WORLD_SIZE={given[1]}, MASTER_PORT={given[3]}: RANK must be a "
            "number below WORLD_SIZE, and MASTER_PORT a port."
        )
    rank, size, master, port = int(given[0]), int(given[1]), given[2], int(given[3])
    if request.config.num_workers and request.config.workers[1] != size:
        raise InputError(f"--num-workers disagrees with WORLD_SIZE={size}. Drop --num-workers.")
    wait = datetime.timedelta(seconds=request.config.start_timeout or DEFAULT_START_SECONDS)
    prefix = f"ray_ddp/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_launches)}"
    try:
        store = dist.PrefixStore(prefix, _launch_store(rank, master, port, wait))
        # The master may know its own name as 127.0.1.1; what the others resolve is the truth.
        one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
        store.set(f"master/{rank}", machine.LOOPBACK if one_host else socket.gethostbyname(master))
        resolved = [store.get(f"master/{other}").decode() for other in range(size)]
    except (OSError, dist.DistError) as error:
        raise InputError(
            f"the {size} ranks did not meet at {master}:{port} ({str(error).splitlines()[0]}). "
            "Check that all have started, with the same MASTER_ADDR and a free MASTER_PORT."
        ) from None
    outside = next((each for each in resolved if not machine.is_loopback(each)), None)
    address = machine.address_towards(outside) if outside else machine.LOOPBACK
    return rank, size, WorkerEnv(address, store=store)


@functools.cache
def _launch_store(rank: int, master: str, port: int, wait: datetime.timedelta) -> dist.Store:
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if serves and master in (machine.LOOPBACK, "localhost"):
        return listening_store(machine.LOOPBACK, port, wait)
    return dist.TCPStore(master, port, is_master=serves, timeout=wait, wait_for_workers=False)
