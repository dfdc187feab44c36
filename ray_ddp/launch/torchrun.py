"""Launchers in which this process is a rank: inline, torchrun, and variables set by hand."""

import contextlib
import json
import os
import socket
from typing import NoReturn

from ray_ddp.errors import RayDDPError, TrainingError
from ray_ddp.events import Printed, RunOutcome, StopReason
from ray_ddp.launch import machine
from ray_ddp.launch.capture import notes_and_warnings_sent_to
from ray_ddp.launch.control.client import UNWIND_SECONDS, CoordinatorClient, report_of
from ray_ddp.launch.control.coordinator import Coordinator, Policy
from ray_ddp.launch.control.messages import Join, WorkersStarted
from ray_ddp.launch.control.service import CoordinatorService
from ray_ddp.launch.control.transport import Address, digest_of, new_token
from ray_ddp.launch.ray.session_folder import refuse_temporary_storage
from ray_ddp.launch.rendezvous import Meeting, meet
from ray_ddp.launch.signals import Signals
from ray_ddp.launch.spec import LaunchRequest, LaunchSpec
from ray_ddp.launch.worker import WorkerEnv, run_worker
from ray_ddp.report.terminal import Terminal
from ray_ddp.store.lock import guard_by_token
from ray_ddp.utils.wording import for_terminal

ONLY_ATTEMPT = 1  # torchrun restarts whole processes, and with them the coordinator


def launch_as_rank(request: LaunchRequest, terminal: Terminal, signals: Signals) -> RunOutcome:
    """Trains in this process. Rank 0 also holds the run folder's lock and runs the coordinator."""
    # Anyone who reaches torch's store can read it, so each rank has a token that it never shares.
    inline, token = request.launcher == "inline", new_token()
    digest = digest_of(token.encode())
    meeting = Meeting(0, 1, [digest], machine.LOOPBACK) if inline else meet(request.config, digest)
    rank, size = meeting.rank, meeting.size
    env = WorkerEnv(meeting.address, store=meeting.store)
    timeout = None if inline else request.config.timeout  # a debugger may pause for long
    with contextlib.ExitStack() as stack:
        coordinator, address = None, None
        if rank == 0:
            name_hosts = not machine.is_loopback(env.address)
            policy = Policy(timeout, None, name_hosts, request.resume_hint, None, request.steering)
            coordinator = Coordinator(terminal.show, policy)
            coordinator.handle(WorkersStarted(size))
            service = CoordinatorService(coordinator, env.address, digests=meeting.digests)
            stack.callback(service.close)
            # The other ranks take their exit code from the coordinator.
            stack.callback(service.wait_for_ranks, 2 * UNWIND_SECONDS, expected=size)
            address = service.address.host, service.address.port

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
            Address(*_share_with_ranks(env, address, request), token),
            Join(ONLY_ATTEMPT, rank, socket.gethostname(), os.getpid()),
            size,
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
        if client.rank == 0:
            refuse_temporary_storage(request.folder)
        spec = request.load()
        token = stack.enter_context(request.taking_folder()) if client.rank == 0 else ""
        token = client.broadcast("lock", token)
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
        terminal.show(Printed(for_terminal(f"error: {error}"), to_stderr=True))
    terminal.close(UNWIND_SECONDS)
    os._exit(error.exit_code)


def _share_with_ranks(
    env: WorkerEnv, address: tuple[str, int] | None, request: LaunchRequest
) -> tuple[str, int]:
    """Gives every rank the coordinator's host and port and the run's name, which rank 0 has."""
    if env.store is None:
        assert address
        return address
    if address:
        env.store.set("coordinator", json.dumps([*address, request.name]))
    host, port, request.name = json.loads(env.store.get("coordinator"))
    return host, port
