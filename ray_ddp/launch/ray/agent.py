"""The function that Ray Train runs on each worker. It starts a rank for each attempt.

The rank is a process of its own, so the worker outlives it, and Ray need not start anything anew.
"""

import contextlib
import json
import multiprocessing.connection
import os
import signal
import socket
import sys
import time

import ray
import ray.train

from ray_ddp.errors import InputError
from ray_ddp.launch.control.client import UNWIND_SECONDS
from ray_ddp.launch.control.messages import Agent, Idle, Reply, Verdict
from ray_ddp.launch.control.transport import Connection
from ray_ddp.launch.fork_server import ForkedProcess, fork_server
from ray_ddp.launch.ray.backend import current_group
from ray_ddp.launch.ray.post_mortem import describe_crash, stderr_position
from ray_ddp.launch.ray.scheduling import leave_batch_policy
from ray_ddp.launch.ray.task import IN_RANK, Order, Site, WorkerTask
from ray_ddp.launch.ray.warm import RANK_MODULE

GRACE_SECONDS = 1.0  # for a rank to leave by itself, while the next attempt waits


class RestartWorkers(Exception):
    """Asks Ray Train for a new set of workers."""


def run_agent(task: WorkerTask) -> None:
    """Returns if the launch is over, and raises RestartWorkers if other workers are to go on."""
    leave_batch_policy()
    worker, site = ray.train.get_context().get_world_rank(), _site(task)
    agent = Agent(current_group(), worker, socket.gethostname(), site.node)
    try:
        connection = Connection(task.coordinator, probes_host=True)
    except OSError as error:
        raise InputError(
            f"host {agent.host} cannot reach the driver at {task.coordinator.host} "
            f"({error.strerror or error}). Allow TCP on all ports between the nodes."
        ) from None
    with contextlib.closing(connection), contextlib.ExitStack() as stack:
        if _Supervision(agent, connection, task, site, stack).run().retry:
            raise RestartWorkers


class _Supervision:
    """Follows the coordinator's news, and tells it when this worker's rank has ended."""

    def __init__(
        self,
        agent: Agent,
        connection: Connection,
        task: WorkerTask,
        site: Site,
        stack: contextlib.ExitStack,
    ) -> None:
        self._agent, self._connection, self._stack = agent, connection, stack
        self._task, self._site = task, site
        self._server = task.fork_server or self._start_server()
        self._news, self._is_connected = Reply(0), True
        self._process: ForkedProcess | None = None
        self._order: Order | None = None  # that the process is working on
        self._latest = 0  # attempt that this worker has had a rank in
        self._stderr_from = 0
        self._kill_at: float | None = None
        self._was_killed = self._has_ended_in_order = False

    def run(self) -> Verdict:
        """Returns the group's verdict once no rank is at work here."""
        self._send(Idle(self._agent))
        try:
            while self._order or not self._news.verdict:
                self._wait()
                if self._order is None and self._news.attempt > self._latest:
                    self._start()
        finally:
            if self._process:
                self._process.close()
        return self._news.verdict

    def _wait(self) -> None:
        process = self._process
        awaited: list = [self._connection] * self._is_connected
        awaited += [process, *[process.channel] * (not process.channel.closed)] if process else []
        seconds = self._kill_at and max(0.0, self._kill_at - time.monotonic())
        ready = multiprocessing.connection.wait(awaited, seconds)
        if self._connection in ready:
            self._hear()
        if process and process.channel in ready:
            self._hear_rank(process)
        if process and process in ready:
            self._poll(process)
        if self._process and self._kill_at and time.monotonic() >= self._kill_at:
            self._kill_at, self._was_killed = None, True
            self._process.kill()
            if self._news.verdict:  # nothing waits for its end
                self._order = None

    def _hear(self) -> None:
        before = self._news.attempt
        try:
            self._news = [self._news, *self._connection.receive()][-1]
        except OSError:  # Ray Train's controller finds out whether the driver has left too
            self._is_connected = False
            self._news = Reply(before, verdict=self._news.verdict or Verdict(retry=True))
        news = self._news
        if self._order is None:
            if news.attempt > before > 0 and not (news.assignment or news.verdict):
                self._send(Idle(self._agent, self._latest))
        elif (news.verdict or news.attempt > self._order.attempt) and not self._kill_at:
            is_last = news.verdict and not news.verdict.retry
            self._kill_at = time.monotonic() + (UNWIND_SECONDS if is_last else GRACE_SECONDS)

    def _hear_rank(self, process: ForkedProcess) -> None:
        """Once its attempt is over, a rank tells whether its process can serve again."""
        try:
            stays = process.channel.recv()
        except (EOFError, OSError):
            process.channel.close()
            return
        self._has_ended_in_order = not stays
        if stays and not self._was_killed:
            self._end_order(None)

    def _poll(self, process: ForkedProcess) -> None:
        try:
            if (code := process.poll()) is None:
                return
        except EOFError:
            code, self._server = -signal.SIGKILL, self._start_server()  # as `poll` has done to it
        process.close()
        self._process, crash = None, None
        if self._order and not (self._was_killed or self._has_ended_in_order):
            who = (
                f"Process {process.pid} (rank {self._order.place.rank} on host {self._agent.host})"
            )
            crash = describe_crash(who, code, self._stderr_from)
        self._end_order(crash)

    def _end_order(self, crash: str | None) -> None:
        if self._order:
            self._send(Idle(self._agent, self._order.attempt, crash))
        self._order, self._kill_at = None, None

    def _start(self) -> None:
        if (place := self._news.assignment) is None:
            return
        self._order = Order(self._news.attempt, place)
        self._latest, self._stderr_from = self._order.attempt, stderr_position()
        messages: list[object] = [self._order]
        if self._process is None:
            self._process, self._was_killed, self._has_ended_in_order = self._fork(), False, False
            messages[:0] = self._site, self._task
        with contextlib.suppress(OSError):  # if it has died, the server will tell
            for message in messages:
                self._process.channel.send(message)

    def _fork(self) -> ForkedProcess:
        with contextlib.suppress(OSError):
            return ForkedProcess(self._server)
        self._server = self._start_server()
        return ForkedProcess(self._server)

    def _start_server(self) -> str:
        changed = (self._site.variables | self._task.driver.variables).items()
        variables = {name: value for name, value in changed if value is not None}
        return self._stack.enter_context(fork_server(RANK_MODULE, variables, quiet=False))

    def _send(self, idle: Idle) -> None:
        with contextlib.suppress(OSError):  # which `_hear` meets too
            self._connection.send(idle)


def _site(task: WorkerTask) -> Site:
    context, gpu = ray.get_runtime_context(), None
    if task.config.use_gpu:
        own, visible = str(ray.get_gpu_ids()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu = visible.split(",").index(own) if visible else int(own)
    # A rank that uses Ray, as for Ray Data, joins this cluster as a driver of its own.
    joining = {
        IN_RANK: "1",
        "RAY_ADDRESS": context.gcs_address,
        "RAY_NAMESPACE": context.namespace,
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": dict(context.runtime_env)}),
        "RAY_LOG_TO_DRIVER": "0",
        "RAY_LOGGER_LEVEL": "warning",
    }
    return Site(
        node=context.get_node_id(),
        address=ray.util.get_node_ip_address(),
        gpu=gpu,
        directory=os.getcwd(),
        import_path=list(sys.path),
        variables=os.environ | joining,
    )
