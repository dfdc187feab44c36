"""The driver of a Ray launch: checks what it can, starts or joins Ray, and waits for the end."""

import contextlib
import functools
import logging
import os
import sys
import tempfile
from collections.abc import Callable

from ray_ddp.config import Config
from ray_ddp.errors import InputError, RayDDPError
from ray_ddp.events import Event, Notice, RunOutcome, StopReason, WarningRaised
from ray_ddp.launch import machine
from ray_ddp.launch.capture import notes_and_warnings_sent_to
from ray_ddp.launch.control.client import UNWIND_SECONDS
from ray_ddp.launch.control.coordinator import Coordinator, Policy
from ray_ddp.launch.control.service import CoordinatorService
from ray_ddp.launch.gpu import require_gpus
from ray_ddp.launch.ray import _compat, local
from ray_ddp.launch.ray.driver_process import DriverProcess
from ray_ddp.launch.ray.log_capture import logging_to
from ray_ddp.launch.ray.ray_data import names_ray_data, no_ray_started, require_room
from ray_ddp.launch.ray.session_folder import refuse_temporary_storage
from ray_ddp.launch.ray.task import WorkerTask
from ray_ddp.launch.ray.warm import shared_fork_server
from ray_ddp.launch.signals import Signals
from ray_ddp.launch.spec import LaunchRequest, check_before_start, running_users_code
from ray_ddp.packaging.bundle import bundle_for_workers
from ray_ddp.recipe import Recipe
from ray_ddp.report.terminal import Terminal
from ray_ddp.report.trackers.clients import client_variables
from ray_ddp.report.trackers.group import report_finished_run
from ray_ddp.script.spec import Script
from ray_ddp.utils.imports import collector_paused
from ray_ddp.utils.wording import count

logger = logging.getLogger(__name__)


def launch_on_ray(request: LaunchRequest, terminal: Terminal, signals: Signals) -> RunOutcome:
    """Trains on Ray's workers. This process holds the lock and runs the coordinator."""
    refuse_temporary_storage(request.folder)
    emit, steering = functools.partial(_show, terminal), request.steering
    driver = (steering and steering.driver) or DriverProcess.capture()
    with notes_and_warnings_sent_to(emit), contextlib.ExitStack() as stack:
        with collector_paused(for_good=request.command is not None):
            _compat.check_supported()
        import ray

        starts_ray = not ray.is_initialized() and not request.config.cluster_address
        is_local = starts_ray or local.is_running()
        cpus = local_share(request.config, emit) if is_local else request.config.cpus_per_worker
        # It imports while the recipe is checked and Ray starts.
        server = stack.enter_context(shared_fork_server(request.config)) if is_local else None
        server = steering.fork_server if steering else server
        machine.allow_open_files(2 * request.config.workers[1])  # for each agent and each rank
        with running_users_code("in the driver, before rank 0 started"):
            with no_ray_started():
                spec, folder = request.load(), request.folder
            token = stack.enter_context(request.taking_folder())
            if summary := check_before_start(spec, folder, data_is_here=is_local):
                report_finished_run(spec.config, folder, summary["steps"])
                return RunOutcome(None, summary, already_finished=True)
            recipe = bundle_for_workers(spec.recipe, request.recipe_spec)
        driver = driver.with_variables(client_variables(spec.config.report_to))

        policy = Policy(
            timeout=spec.config.timeout,
            max_failures=spec.config.max_failures,
            name_hosts=not is_local,
            resume_hint=request.resume_hint,
            least_workers=spec.config.workers[0] if spec.config.is_elastic else None,
            steering=steering,
        )
        coordinator = Coordinator(emit, policy)

        def on_stop(reason: StopReason) -> bool:
            coordinator.request_stop(reason)  # also now: Ray's start cannot be interrupted cleanly
            return True

        signals.on_stop = on_stop
        try:
            with logging_to(folder, spec.config.verbose), connected(spec.config, spec.recipe, emit):
                signals.install()  # Ray has put in its own
                cpus = cpus or _cluster_share(spec.config, emit, signals)
                if names_ray_data(spec.recipe):
                    cpus = _beside_ray_data(spec.config, cpus, emit)
                task = functools.partial(
                    WorkerTask,
                    config=spec.config,
                    recipe=recipe,
                    stored_recipe=spec.bundle,
                    folder=folder.location,
                    lock_token=token,
                    cpus=cpus,
                    data_is_ready=local.is_running(),
                    driver=driver.with_current_import_path(),
                    fork_server=server,
                )
                _train(task, coordinator, emit, request.command is not None, starts_ray)
            if (outcome := coordinator.outcome()).already_finished:
                # Rank 0 has tried too, but this machine may be the only one with the credentials.
                report_finished_run(spec.config, folder, outcome.summary["steps"])
            return outcome
        except RayDDPError as error:
            if coordinator.has_trained:
                request.record_failure(error)
            raise error from None


