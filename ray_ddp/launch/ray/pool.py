"""Workers that hold a model and take tasks: a pool of Ray Data's actors, fed by the driver.

Ray Data places the actors, deals out the tasks, replaces a lost actor and repeats its task. It has
no source that a driver can feed, so the tasks lie with a small actor, the desk, and only their
numbers go through the pipeline. One pipeline thus serves any number of passes over any data, and
no more is under way than the driver has submitted.
"""

import asyncio
import collections
import contextlib
import gc
import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

import pyarrow as pa
import ray
import ray.data
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_ddp.errors import InputError, RayDDPError
from ray_ddp.launch.ray import _compat, cluster
from ray_ddp.launch.ray.waiting import AUTOSCALER_START_SECONDS, START_SECONDS
from ray_ddp.utils.logs import warn_once

logger = logging.getLogger(__name__)

MAX_TRIES = 4  # of a task or a start, each of which has ended a worker
POLL_SECONDS, CLOSE_SECONDS = 1.0, 10.0
WHY_KILLED = "Most often that is a lack of memory: lower --batch-size or --num-workers."

Serve: TypeAlias = Callable[[bytes], bytes]  # from a task to its result; it must not raise


class Desk:
    """Holds the tasks that have no result yet, and counts the workers that were lost."""

    def __init__(self, workers: int, tries: int, start: list[ray.ObjectRef]) -> None:
        self._most_tries = tries
        self._start = start  # in a list, so that Ray does not fetch it
        self._workers: list[ActorHandle] = []
        self._tasks: dict[int, bytes] = {}
        self._tries: collections.Counter[int] = collections.Counter()
        self._posted, self._changed, self._has_reader = 0, asyncio.Condition(), asyncio.Event()
        self._most_starting, self._starting, self._repeats = workers * tries, 0, 0

    async def post(self, task: bytes, done: list[int]) -> None:
        for number in done:
            del self._tasks[number], self._tries[number]
        async with self._changed:
            self._tasks[self._posted] = task
            self._posted += 1
            self._changed.notify_all()

    async def wait_for(self, number: int) -> int:
        """Returns the count of tasks, once that one is among them."""
        self._has_reader.set()
        async with self._changed:
            await self._changed.wait_for(lambda: number < self._posted)
        return self._posted

    async def wait_for_reader(self) -> None:
        await self._has_reader.wait()

    async def take(self, number: int) -> bytes | None:
        """Returns None for a task that is done, which Ray may repeat after losing a node."""
        if number in self._tasks:
            self._tries[number] += 1
            self._repeats += self._tries[number] > 1
        return self._tasks.get(number)

    async def join(self, worker: ActorHandle) -> list[ray.ObjectRef]:
        self._workers.append(worker)
        self._starting += 1
        return self._start

    async def note_ready(self) -> None:
        self._starting = 0

    async def workers(self) -> list[ActorHandle]:
        return self._workers

    async def state(self) -> tuple[bool, int, str | None]:
        """Returns whether a worker has started, the count of repeats, and any cause to give up."""
        failure = None
        if self._starting > self._most_starting:
            failure = "the workers die again and again as they load the model."
        elif max(self._tries.values(), default=0) > self._most_tries:
            failure = "one worker after another died on the same samples."
        return bool(self._workers), self._repeats, failure


def _numbers(_: pa.Table, desk_name: str) -> Iterator[pa.Table]:
    """Yields each task's number as it is posted, and the same ones if Ray calls it again."""
    desk, first = ray.get_actor(desk_name), 0
    while True:
        posted = ray.get(desk.wait_for.remote(first))
        yield from (pa.table({"number": [number]}) for number in range(first, posted))
        first = posted


class Worker:
    """An actor of the pipeline. Ray restarts it with the same arguments, so they are plain."""

    def __init__(self, desk_name: str) -> None:
        self._desk = ray.get_actor(desk_name)
        (start,) = ray.get(self._desk.join.remote(ray.get_runtime_context().current_actor))
        self._serve: Serve = ray.get(start)()
        ray.get(self._desk.note_ready.remote())

    def __call__(self, numbers: pa.Table) -> pa.Table:
        tasks = (ray.get(self._desk.take.remote(n)) for n in numbers["number"].to_pylist())
        results = pa.array([task and self._serve(task) for task in tasks], pa.large_binary())
        return numbers.append_column("result", results)


