"""Agents and ranks without Ray or a model, which use the real client, checks and coordinator."""

import contextlib
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ray_ddp.errors import PeerLost
from ray_ddp.events import Notice, Placement, RunOutcome, RunStarted
from ray_ddp.launch import machine, preflight
from ray_ddp.launch.control import client as clients
from ray_ddp.launch.control.coordinator import Coordinator, Policy, State
from ray_ddp.launch.control.messages import Agent, Idle, Join, WorkersStarted, encode
from ray_ddp.launch.control.service import CoordinatorService
from ray_ddp.launch.control.transport import Connection
from tests.processes import wait_for

RANKS_A_HOST, RANKS_A_PROCESS = 8, 64
VICTIM, STEP = 1, 7


class Phase(NamedTuple):
    seconds: float
    cores: float  # that the coordinator's process used


class Outcome(NamedTuple):
    phases: dict[str, Phase]
    most_bytes: int  # that any rank received before it trained
    notices: list[str]


class Counting(Connection):
    received = 0

    def receive(self):
        replies = super().receive()
        self.received += sum(len(encode(each)) for each in replies)
        return replies


def fingerprints(files):
    shards = [[f"part-{n:05}.parquet", f"{n:032x}", "", "", f"{n:x}"] for n in range(files)]
    return {"train": {"samples": 10**6, "digest": "", "level": 0.0, "shards": shards}, "val": None}


def start_up(client, data):
    """Makes the exchanges of a launch on several hosts, with GPUs."""
    peers = client.gather("peers", (client.rank, machine.LOOPBACK, "0,1,2,3,4,5,6,7", None), None)
    assert [peer[0] // RANKS_A_HOST for peer in peers] == [client.rank // RANKS_A_HOST] * len(peers)
    client.broadcast("inherited", {})
    preflight.check_versions(client)
    preflight.check_reach(client, machine.LOOPBACK)
    client.broadcast("prepared", None)
    preflight.check_data(client, data)
    assert client.broadcast("store", (machine.LOOPBACK, client.rank)) == [machine.LOOPBACK, 0]
    for name in ("link", "linked"):
        client.barrier(name)


def run_rank(address, agent, news, data, is_killed):
    place, has_failed = news.assignment, threading.Event()
    join = Join(news.attempt, place.rank, agent.host, agent.worker, agent.node)
    client = clients.CoordinatorClient(address, join, place.size, None, lambda: None, True)
    client.interrupt, is_first = has_failed.set, news.attempt == agent.group
    start_up(client, data)
    received = client._connection.received
    if place.rank == 0:
        ranks = [Placement(agent.host, "cuda:0", 1)] * place.size
        client.emit(RunStarted("", "", "", 1, 1, "", 0 if is_first else STEP, ranks))
    client.begin_training(can_rescue=lambda: True, is_writing=lambda: False)
    if not is_first:
        client.barrier("last step")
        client.send_report(RunOutcome(None, {}))
    elif place.rank == VICTIM:
        is_killed.wait()
        client._connection.close()
        return received
    else:
        has_failed.wait()
        if client.offer_rescue(PeerLost(), STEP):
            client.end_rescue(saved=True)
    client.close()
    return received


def run_worker(address, worker, data, is_killed):
    host, latest, received = f"host-{worker // RANKS_A_HOST}", 0, 0
    agent = Agent(1, worker, host, host)
    with contextlib.closing(Connection(address)) as connection:
        connection.send(Idle(agent))
        while True:
            for news in connection.receive():
                if news.verdict:
                    return received
                if news.assignment and news.attempt > latest:
                    latest = news.attempt
                    received = max(received, run_rank(address, agent, news, data, is_killed))
                    connection.send(Idle(agent, latest))


def run_workers(address, workers, files, is_killed, results):
    machine.allow_open_files(4 * len(workers))
    threading.stack_size(1 << 19)
    sys.setswitchinterval(1)  # each thread that waits for the GIL would wake at this interval
    clients.Connection, data = Counting, fingerprints(files)
    versions, brief = preflight.versions(), preflight.abridged(data["train"])
    # The ranks of a process share this work, which would cost the simulation minutes.
    preflight.versions, preflight.abridged = lambda: versions, lambda whole: whole and brief
    with ThreadPoolExecutor(len(workers)) as pool:
        results.put(max(pool.map(lambda n: run_worker(address, n, data, is_killed), workers)))


def simulate(size, files, seconds):
    """Starts that many ranks, lets them beat for `seconds`, kills one, and starts them again."""
    machine.allow_open_files(2 * size)
    events, phases, context = [], {}, multiprocessing.get_context("forkserver")
    coordinator = Coordinator(events.append, Policy(300, 1))
    coordinator.handle(WorkersStarted(size))
    is_killed, results = context.Event(), context.SimpleQueue()

    def measure(name, condition):
        began, used = time.perf_counter(), time.process_time()
        wait_for(lambda: condition() or coordinator.error)
        assert not coordinator.error, coordinator.error
        taken = time.perf_counter() - began
        phases[name] = Phase(taken, (time.process_time() - used) / taken)

    with contextlib.closing(CoordinatorService(coordinator, machine.LOOPBACK, True)) as service:
        shares = [range(size)[n : n + RANKS_A_PROCESS] for n in range(0, size, RANKS_A_PROCESS)]
        for share in shares:
            given = service.address, share, files, is_killed, results
            context.Process(target=run_workers, args=given, daemon=True).start()
        wait_for(lambda: coordinator.workers)
        measure("start", lambda: coordinator.has_trained)
        until = time.monotonic() + seconds
        measure("training", lambda: time.monotonic() > until)
        is_killed.set()
        measure("rescue", lambda: coordinator.state is State.STARTING or coordinator.is_over)
        wait_for(lambda: coordinator.is_over)
        coordinator.outcome()
        most_bytes = max(results.get() for _ in shares)
    return Outcome(phases, most_bytes, [each.text for each in events if isinstance(each, Notice)])
