"""The driver of a Ray launch: checks what it can, starts or joins Ray, and waits for the end."""

import contextlib
import os
import sys
import tempfile
import threading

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

# For Ray Train to end its workers; hurried after a second Ctrl-C, or when Ray itself has died.
RELEASE_SECONDS, HURRIED_RELEASE_SECONDS = 15, 1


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
        from ray_ddp.launch.ray.waiting import wait_for_standing_nodes, wait_until_over
        from ray_ddp.launch.ray.worker import Assignment

    with contextlib.ExitStack() as stack:
        if not config.verbose:
            stack.enter_context(ray_output_to_log(folder))
        signals.on_stop = lambda number: True  # later: Ray's start cannot be interrupted cleanly
        if starts_ray:
            terminal.say("Starting Ray", "dim")
            stack.enter_context(local.local_cluster(config.verbose))
        elif address:
            stack.enter_context(cluster.joined_cluster(address, config.verbose))
        signals.install()  # Ray has put in its own

        if not is_local:
            if not config.cpus_per_worker:
                wait_for_standing_nodes(terminal, given_up=lambda: signals.received > 0)
            cpus = config.cpus_per_worker or cluster.even_share(config)
        need = cluster.worker_resources(config, cpus)
        host = ray.util.get_node_ip_address()
        supervisor = Supervisor(terminal, host, config.timeout, config.max_failures)
        stack.callback(supervisor.close)
        supervisor.name_hosts = not is_local
        supervisor.resume_hint = "" if request.was_named else request.how_to_resume()
        signals.on_stop = supervisor.request_stop
        supervisor.signal = signals.received
        assignment = Assignment(
            config, recipe, job.bundle, folder.location, token, supervisor.hub.address, cpus,
            is_local, os.getcwd(), [os.path.abspath(entry) for entry in sys.path],
        )  # fmt: skip
        steering = Steering(supervisor)
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray_ddp-"))
        trainer = SupervisedTrainer(assignment, need, steering, scratch)

        controller = threading.Thread(target=trainer.run, name="ray-train", daemon=True)
        controller.start()
        patience = HURRIED_RELEASE_SECONDS
        try:
            wait_until_over(steering, config, need, is_local)
            if not (is_local and local.dead_daemon()):
                patience = RELEASE_SECONDS
        finally:
            supervisor.fail(TrainingError("the driver has left."))
            controller.join(patience)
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
