"""A sweep from start to end: checks what it can, starts or joins Ray, and tells how it ended."""

import contextlib
import dataclasses
import inspect
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ray_ddp.config import Config
from ray_ddp.data.seeding import preserved_generators
from ray_ddp.errors import InputError, RunStopped, TrainingError
from ray_ddp.events import Event, LiveTable, Notice, StopReason
from ray_ddp.launch.capture import notes_and_warnings_sent_to
from ray_ddp.launch.fit import with_recipe
from ray_ddp.launch.ray import _compat, local
from ray_ddp.launch.ray.driver import connected
from ray_ddp.launch.ray.driver_process import DriverProcess
from ray_ddp.launch.ray.log_capture import logging_to
from ray_ddp.launch.ray.ray_data import names_ray_data, no_ray_started
from ray_ddp.launch.ray.session_folder import refuse_temporary_storage
from ray_ddp.launch.ray.warm import shared_fork_server
from ray_ddp.launch.signals import Signals
from ray_ddp.launch.spec import LaunchRequest, running_users_code
from ray_ddp.packaging.bundle import bundle_for_workers
from ray_ddp.packaging.resolve import find_recipe
from ray_ddp.recipe import Recipe
from ray_ddp.report.terminal import Terminal
from ray_ddp.script.spec import Script
from ray_ddp.store.folder import Location
from ray_ddp.store.lock import locked
from ray_ddp.store.run import BUNDLE
from ray_ddp.sweeps import table
from ray_ddp.sweeps.opening import check_trials, open_record
from ray_ddp.sweeps.plan import Plan, own_keywords
from ray_ddp.sweeps.record import Record, Status
from ray_ddp.sweeps.result import SweepResult, result_lines, result_of
from ray_ddp.sweeps.schedulers import build_scheduler
from ray_ddp.sweeps.settings import SweepSettings
from ray_ddp.sweeps.space import Space, Values


def run_sweep(
    recipe: Recipe | Location | Callable[..., object] | None = None,
    *,
    search: Mapping[str, object] | None = None,
    **settings: object,
) -> SweepResult:
    """Trains a run for each trial of a search, or goes on with the sweep of the same `name`.

    Args:
        recipe: As for `fit`. A function gets the searched values as keywords.
        search: For each setting or option, a list of values or a range such as "1e-4:1e-1".
        settings: The keywords of `fit`, and the flags of `python -m ray_ddp.sweep --help`.

    Raises:
        InputError: If the settings, the recipe or the data cannot be used.
        TrainingError: If no trial has come to a score. One that fails does not end the sweep.
        RunStopped: If Ctrl-C, SIGTERM or SIGHUP stops the sweep.
    """
    given, trained = with_recipe(recipe, settings | ({"search": search} if search else {}))
    return launch_sweep(given, trained)


def launch_sweep(
    given: dict[str, object], trained: Recipe | Script | None, command: list[str] | None = None
) -> SweepResult:
    """Is `run_sweep` for gathered settings. `command` is the command line, when there was one."""
    settings = SweepSettings.taken_from(given)
    request = LaunchRequest(Config.from_settings(given), trained, command, function="run_sweep")
    if request.launcher == "torchrun":
        raise InputError("a sweep starts its own workers on Ray. Start it once, without torchrun.")
    given.pop("name", None)
    terminal = Terminal()
    with (
        contextlib.closing(terminal),
        contextlib.closing(request),
        notes_and_warnings_sent_to(terminal.show),
        Signals() as signals,
        preserved_generators(),
        contextlib.ExitStack() as stack,
    ):
        sweep = _Sweep(request, settings, given, terminal.show, stack)
        try:
            if sweep.record.with_status(Status.WAITING):
                sweep.run(signals)
        finally:
            terminal.show(LiveTable([]))
            for line in table.table_lines(sweep.record, sweep.record.ranked()):
                terminal.show(Notice(line, None))
        return sweep.finish(signals.received)