def connected(
    config: Config, recipe: Recipe | Script, emit: Callable[[Event], None]
) -> contextlib.AbstractContextManager[None]:
    """Starts or joins Ray for the block, unless the caller has done so."""
    import ray

    from ray_ddp.launch.ray import cluster

    if ray.is_initialized():
        return contextlib.nullcontext()
    if address := config.cluster_address:
        return cluster.joined_cluster(address, config.verbose)
    emit(Notice("Starting Ray", "dim"))
    store_bytes = None if names_ray_data(recipe) else local.OBJECT_STORE_BYTES
    return local.started(config.verbose, store_bytes)


def _train(
    make_task: Callable[..., WorkerTask],
    coordinator: Coordinator,
    emit: Callable[[Event], None],
    is_command: bool,
    ray_ends_too: bool,
) -> None:
    """Returns once the coordinator's launch is over and no rank can write any more."""
    with collector_paused(for_good=is_command):
        import ray

        from ray_ddp.launch.ray import cluster
        from ray_ddp.launch.ray.supervisor import Supervisor

    service = CoordinatorService(coordinator, ray.util.get_node_ip_address(), probes_hosts=True)
    with (
        contextlib.closing(service),
        tempfile.TemporaryDirectory(prefix="ray_ddp-", ignore_cleanup_errors=True) as scratch,
        _compat.without_auto_init(),
    ):
        task = make_task(coordinator=service.address, scratch=scratch)
        need = cluster.worker_resources(task.config, task.cpus)
        supervisor, gently = Supervisor(coordinator, emit, task, need), False
        try:
            supervisor.run()
            service.wait_for_ranks(2 * UNWIND_SECONDS)
            gently = not ray_ends_too
        finally:
            supervisor.close(gently)


def _show(terminal: Terminal, event: Event) -> None:
    """Ray's own warnings are not the user's to act on, so they go to the log."""
    rays = getattr(sys.modules.get("ray"), "__path__", ["\0"])[0] + os.sep
    if isinstance(event, WarningRaised) and event.filename.startswith(rays):
        logger.debug("%s: %s", event.category, event.text)
    else:
        terminal.show(event)


def _beside_ray_data(config: Config, cpus: float, emit: Callable[[Event], None]) -> float:
    """Returns each worker's CPUs. Raises InputError if Ray Data's tasks would wait for ever."""
    from ray_ddp.launch.ray import cluster

    if not config.cpus_per_worker:
        cpus /= 2
        emit(Notice("Note: half of the CPUs are left to Ray Data. --cpus-per-worker changes that."))
    require_room(config.workers[1], cluster.worker_resources(config, cpus).get("CPU", 0))
    return cpus


def _cluster_share(config: Config, emit: Callable[[Event], None], signals: Signals) -> float:
    from ray_ddp.launch.ray import cluster, waiting

    waiting.wait_for_standing_nodes(emit, given_up=lambda: signals.received is not None)
    return cluster.even_share(config)


def local_share(config: Config, emit: Callable[[Event], None]) -> float:
    """Returns each worker's CPUs. Raises InputError if this machine cannot take the workers."""
    cores, (least, most) = machine.usable_cores(), config.workers
    if config.use_gpu:
        require_gpus(least)
    cpus = config.cpus_per_worker or cores / most
    if cpus * least > cores + 1e-6:
        raise InputError(
            f"{count(least, 'worker')} with --cpus-per-worker {cpus:g} need {cpus * least:g} CPUs, "
            f"and this machine has {cores}. Lower one of them, or drop --cpus-per-worker."
        )
    if cpus < 1:
        emit(
            Notice(
                f"Note: {count(most, 'worker')} share {count(cores, 'CPU core')}, {cpus:.2g} each. "
                "The run is the same, but no faster than with one worker a core."
            )
        )
    return cpus
