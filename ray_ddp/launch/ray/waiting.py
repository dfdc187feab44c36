"""The driver's waits for a cluster: each says what is awaited, and each is bounded."""

import time
from collections.abc import Callable

from ray_ddp.config import Config
from ray_ddp.errors import InputError, RayDDPError, TrainingError
from ray_ddp.events import Event, Notice
from ray_ddp.launch.ray import cluster
from ray_ddp.utils.wording import count

START_SECONDS, AUTOSCALER_START_SECONDS = 60, 900
REMINDER_SECONDS = 30


def wait_for_standing_nodes(emit: Callable[[Event], None], given_up: Callable[[], bool]) -> None:
    """`ray up` returns before its workers have joined, and ranks would crowd onto the head."""
    expected, deadline = cluster.standing_nodes(), time.monotonic() + START_SECONDS
    if (joined := cluster.alive_nodes()) < expected:
        state = f"{joined} of {count(expected, 'node')} joined"
        emit(Notice(f"Waiting up to {START_SECONDS} s for the autoscaler: {state}."))
    while cluster.alive_nodes() < expected and time.monotonic() < deadline and not given_up():
        time.sleep(0.5)


class WorkerWait:
    """One wait for workers, from its making until an attempt begins."""

    def __init__(
        self, emit: Callable[[Event], None], config: Config, need: cluster.Resources, scales: bool
    ) -> None:
        self._emit, self._need, self._scales = emit, need, scales
        self._least = config.workers[0]
        self._limit = config.start_timeout or (
            AUTOSCALER_START_SECONDS if scales else START_SECONDS
        )
        self._began_at = self._placed_at = time.monotonic()
        self._told_at = float("-inf")
        self._was_short = False

    def check(self, is_placed: bool, has_trained: bool) -> RayDDPError | None:
        """Call about once a second. Returns the error with which to give up, once it is time."""
        now = time.monotonic()
        if now - self._began_at > self._limit + AUTOSCALER_START_SECONDS:
            return TrainingError("the workers did not start. Run again with --verbose.")
        if is_placed:
            self._placed_at, self._was_short = now, False
            return None
        room = cluster.room_for(self._need, cluster.free_resources())
        # Twice in a row, since resources that were just given back show as free a little later.
        is_short, self._was_short = self._was_short and room < self._least, room < self._least
        if not is_short:
            return None
        each = " and ".join(f"{amount:g} {name}" for name, amount in self._need.items())
        state = f"{count(self._least, 'worker')} needed, with {each} each; {room} available"
        if now - self._told_at > REMINDER_SECONDS:
            self._told_at, source = now, "the autoscaler" if self._scales else "the cluster"
            self._emit(Notice(f"Waiting up to {self._limit:g} s for {source}: {state}."))
        if now - self._placed_at <= self._limit:
            return None
        fix = "Add nodes, lower --num-workers or --cpus-per-worker, or raise --start-timeout"
        kind = TrainingError if has_trained else InputError
        error = kind(f"after {self._limit:g} s: {state}. {fix}.")
        error.lacks_workers = True
        return error