class Pool:
    """Each task gives one result, however often it ran. Ray must be running."""

    def __init__(self, start: Callable[[], Serve], workers: int, need: cluster.Resources) -> None:
        """Each worker calls `start`, which must not raise."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        name = f"ray_ddp-desk-{secrets.token_hex(8)}"
        desk = ray.remote(Desk).options(name=name, num_cpus=0, scheduling_strategy=here)
        self._desk = desk.remote(workers, MAX_TRIES, [ray.put(start)])
        self._need, self._submitted, self._repeats = need, 0, 0
        self._open: set[int] = set()
        self._results: dict[int, bytes] = {}
        self._done: list[int] = []  # of which the desk has yet to hear
        self._arrivals: queue.SimpleQueue[pa.Table | str] = queue.SimpleQueue()
        self._checked_at = time.monotonic()
        self._short_since: float | None = None
        with _own_context():
            pipeline = (
                ray.data.from_items([0])
                .map_batches(
                    _numbers, fn_args=[name], batch_size=None, batch_format="pyarrow", num_cpus=0
                )
                .map_batches(
                    Worker, fn_constructor_args=[name], batch_size=1, batch_format="pyarrow",
                    num_cpus=need["CPU"], num_gpus=need.get("GPU", 0),
                    compute=ray.data.ActorPoolStrategy(
                        size=workers, max_tasks_in_flight_per_actor=2
                    ),
                )
            )  # fmt: skip
        self._thread = threading.Thread(target=self._collect, args=[pipeline], daemon=True)
        # Ray's core prints an error about the way in which Ray Data makes any pool of actors.
        with _stderr_dropped():
            self._thread.start()
            ray.wait([self._desk.wait_for_reader.remote()], timeout=CLOSE_SECONDS)

    def submit(self, task: bytes) -> int:
        """Returns the number by which to ask for the result."""
        with _desk_needed():
            ray.get(self._desk.post.remote(task, self._done))
        self._open.add(number := self._submitted)
        self._submitted, self._done = number + 1, []
        return number

    def result(self, number: int) -> bytes:
        """Waits for it. Raises RayDDPError if workers keep dying, or there is no room for any."""
        while number not in self._results:
            with contextlib.suppress(queue.Empty):
                self._receive(self._arrivals.get(timeout=POLL_SECONDS))
            if time.monotonic() - self._checked_at >= POLL_SECONDS:
                self._check()
                self._checked_at = time.monotonic()
        return self._results.pop(number)

    def close(self) -> None:
        """Ends the pipeline, which fails without its desk, and any task that is under way."""
        with _compat.without_auto_init(), contextlib.suppress(ray.exceptions.RayError):
            workers = ray.get(self._desk.workers.remote(), timeout=CLOSE_SECONDS)
            for actor in (self._desk, *workers):
                ray.kill(actor)
            self._thread.join(CLOSE_SECONDS)
            gc.collect()  # Ray Data leaves the actors that still wait for a place to that

    def _collect(self, pipeline: ray.data.Dataset) -> None:
        try:
            for table in pipeline.iter_batches(
                batch_size=None, batch_format="pyarrow", prefetch_batches=0
            ):
                self._arrivals.put(table)
        except Exception as error:
            self._arrivals.put(str(error))

    def _receive(self, arrival: pa.Table | str) -> None:
        if isinstance(arrival, str):
            raise RayDDPError(f"Ray Data has failed: {arrival}")
        for row in arrival.to_pylist():
            if row["number"] in self._open:
                self._open.remove(row["number"])
                self._results[row["number"]] = row["result"]
                self._done.append(row["number"])

    def _check(self) -> None:
        with _desk_needed():
            has_started, repeats, failure = ray.get(self._desk.state.remote())
        if failure:
            raise RayDDPError(f"{failure} {WHY_KILLED}")
        if repeats > self._repeats:
            logger.warning("Note: a worker was lost, and another takes its samples again.")
            self._repeats = repeats
        if has_started:
            self._bound_wait(not cluster.nodes_for(self._need))
        else:
            self._bound_wait(not cluster.room_for(self._need, cluster.free_resources()))

    def _bound_wait(self, is_short: bool) -> None:
        """Ray Data would wait for ever for a worker's resources."""
        if not is_short:
            self._short_since = None
            return
        self._short_since = self._short_since or time.monotonic()
        waited = time.monotonic() - self._short_since
        limit = AUTOSCALER_START_SECONDS if cluster.has_autoscaler() else START_SECONDS
        each = " and ".join(f"{amount:g} {name}" for name, amount in self._need.items())
        if waited > limit:
            raise InputError(
                f"after {limit} s the cluster has no room for a worker with {each}. Add a node, "
                "or drop --num-workers."
            )
        if waited > limit / 6:
            warn_once(f"Waiting up to {limit} s for room for a worker with {each}.")


@contextlib.contextmanager
def running_pool(
    start: Callable[[], Serve], workers: int, need: cluster.Resources
) -> Iterator[Pool]:
    with contextlib.closing(Pool(start, workers, need)) as pool:
        yield pool


@contextlib.contextmanager
def _own_context() -> Iterator[None]:
    """Datasets that are made in the block keep these settings, and the user's stay as they are."""
    context = ray.data.DataContext.get_current()
    settings = {
        "target_max_block_size": 1,  # each row goes on at once, in a block of its own
        "enable_progress_bars": False,
        "enable_operator_progress_bars": False,
        "print_on_execution_start": False,
    }
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(setattr, context, name, getattr(context, name))
            setattr(context, name, value)
        yield


@contextlib.contextmanager
def _stderr_dropped() -> Iterator[None]:
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


@contextlib.contextmanager
def _desk_needed() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise RayDDPError(f"Ray has failed on this node: {error}") from None
