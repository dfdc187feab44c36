"""The driver of a Ray launch: checks what it can, starts or joins Ray, and waits for the end."""

import contextlib
import os
import sys
import tempfile
import threading
import time
from typing import TYPE_CHECKING

from ray_ddp.config import Config
from ray_ddp.engine.training import Ending
from ray_ddp.errors import InputError, TrainingError
from ray_ddp.imports import collector_paused
from ray_ddp.launch import machine
from ray_ddp.launch.job import Request, check_before_start, running_users_code
from ray_ddp.launch.ray import local
from ray_ddp.launch.ray.chatter import ray_output_to_log
from ray_ddp.launch.signals import Signals
from ray_ddp.launch.supervisor import Supervisor
from ray_ddp.report.terminal import Terminal, count
from ray_ddp.store.folder import DiskFolder
from ray_ddp.store.lock import locked

if TYPE_CHECKING:
    from ray_ddp.launch.ray.trainer import Steering

START_SECONDS, AUTOSCALER_START_SECONDS = 60, 900
REMINDER_SECONDS = 30
RELEASE_SECONDS = 15  # for Ray Train to give back a shared cluster's resources


def launch_ray(
    request: Request, terminal: Terminal, signals: Signals, cleanup: contextlib.ExitStack
) -> Ending:
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    address = None if connected else request.config.address or os.environ.get("RAY_ADDRESS")
    starts_ray = not connected and address in (None, "", "local")
    is_local = starts_ray or local.is_running()
    if is_local:
        cpus = _local_share(request.config, terminal)
    with running_users_code("in the driver, before rank 0 started"):
        job = request.load()
        config, folder = job.config, request.folder
        token = cleanup.enter_context(locked(folder))
        if summary := check_before_start(job, folder, data_is_here=is_local):
            return Ending(0, summary, trained=False)
        recipe = job.bundle_for_workers()
    if isinstance(folder, DiskFolder) and "working_dir_files" in folder.root.parts:
        terminal.note("Note: Ray deletes this run's folder after the job. Set --storage-path.")

    with collector_paused(for_good=request.command is not None):
        import ray

        from ray_ddp.launch.ray import cluster
        from ray_ddp.launch.ray.trainer import Steering, SupervisedTrainer
        from ray_ddp.launch.ray.worker import Assignment

    with contextlib.ExitStack() as stack:
        if not config.verbose:
            stack.enter_context(ray_output_to_log(folder))
        early_signals: list[int] = []  # Ray's start cannot be interrupted cleanly
        signals.on_stop = lambda number: not early_signals.append(number)  # type: ignore[func-returns-value]
        if starts_ray:
            terminal.say("Starting Ray", "dim")
            stack.enter_context(local.local_cluster(config.verbose))
        elif address:
            stack.enter_context(cluster.joined_cluster(address, config.verbose))
        signals.install()  # Ray has put in its own

        if not is_local:
            cpus = config.cpus_per_worker or cluster.even_share(config)
        need = cluster.worker_resources(config, cpus)
        host = ray.util.get_node_ip_address()
        supervisor = Supervisor(terminal, host, config.timeout, config.max_failures)
        stack.callback(supervisor.close)
        supervisor.name_hosts = not is_local
        supervisor.resume_hint = "" if request.was_named else request.how_to_resume()
        signals.on_stop = supervisor.request_stop
        supervisor.signal = supervisor.signal or next(iter(early_signals), 0)
        assignment = Assignment(
            config, recipe, job.bundle, folder.location, token, supervisor.hub.address, cpus,
            os.getcwd(), [os.path.abspath(entry) for entry in sys.path],
        )  # fmt: skip
        steering = Steering(supervisor)
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray_ddp-"))
        trainer = SupervisedTrainer(assignment, need, steering, scratch)

        def control() -> None:
            try:
                trainer.fit()
            except Exception as error:
                supervisor.fail(TrainingError(f"Ray Train failed: {error}"))

        controller = threading.Thread(target=control, name="ray-train", daemon=True)
        controller.start()
        _wait(supervisor, steering, config, need, is_local)
        # Our own cluster is about to be ended whole, but Ray must not be in use by then.
        controller.join(RELEASE_SECONDS)
        return supervisor.outcome()


def _local_share(config: Config, terminal: Terminal) -> float:
    cores, (least, most) = machine.usable_cores(), config.workers
    if config.use_gpu:
        machine.require_gpus(least)
    cpus = config.cpus_per_worker or cores / most
    if cpus * least > cores + 1e-6:
        raise InputError(
            f"{count(least, 'worker')} with --cpus-per-worker {cpus:g} need {cpus * least:g} CPUs, "
            f"and this machine has {cores}. Lower one of them, or drop --cpus-per-worker."
        )
    if cpus < 1:
        terminal.note(
            f"Note: {count(most, 'worker')} share {count(cores, 'CPU core')}, {cpus:.2g} each. "
            "The run is the same, but no faster than with one worker a core."
        )
    return cpus


def _wait(
    supervisor: Supervisor, steering: "Steering", config: Config, need: dict, is_local: bool
) -> None:
    """Until the run is over. Meanwhile says what is awaited, and bounds that wait."""
    from ray_ddp.launch.ray import cluster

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
