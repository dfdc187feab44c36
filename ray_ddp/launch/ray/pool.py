"""Workers that hold a model and take tasks: a pool of Ray Data's actors, fed by the driver.

Ray Data places the actors, keeps them busy and replaces lost ones. One pipeline serves any number
of passes over any data, and no more is under way than the driver has submitted to the `TaskQueue`.
"""

import collections
import contextlib
import gc
import logging
import os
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
from ray_ddp.launch.ray.task_queue import IN_FLIGHT, TaskQueue
from ray_ddp.launch.ray.waiting import AUTOSCALER_START_SECONDS, START_SECONDS
from ray_ddp.utils.logs import warn_once

logger = logging.getLogger(__name__)

MOST_DEATHS = 3  # of workers on one task, after which it is tried once more
POLL_SECONDS, BEAT_SECONDS, CLOSE_SECONDS = 1.0, 2.0, 10.0
WHY_KILLED = "Most often that is a lack of memory: lower --batch-size or --num-workers."

Serve: TypeAlias = Callable[[bytes], bytes]  # from a task to its result; it must not raise


def _tickets(_: pa.Table, queue_name: str) -> Iterator[pa.Table]:
    """Yields each as it is handed out, and the same ones if Ray calls it again."""
    queue, known = ray.get_actor(queue_name), 0
    while True:
        count = ray.get(queue.tickets.remote(known))
        yield from (pa.table({"ticket": [number]}) for number in range(known, count))
        known = count


class Worker:
    """An actor of the pipeline. Ray restarts it with the same arguments, so they are plain."""

    def __init__(self, queue_name: str) -> None:
        self._queue, self._id = ray.get_actor(queue_name), ray.get_runtime_context().get_actor_id()
        self._handle = ray.get_runtime_context().current_actor
        self._serve: Serve | None = None

    def __call__(self, ticket: pa.Table) -> pa.Table:
        if self._serve is None:  # not before, since Ray Data gives up if a constructor is killed
            (start,) = ray.get(self._queue.join.remote(self._id, self._handle))
            self._serve = ray.get(start)()
            threading.Thread(target=self._beat, daemon=True).start()
        if taken := ray.get(self._queue.take.remote(self._id)):
            number, task = taken
            ray.get(self._queue.finish.remote(number, self._serve(task)))
        return ticket

    def _beat(self) -> None:
        while True:
            self._queue.beat.remote(self._id)
            time.sleep(BEAT_SECONDS)


class Pool:
    """Each task gives one result, however often it ran. Ray must be running."""

    def __init__(self, start: Callable[[], Serve], workers: int, need: cluster.Resources) -> None:
        """Each worker calls `start`, which must not raise."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        name = f"ray_ddp-queue-{secrets.token_hex(8)}"
        queue = ray.remote(TaskQueue).options(name=name, num_cpus=0, scheduling_strategy=here)
        self._queue = queue.remote(workers, MOST_DEATHS, [ray.put(start)])
        self._need, self._submitted, self._losses = need, 0, 0
        self._checked_at = time.monotonic()
        self._short_since: float | None = None
        self._name, self._workers, self._restarts = name, workers, 0
        self._start_pipeline()

    def submit(self, task: bytes) -> int:
        """Returns the number by which to ask for the result."""
        number, self._submitted = self._submitted, self._submitted + 1
        with _queue_needed():
            ray.get(self._queue.post.remote(number, task))
        return number

    def result(self, number: int) -> bytes:
        """Waits for it. Raises RayDDPError if workers keep dying, or there is no room for any."""
        result = None
        with _queue_needed():
            while result is None:
                if time.monotonic() - self._checked_at >= POLL_SECONDS:
                    self._check()
                    self._checked_at = time.monotonic()
                result = ray.get(self._queue.result.remote(number, POLL_SECONDS))
        self._restarts = 0
        return result

    def close(self) -> None:
        """Ends the pipeline, which fails without its queue, and any task that is under way."""
        with _compat.without_auto_init(), contextlib.suppress(ray.exceptions.RayError):
            for actor in (self._queue, *self._dismissed()):
                ray.kill(actor)
            self._thread.join(CLOSE_SECONDS)
            gc.collect()  # Ray Data leaves the actors that still wait for a place to that

    def _dismissed(self) -> list[ActorHandle]:
        return ray.get(self._queue.dismiss_workers.remote(), timeout=CLOSE_SECONDS)

    def _start_pipeline(self) -> None:
        self._failure: str | None = None
        with _queue_needed():
            ray.get(self._queue.begin_pipeline.remote())
        actors = ray.data.ActorPoolStrategy(
            size=self._workers, max_tasks_in_flight_per_actor=IN_FLIGHT
        )
        with _own_context():
            tickets = ray.data.from_items([0]).map_batches(
                _tickets, fn_args=[self._name], batch_size=None, batch_format="pyarrow", num_cpus=0
            )
            pipeline = tickets.map_batches(
                Worker, fn_constructor_args=[self._name], batch_size=1, batch_format="pyarrow",
                compute=actors, num_cpus=self._need["CPU"], num_gpus=self._need.get("GPU", 0),
            )  # fmt: skip
        self._thread = threading.Thread(target=self._run, args=[pipeline], daemon=True)
        # Ray's core prints an error about the way in which Ray Data makes any pool of actors.
        with _stderr_dropped():
            self._thread.start()
            ray.wait([self._queue.wait_for_reader.remote()], timeout=CLOSE_SECONDS)

    def _run(self, pipeline: ray.data.Dataset) -> None:
        try:
            used = pipeline.iter_batches(batch_size=None, batch_format="pyarrow")
            collections.deque(used, maxlen=0)
        except Exception as error:
            self._failure = str(error)

    def _check(self) -> None:
        if self._failure is not None:
            self._restarts += 1
            if self._restarts > MOST_DEATHS:
                raise RayDDPError(f"Ray Data fails again and again: {self._failure}")
            for actor in self._dismissed():
                ray.kill(actor)
            gc.collect()
            self._start_pipeline()
        state = ray.get(self._queue.check.remote())
        if state.failure:
            raise RayDDPError(f"{state.failure} {WHY_KILLED}")
        if state.losses > self._losses:
            logger.warning("Note: a worker was lost, and another takes its samples.")
            self._losses = state.losses
        if state.has_workers:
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
        "execution_no_progress_timeout_s": -1,  # an answer may take long, and a reader too
    }
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(setattr, context, name, getattr(context, name, None))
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
def _queue_needed() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise RayDDPError(f"Ray has failed on this node: {error}") from None
