"""The actor with which a pool's tasks and results lie, on the driver's node.

Ray Data has no source that a driver can feed. So what goes through its pipeline are tickets, and a
worker that gets one takes the oldest task from the queue. Ray Data keeps a lost actor's tickets
until that actor has started again, which may be never, and the queue then hands out more.
"""

import asyncio
import collections
import contextlib
import time
from typing import NamedTuple

import ray
from ray.actor import ActorHandle

IN_FLIGHT = 2  # tickets that Ray Data gives to a worker at a time
SILENT_SECONDS = 15.0  # after which another worker gets the task too. The first result counts


class State(NamedTuple):
    has_workers: bool  # whether one has started
    losses: int
    failure: str | None  # why to give up


class TaskQueue:
    """Workers go by their actor's id, which a restart keeps."""

    def __init__(self, workers: int, most_deaths: int, start: list[ray.ObjectRef]) -> None:
        self._start = start  # in a list, so that Ray does not fetch it
        self._count, self._most_deaths = workers, most_deaths
        self._tasks: dict[int, bytes] = {}  # that have no result yet
        self._untaken: set[int] = set()
        self._results: dict[int, bytes] = {}
        self._deaths: collections.Counter[int] = collections.Counter()  # by the task
        self._workers: dict[str, ActorHandle] = {}
        self._held: dict[str, int] = {}
        self._heard_at: dict[str, float] = {}
        self._tickets = self._starts = self._losses = 0
        self._has_reader, self._was_asked, self._changed = False, False, asyncio.Condition()

    # The driver's calls.

    async def post(self, number: int, task: bytes) -> None:
        self._tasks[number] = task
        self._untaken.add(number)
        await self._add_ticket()

    async def result(self, number: int, seconds: float) -> bytes | None:
        """Gives it out once. Returns None if it has not come in that time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(lambda: number in self._results)
        return self._results.pop(number, None)

    async def check(self) -> State:
        """Call about once a second."""
        for worker, heard_at in list(self._heard_at.items()):
            if time.monotonic() - heard_at > SILENT_SECONDS:
                del self._heard_at[worker]
                await self._lose(worker)
        is_idle = any(self._held.get(each) not in self._tasks for each in self._heard_at)
        if is_idle and self._untaken and not self._was_asked:  # a lost worker has the tickets
            await self._add_ticket()
        self._was_asked, failure = False, None
        if self._starts > self._count * (self._most_deaths + 1):
            failure = "the workers die again and again as they load the model."
        elif max(self._deaths.values(), default=0) > self._most_deaths:
            failure = "one worker after another died on the same samples."
        return State(bool(self._workers), self._losses, failure)

    async def wait_for_reader(self) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: self._has_reader)

    async def begin_pipeline(self) -> None:
        """Has tickets ready for each open task, and spare ones on which the workers load."""
        self._untaken, self._has_reader = set(self._tasks), False
        self._tickets = len(self._tasks) + IN_FLIGHT * self._count

    async def dismiss_workers(self) -> list[ActorHandle]:
        self._heard_at.clear()
        return [self._workers.pop(worker) for worker in list(self._workers)]

    # The pipeline's calls.

    async def tickets(self, known: int) -> int:
        """Returns their count, once it is more than that."""
        async with self._changed:
            self._has_reader = True
            self._changed.notify_all()
            await self._changed.wait_for(lambda: self._tickets > known)
        return self._tickets

    async def join(self, worker: str, handle: ActorHandle) -> list[ray.ObjectRef]:
        if worker in self._workers:
            if self._held.get(worker) in self._tasks:
                self._deaths[self._held[worker]] += 1
            await self._lose(worker)
            self._held.pop(worker, None)
        self._workers[worker] = handle
        self._starts += 1
        return self._start

    async def beat(self, worker: str) -> None:
        self._heard_at[worker] = time.monotonic()

    async def take(self, worker: str) -> tuple[int, bytes] | None:
        self._starts, self._was_asked, self._heard_at[worker] = 0, True, time.monotonic()
        if not self._untaken:
            return None
        self._untaken.remove(number := min(self._untaken))
        self._held[worker] = number
        return number, self._tasks[number]

    async def finish(self, number: int, result: bytes) -> None:
        if self._tasks.pop(number, None) is not None:
            self._untaken.discard(number)
            self._deaths.pop(number, None)
            async with self._changed:
                self._results[number] = result
                self._changed.notify_all()

    async def _lose(self, worker: str) -> None:
        self._losses += 1
        if (number := self._held.get(worker)) in self._tasks:
            self._untaken.add(number)
            await self._add_ticket()

    async def _add_ticket(self) -> None:
        async with self._changed:
            self._tickets += 1
            self._changed.notify_all()
