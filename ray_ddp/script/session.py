"""A script from its first line to its last, on one rank."""

import contextlib
import dataclasses
import logging
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

import torch
import torch.distributed as dist

from ray_ddp.checkpoint.code import Code
from ray_ddp.config import ResolvedConfig
from ray_ddp.data.streams.entropy import derived_entropy
from ray_ddp.engine.calls import splitters
from ray_ddp.errors import InputError, RunStopped
from ray_ddp.events import RunOutcome
from ray_ddp.parallel.lockstep import LockstepWorld
from ray_ddp.report.trackers.group import Trackers
from ray_ddp.script.files import saving_atomically
from ray_ddp.script.generators import SEEDS, seed_script
from ray_ddp.script.loops import LeaveScript
from ray_ddp.script.records import Launch
from ray_ddp.script.registry import WITHOUT_DDP
from ray_ddp.script.run import ScriptRun
from ray_ddp.script.spec import Script
from ray_ddp.script.trial_copies import saving_for_trial
from ray_ddp.script.trial_files import Ledger
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import Folder
from ray_ddp.utils.patching import patched
from ray_ddp.utils.torch_settings import get_torch_settings, set_torch_settings

logger = logging.getLogger(__name__)
sessions: list["Session"] = []  # the one under way in this process, if any


class Session:
    """Runs the script, and answers its call of `start`. `on_start` is called as that comes."""

    def __init__(self, script: Script, launch: Launch, on_start: Callable[[], object]) -> None:
        self.script, self.launch, self._on_start = script, launch, on_start
        self.run: ScriptRun | None = None
        self._before_start, self._cleanup = contextlib.ExitStack(), contextlib.ExitStack()
        self._is_seeded = False
        trial = None if launch.config.allow_inexact else launch.config.trial
        self._ledger = Ledger(trial, launch.folder) if trial and trial.labels else None

    def execute(self) -> RunOutcome:
        with self._cleanup, self._before_start:
            if self._ledger:
                self._cleanup.enter_context(self._ledger.watching())
            try:
                if self.script.is_running:
                    assert self.script.function
                    self.script.function()
                else:
                    self._from_the_top(self.launch.config.seed or 0)
            except LeaveScript:
                pass
            except SystemExit as ending:
                if ending.code and not (self.run and self.run.loops.stop):
                    is_status = isinstance(ending.code, int)
                    said = f" with status {ending.code}." if is_status else f": {ending.code}"
                    raise InputError(f"the script has exited{said}") from None
        if self.run is None:
            raise InputError(
                "the script has ended without a run. Add run = ray_ddp.start(model=model, "
                "optimizer=optimizer) before its loop, or pass a recipe's file as --recipe."
            )
        with self.launch.world.monitor.extend_timeout():
            return self.run.finish()

    def start(self, named: Mapping[str, object], package: str) -> ScriptRun:
        if self.run:
            raise InputError(
                "the script calls ray_ddp.start twice. A launch is one run, so register all "
                "objects in one call, or launch once for each run."
            )
        if not self._is_seeded:
            self._seed_alike()
        self._before_start.close()
        self._on_start()
        run = ScriptRun(self.launch, named, package)
        self._cleanup.enter_context(run.registry.updates.installed())
        if self._ledger:
            self._ledger.start()
        splitters.append(run.splitter)
        self._cleanup.callback(splitters.remove, run.splitter)
        self._cleanup.callback(run.loops.end)
        run.loops.begin()
        self.run = run
        return run

    def _from_the_top(self, seed: int) -> None:
        script = self.script
        self._use_seed(seed)
        seed_script(seed)
        self._before_start.enter_context(derived_entropy(seed))
        if script.file:
            with (
                patched(sys, "argv", [str(script.file), *script.arguments]),
                patched(sys, "path", [str(script.file.parent), *sys.path]),
            ):
                runpy.run_path(str(script.file), run_name="__main__")
        elif script.function:
            script.function()

    def _use_seed(self, seed: int) -> None:
        self.launch.config, self._is_seeded = (
            dataclasses.replace(self.launch.config, seed=seed),
            True,
        )

    def _seed_alike(self) -> None:
        """A script that the user has started may have drawn its data from a seed of its own."""
        own = torch.initial_seed() % SEEDS
        seeds, stored = self.launch.world.all_gather(own), self.launch.config.seed
        self._use_seed(seed := seeds[0] if stored is None else stored)
        if set(seeds) != {seed % SEEDS}:
            logger.info("Note: the script sets no seed, so it starts again with the run's.")
            self._from_the_top(seed)
            raise LeaveScript(0)


def run_script(
    script: Script,
    config: ResolvedConfig,
    world: LockstepWorld,
    folder: Folder,
    bundle: bytes,
    on_start: Callable[[], object],
) -> RunOutcome:
    """Returns once the script has ended and all is written. Every rank gets the same outcome."""
    writer = BackgroundWriter()
    with Trackers(config, world.monitor) as trackers:
        launch = Launch(config, world, folder, Code(config.recipe, bundle), writer, trackers)
        sessions.append(Session(script, launch, on_start))
        try:
            with _as_one_process(world, config):
                outcome = sessions[-1].execute()
        except RunStopped:  # a second Ctrl-C, which waits for nothing
            raise
        except BaseException:
            with world.monitor.extend_timeout():
                writer.close()  # a save under way is finished
            raise
        finally:
            sessions.pop()
        writer.close()
        trackers.status = outcome.summary["status"]
    return outcome


@contextlib.contextmanager
def _as_one_process(world: LockstepWorld, config: ResolvedConfig) -> Iterator[None]:
    """Libraries see a single process, and only rank 0 is heard."""

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise InputError(f"the script starts a process group of its own. {WITHOUT_DDP}")

    with contextlib.ExitStack() as stack:
        stack.enter_context(world.alone())
        stack.enter_context(patched(dist, "init_process_group", refuse))
        if world.size > 1 or config.trial:
            stack.enter_context(saving_atomically())
        if config.trial:
            stack.enter_context(saving_for_trial(config.trial.labels))
        stack.callback(set_torch_settings, get_torch_settings())
        if config.deterministic:
            torch.use_deterministic_algorithms(True)
        if world.rank:
            nowhere = open(os.devnull, "w")  # noqa: SIM115 (a logging handler may outlive the block)
            stack.enter_context(contextlib.redirect_stdout(nowhere))
            stack.enter_context(contextlib.redirect_stderr(nowhere))
        yield
