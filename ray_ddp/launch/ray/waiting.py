"""The driver's waits: each says what is awaited, and each is bounded."""

import time
from collections.abc import Callable

from ray_ddp.config import Config
from ray_ddp.errors import InputError, TrainingError
from ray_ddp.launch.ray import cluster, local
from ray_ddp.launch.ray.trainer import Steering
from ray_ddp.report.terminal import Terminal, count

START_SECONDS, AUTOSCALER_START_SECONDS = 60, 900
REMINDER_SECONDS = 30


def wait_for_standing_nodes(terminal: Terminal, given_up: Callable[[], bool]) -> None:
    """`ray up` returns before its workers have joined, and ranks would crowd onto the head."""
    expected, deadline = cluster.standing_nodes(), time.monotonic() + START_SECONDS
    if (joined := cluster.alive_nodes()) < expected:
        terminal.note(
            f"Waiting up to {START_SECONDS} s for the autoscaler: "
            f"{joined} of {count(expected, 'node')} joined."
        )
    while cluster.alive_nodes() < expected and time.monotonic() < deadline and not given_up():
        time.sleep(0.5)


def wait_until_over(steering: Steering, config: Config, need: dict, is_local: bool) -> None:
    supervisor = steering.supervisor
    scales = not is_local and cluster.has_autoscaler()
    limit = config.start_timeout or (AUTOSCALER_START_SECONDS if scales else START_SECONDS)
    least, terminal = config.workers[0], supervisor.terminal
    unplaced_since = idle_since = looked_at = time.monotonic()
    told_at = float("-inf")
    while not supervisor.over:
        time.sleep(0.02)
        now = time.monotonic()
        if is_local and (daemon := local.dead_daemon()):
            supervisor.fail(TrainingError(f"Ray's {daemon} process was lost."))
        if supervisor.attempt.ended is None:
            idle_since = now
        elif now - idle_since > limit + AUTOSCALER_START_SECONDS:
            supervisor.fail(TrainingError("the workers did not start. Run again with --verbose."))
        if steering.placed:
            unplaced_since = now
        elif min(now - unplaced_since, now - looked_at) > 1:
            looked_at, room = now, cluster.room_for(need, cluster.free_resources())
            each = " and ".join(f"{amount:g} {name}" for name, amount in need.items())
            state = f"{count(least, 'worker')} needed, with {each} each; {room} available"
            if room < least and now - unplaced_since > limit:
                kind = TrainingError if terminal.has_plan else InputError
                fix = (
                    "Add nodes, lower --num-workers or --cpus-per-worker, or raise --start-timeout"
                )
                supervisor.fail(kind(f"after {limit:g} s: {state}. {fix}."))
            elif room < least and now - told_at > REMINDER_SECONDS:
                told_at, source = now, "the autoscaler" if scales else "the cluster"
                terminal.note(f"Waiting up to {limit:g} s for {source}: {state}.")
