"""Launchers in which this process is a rank: inline, torchrun, and variables set by hand."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import json
import os
import socket
import sys
import time
from collections.abc import Callable

import torch.distributed as dist

from ray_ddp.engine.training import Ending
from ray_ddp.errors import InputError, RayDDPError
from ray_ddp.launch import machine
from ray_ddp.launch.hub import Address
from ray_ddp.launch.job import Request
from ray_ddp.launch.rank import Seat, listening_store, run_rank
from ray_ddp.launch.rank_link import UNWIND_SECONDS, RankLink
from ray_ddp.launch.signals import Signals
from ray_ddp.launch.supervisor import Supervisor, error_for
from ray_ddp.report.terminal import Terminal
from ray_ddp.store.lock import locked

VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
DEFAULT_START_SECONDS = 900
_launches = itertools.count()  # a script may call fit more than once


def launch_direct(
    request: Request,
    terminal: Terminal,
    signals: Signals,
    cleanup: contextlib.ExitStack,
    explain: Callable[[RayDDPError], RayDDPError],
) -> Ending:
    config, inline = request.config, request.config.launcher == "inline"
    rank, size, seat = (0, 1, Seat(machine.LOOPBACK)) if inline else _take_seat(request)
    timeout = None if inline else config.timeout  # a debugger may pause for as long as it likes
    supervisor = None
    if rank == 0:
        supervisor = Supervisor(terminal, seat.address, timeout, max_failures=None)
        supervisor.name_hosts = not machine.is_loopback(seat.address)
        supervisor.resume_hint = "" if request.was_named else request.how_to_resume()
        supervisor.begin(size)
        cleanup.callback(_close_after_others, supervisor)
    address = _share(seat, supervisor.hub.address if supervisor else None, request)

    def failure() -> RayDDPError:
        verdict = link.verdict or {"exit_code": 1, "text": "was lost", "unreachable": True}
        if supervisor:
            return supervisor.error or error_for(1, "the other ranks were lost.")
        if verdict.get("unreachable"):
            return error_for(1, f"rank 0 on {address.host} {verdict['text']}.")
        error = error_for(verdict["exit_code"], verdict["text"])
        error.reported = True
        return error

    def abandon() -> None:
        """The main thread is stuck in a collective or in the user's code, and cannot be unwound."""
        terminal.close()
        error = explain(failure())
        if not error.reported:
            print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(error.exit_code)

    link = RankLink(address, rank, timeout, abandon)

    def on_stop(number: int) -> bool:
        link.stop = number
        if supervisor and link.training:
            supervisor.request_stop(number)
        return link.training

    signals.on_stop = on_stop
    try:
        job = request.load()
        if rank == 0:
            cleanup.enter_context(locked(request.folder))
        run_rank(link, job, seat, request.folder if rank == 0 else None)
    except BaseException as error:  # also sys.exit in a recipe: the link must be closed
        link.leave_with(error)
    if link.ending is None:
        raise failure()
    return Ending(*link.ending)


def _close_after_others(supervisor: Supervisor) -> None:
    """They take their exit code from it."""
    members, deadline = supervisor.attempt.members, time.monotonic() + 2 * UNWIND_SECONDS
    while time.monotonic() < deadline and not (
        len(members) == supervisor.attempt.size and all(m.gone for m in members.values())
    ):
        time.sleep(0.01)
    supervisor.close()


def _share(seat: Seat, address: Address | None, request: Request) -> Address:
    """Rank 0's hub and run name, for every rank."""
    if seat.store is None:
        assert address
        return address
    if address:
        seat.store.set("hub", json.dumps([address, request.config.name]))
    shared, name = json.loads(seat.store.get("hub"))
    request.config = dataclasses.replace(request.config, name=name)
    return Address(*shared)


def _take_seat(request: Request) -> tuple[int, int, Seat]:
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
    return rank, size, Seat(address, store=store)


@functools.cache
def _launch_store(rank: int, master: str, port: int, wait: datetime.timedelta) -> dist.Store:
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if serves and master in (machine.LOOPBACK, "localhost"):
        return listening_store(machine.LOOPBACK, port, wait)
    return dist.TCPStore(master, port, is_master=serves, timeout=wait, wait_for_workers=False)