class _Sweep:
    """Making it takes the folder's lock, which `stack` gives back."""

    def __init__(
        self,
        request: LaunchRequest,
        settings: SweepSettings,
        given: Mapping[str, object],
        show: Callable[[Event], None],
        stack: contextlib.ExitStack,
    ) -> None:
        self._request, self._settings, self._show = request, settings, show
        self._folder = folder = request.folder
        self._plan, self._driver = Plan(given, folder.location), DriverProcess.capture()
        refuse_temporary_storage(folder)
        _compat.check_supported()
        with running_users_code("before any trial started"), no_ray_started():
            self._recipe = recipe = request.recipe or find_recipe(request.config.recipe)[0]
            code = request.code_of(recipe)
            self._bundle = bundle_for_workers(recipe, request.recipe_spec)
        self._space = Space(settings.search, recipe.options if isinstance(recipe, Recipe) else None)
        drawn = self._space.draw(settings.trials, request.config.seed or 0)
        self._refuse_unusable(drawn)

        stack.enter_context(locked(folder, Record.read))
        self.record = open_record(folder, request.config, code, settings, drawn)
        seed = request.config.seed or 0
        self._scheduler = build_scheduler(settings, self.record, self._space, seed)
        import ray

        starts_ray = not (ray.is_initialized() or request.config.cluster_address)
        is_here = starts_ray or local.is_running() or request.launcher == "inline"
        check_trials(folder, self._plan, self.record, request.recipe, is_here)
        folder.retry_seconds = request.config.storage_timeout
        is_unsettled = bool(self.record.with_status(Status.PAUSED))
        self._scheduler.update()
        if is_unsettled or self.record.with_status(Status.WAITING):
            self.record.write(folder, with_copy=True)  # first, since it makes the folder ours
            folder.write(BUNDLE, code)

    def run(self, signals: Signals) -> None:
        """Returns when no trial has work left, or all have been stopped."""
        request, record, show = self._request, self.record, self._show

        def on_stop(reason: StopReason) -> bool:
            show(Notice("Saving the trials."))
            return True

        signals.on_stop = on_stop
        with contextlib.ExitStack() as stack:
            stack.enter_context(logging_to(self._folder, request.config.verbose))
            stack.enter_context(connected(request.config, self._recipe, show))
            signals.install()  # Ray has put in its own
            from ray_ddp.sweeps import progress, trial, tuner

            largest = self._largest()
            share = tuner.share_for(
                largest,
                sum(each.parent is None for each in record.trials),
                self._settings.max_concurrent_trials,
                names_ray_data(self._recipe),
                show,
                signals,
            )
            record.cpus_per_worker = share.cpus
            plan = dataclasses.replace(
                self._plan.with_cpus(share.cpus), trials_at_once=share.trials
            )
            for line in table.plan_lines(self._folder, record, self._space, share.trials, largest):
                show(Notice(line, None))
            if request.resume_hint:
                show(Notice(request.resume_hint, "dim"))
            server = None
            if local.is_running() and request.launcher == "ray":
                config = dataclasses.replace(largest, cpus_per_worker=share.cpus)
                server = stack.enter_context(shared_fork_server(config))
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray_ddp-")))
            best = self._recipe.best if isinstance(self._recipe, Recipe) else None
            state = progress.Progress(
                record,
                self._folder,
                self._scheduler,
                self._settings.metric or best or None,
                share.trials,
                request.config.max_failures,
                scratch,
                signals,
                show,
            )
            driver = self._driver.with_current_import_path()
            shared = trial.Shared(plan, self._bundle, driver, _variables(), server, scratch)
            if not state.is_over:  # as after a signal while Ray was starting
                with _compat.without_auto_init():
                    tuner.run_trials(state, shared, largest, share)
        if state.error:
            raise state.error

    def finish(self, stop: StopReason | None) -> SweepResult:
        record, request = self.record, self._request
        if stop and record.with_status(Status.WAITING, Status.RUNNING, Status.PAUSED):
            message = f"stopped, with every trial saved.\n{request.how_to_resume()}"
            raise RunStopped(message, stop.signal_number)
        if not record.is_sound(best := record.ranked()[0]):
            raise TrainingError(f"no trial has a result. {table.ending_line(record, best)}")
        plan = self._plan.with_cpus(record.cpus_per_worker)
        commands = plan.commands(record, best, request.recipe)
        for line, style in result_lines(self._folder, record, commands):
            self._show(Notice(line, style))
        return result_of(self._folder, request.name, record, commands)

    def _largest(self) -> Config:
        """Returns settings with as many workers and CPUs as any trial has."""
        configs = [self._request.config]
        for each in self.record.trials:
            sized = {
                k: v for k, v in each.values.items() if k in ("num_workers", "cpus_per_worker")
            }
            configs.append(dataclasses.replace(configs[0], **sized))  # type: ignore[arg-type]
        return dataclasses.replace(
            configs[0],
            num_workers=max((each.workers for each in configs[1:]), key=lambda pair: pair[1]),
            cpus_per_worker=max(each.cpus_per_worker or 0 for each in configs[1:]) or None,
        )

    def _refuse_unusable(self, drawn: Sequence[Values]) -> None:
        dimensions = self._space.dimensions.values()
        can_fork = len(drawn) > 1 and any(each.is_fractional for each in dimensions)
        if self._settings.scheduler == "pbt" and not can_fork:
            raise InputError(
                "--scheduler pbt needs at least two trials, and changes only fractional numbers "
                "such as a learning rate. Search one, as in --search lr=1e-4:1e-1."
            )
        if isinstance(self._recipe, Script) and self._recipe.function:
            try:
                inspect.signature(self._recipe.function).bind(**own_keywords(drawn[0]))
            except TypeError as error:
                raise InputError(
                    f"the function must take the searched values as keywords: {error}."
                ) from None


def _variables() -> dict[str, str]:
    """Returns this process's environment, which a cluster that was started elsewhere lacks."""
    names = (
        n for n in os.environ if n.startswith("RAY_DDP_") or not local.WORKERS_OWN.fullmatch(n)
    )
    return {name: os.environ[name] for name in names}
