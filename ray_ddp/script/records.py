"""A script's run folder: what it resumes from, its rows and checkpoints, and its result."""

import contextlib
import logging
import socket
from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from ray_ddp.callback import StateDict, Stateful
from ray_ddp.checkpoint.clock import Due
from ray_ddp.checkpoint.code import Code
from ray_ddp.checkpoint.fork import Fork, fork_at
from ray_ddp.checkpoint.formats.v1 import States, stored_info
from ray_ddp.checkpoint.hyperparameters import InitialBuffers, take_new_hyperparameters
from ray_ddp.checkpoint.identity import describe_settings
from ray_ddp.checkpoint.manager import CheckpointManager
from ray_ddp.checkpoint.manifest import SAVED, Checkpoints, name_of
from ray_ddp.checkpoint.preparation import prepare_folder
from ray_ddp.checkpoint.reading import states_of
from ray_ddp.checkpoint.result import has_weights
from ray_ddp.checkpoint.weights import initial_weights, load_matching
from ray_ddp.config import ResolvedConfig
from ray_ddp.engine.state import NextRow, Progress, Ranks, TrainState
from ray_ddp.errors import Diverged, InputError
from ray_ddp.events import (
    Evaluated,
    Placement,
    RunOutcome,
    RunStarted,
    StopReason,
    Summary,
)
from ray_ddp.loop.callbacks.nan_guard import count_non_finite
from ray_ddp.parallel.lockstep import LockstepWorld
from ray_ddp.parallel.sharding.checkpoints import ShardedCheckpoints, shared_folder
from ray_ddp.parallel.sharding.reading import ShareReader
from ray_ddp.recipe import DataInfo
from ray_ddp.report.run_log import FolderLog, RunLog
from ray_ddp.report.trackers.group import Trackers, report_finished_run
from ray_ddp.script.registry import Registry
from ray_ddp.script.speed import Speed
from ray_ddp.startup.resume import changes_since, stored_run
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import Folder, open_folder
from ray_ddp.store.run import Document, is_result, read_summary

logger = logging.getLogger(__name__)
LOG_EVERY = 10
NO_DATA = {"train": {"samples": 0, "digest": "", "level": 0.0}, "val": None}


@dataclass
class Launch:
    """What a rank's launcher gives to a script."""

    config: ResolvedConfig
    world: LockstepWorld
    folder: Folder
    code: Code
    writer: BackgroundWriter
    trackers: Trackers


@dataclass
class _Found:
    """What the folder holds. Every rank gets a copy."""

    step: int | None = None  # of the checkpoint to resume from
    finished: Summary | None = None
    fork: Fork | None = None  # set if that checkpoint is still the parent's
    changes: str = ""
    notes: list[str] = field(default_factory=list)


class _NoEarlyStopping:
    def state_dict(self) -> StateDict:
        return {"best_epoch_score": None, "stale_epochs": 0}

    def load_state_dict(self, state: StateDict) -> None:
        pass


class Records:
    """Every rank must make the same calls. Raises InputError if the folder holds another run."""

    def __init__(self, launch: Launch, registry: Registry) -> None:
        self._launch, self._registry, self._world = launch, registry, launch.world
        self.progress, self.next_row, self.log = Progress(), NextRow(), RunLog()
        self.epoch, self.has_begun, self.row_is_due = 0, False, False
        self.new_scores: dict[str, float] = {}  # that the script has logged since its last item
        self.log_every = launch.config.log_every or LOG_EVERY
        self._state = TrainState(launch.world)
        self._saved = 0, 0
        self._non_finite, self._has_weights = count_non_finite(registry.trained), False
        self._speed, self._buffers = Speed(), InitialBuffers(registry.trained)
        for name, part in registry.parts().items():
            self.add(name, part)
        self.add("progress", self.progress)
        self.add("early_stopping", _NoEarlyStopping())
        self.add("next_row", self.next_row)
        config, world = launch.config, launch.world
        seconds = 60 * config.checkpoint_minutes
        given = self._state, launch.code, launch.writer, world, config.keep_checkpoints, seconds
        self._saves, self._shares = CheckpointManager(*given), None
        if registry.strategy.is_sharded:
            folder = shared_folder(launch.folder, world)
            self._saves, self._shares = (
                ShardedCheckpoints(*given, folder),
                ShareReader(folder, world),
            )
        self._checkpoints = Checkpoints(launch.folder) if world.rank == 0 else None
        self._identity = self._describe()
        self._stored = stored_run(self._checkpoints, self._identity) if self._checkpoints else None
        with self._reading():
            found = self._look() if self._stored else _Found()
        self._found = world.broadcast(found)

    @property
    def resumes(self) -> bool:
        return self._found.step is not None

    @property
    def is_forking(self) -> bool:
        """Whether the restored state is another run's."""
        return self._found.fork is not None

    @property
    def hyperparameters(self) -> dict[str, float]:
        """Those with which the registered objects have begun."""
        return dict(self._identity["hyperparameters"])

    def add(self, name: str, part: Stateful) -> None:
        self._state.add(name, part, Ranks.SPLIT if name in ("model", "optimizer") else Ranks.FIRST)

    def open(self) -> None:
        """Gives the objects their first values. A finished run stays as it is until a new step."""
        registry, init_from = self._registry, self._launch.config.init_from
        if init_from and not self.resumes and self._world.rank == 0:
            weights, origin = initial_weights(init_from), str(open_folder(init_from))
            self._found.notes.append(load_matching(registry.model, weights, origin))
        registry.strategy.broadcast_weights()
        self._identity["hyperparameters"] = self._state.hyperparameters() | self._buffers.checksums
        if self._found.fork:
            self._buffers.hold(self._found.fork)
        if self.resumes:
            states = self._read()
            # The rest waits for the saved step, on the way to which the script may change it.
            later = ["freezing", "gradients"]
            if states and not registry.fits(states):
                later += ["model", "modules", "buffers", "optimizer", "wrapped_optimizers"]
            self._restore(states, without=later)
            self._saved = self.progress.step, self.progress.evaluated_step
            for optimizer in registry.optimizers.named.values():  # or its scheduler would warn
                vars(optimizer)["_opt_called"] = True
        self._first_step = self.progress.step
        if not self._found.finished:
            self.begin()

    def restore_again(self, without: Collection[str]) -> None:
        """Undoes what the script has done on its way to the saved step."""
        self.next_row.clear()
        self._restore(self._read(), without)

    def begin(self) -> None:
        """Readies the folder for new steps, unless it is."""
        if self.has_begun:
            return
        launch, world, step, self.has_begun = self._launch, self._world, self._first_step, True
        places = world.gather(
            Placement(socket.gethostname(), str(world.device), torch.get_num_threads())
        )
        if checkpoints := self._checkpoints:
            folder, settings = checkpoints.folder, self._identity["settings"]
            prepare_folder(checkpoints, self._identity, self._stored, launch.code, step)
            self._saves.take_over(folder)
            # A step's row is written after its checkpoint, since the script may still add to it.
            self.log = FolderLog(folder, step, launch.writer, world.monitor, launch.trackers)
            launch.trackers.start(folder, settings, step)
            self.log.summary({"status": "running", "steps": step})
            if step == 0 or self._identity["fork"]:
                values = {name: settings[name] for name in ("script", "seed")}
                searched = dict(launch.config.trial.values) if launch.config.trial else {}
                self.log.hyperparameters(values | searched)
            self.log.event(self._started(folder, places))
            for note in self._found.notes:
                logger.info("%s", note)
        self._saves.store_frozen(self._registry.model, self._checkpoints)
        world.monitor.begin_training(can_rescue=lambda: False, is_writing=launch.writer.is_busy)

    def count_step(self, samples: int, seconds: float) -> None:
        self.progress.step += 1
        self.row_is_due = self.progress.step % self.log_every == 0
        if event := self._speed.add(self.progress.step, samples, seconds, self.next_row):
            self.log.event(event)

    def write_row(self, step: int, values: dict[str, float]) -> None:
        """Logs those of the next row's values."""
        self.log.metrics({"step": step, "epoch": self.epoch} | self._speed.take() | values)
        self.progress.scores |= {n: value for n, value in values.items() if n.startswith("val_")}
        for name, value in values.items():
            if self.next_row.get(name) is value:
                del self.next_row[name]
        self.row_is_due = False
        self._world.stopwatch.read()  # so that it lets go of a GPU's events

    def report_scores(self) -> StopReason | None:
        """Tells the sweep of the new scores, and returns its answer."""
        step, scores, self.new_scores = self.progress.step, self.new_scores, {}
        self.log.event(Evaluated(step, self.epoch, None, False, scores))
        return self._world.await_verdict(step)

    def wants_save(self) -> Due:
        """Tells whether the clock asks for one. Rank 0's answer counts.

        No worker can save a step that a crash cuts short, so they come as often as is cheap.
        """
        self._saves.check()
        return self._saves.due(with_interim=True)

    def save(self, ends_epoch: bool, skippable: bool, is_interim: bool) -> None:
        """Raises Diverged in place of saving weights that are not finite."""
        progress = self.progress
        if ends_epoch:  # the code after an epoch's last step may have changed anything
            progress.evaluated_step = progress.step
        if self._saved == (progress.step, progress.evaluated_step):
            return
        self._check_weights()
        self.log.flush()
        if self._saves.save(progress.step, None, skippable, is_interim):
            self._saved = progress.step, progress.evaluated_step

    def save_weights(self) -> None:
        """Writes model.pt, once, and nothing that the script does afterwards changes it."""
        finished, step = self._found.finished, self.progress.step
        if finished and self._found.changes and step <= finished["steps"]:
            raise InputError(
                f"{self._launch.folder} holds the finished result of a different run: "
                f"{self._found.changes}. Undo the change, or choose another --name (--init-from "
                "carries the weights over)."
            )
        if self.has_begun and not self._has_weights:
            self._has_weights = True
            self._check_weights()
            self._saves.save_final_weights()

    def finish(self, stop: StopReason | None, sync: str) -> RunOutcome:
        """Returns once all is written."""
        launch, world, step = self._launch, self._world, self.progress.step
        if not stop:
            self.save_weights()
        if not self.has_begun:
            assert self._found.finished
            if world.rank == 0:
                report_finished_run(launch.config, launch.folder, self._found.finished["steps"])
            return RunOutcome(None, self._found.finished, already_finished=True)
        if not stop and launch.config.trial and world.broadcast(bool(self.new_scores)):
            self.report_scores()
        if not stop and (self.row_is_due or self.next_row):
            self.write_row(step, dict(self.next_row))
        summary = {
            "status": "stopped" if stop else "finished",
            "steps": step,
            "samples_per_second": self._speed.overall(),
            "val_loss": None,
            "val_accuracy": None,
            "val_samples": 0,
            **self.progress.scores,
            "stopped_early": False,
            "stale_epochs": 0,
            "workers": world.size,
            "sync": sync,
            "allow_inexact": launch.config.allow_inexact,
        }
        self.log.summary(summary)
        launch.writer.wait()
        return RunOutcome(stop, world.broadcast(summary))

    def _check_weights(self) -> None:
        if count_non_finite(self._registry.trained) > self._non_finite:
            raise Diverged(
                f"the weights are not finite after step {self.progress.step:,}. Earlier "
                "checkpoints are kept. Try a new run with a lower learning rate."
            )
        self._registry.require_same_weights(self.progress.step)

    def _describe(self) -> Document:
        data = {"data": NO_DATA, "data_path": None, "data_files": None, "val_is_test": False}
        rest = {"info": stored_info(DataInfo()), "steps_per_epoch": None, "legacy_splits": False}
        return describe_settings(self._launch.config) | data | rest | self._registry.describe()

    def _look(self) -> _Found:
        checkpoints, found, manifest = self._checkpoints, _Found(), None
        assert checkpoints and self._stored
        folder = checkpoints.folder
        folder.check_guards()
        if checkpoints.known or folder.read(SAVED) is not None:
            checkpoint, complaints = checkpoints.newest_good()
            checkpoint.close()
            manifest, found.step = checkpoint.manifest, checkpoint.manifest["step"]
            found.notes += [
                f"{each}; using {folder.path(name_of(found.step))}" for each in complaints
            ]
        if is_result(summary := read_summary(folder)) and has_weights(folder):
            found.finished = summary
        given = self._stored, manifest, self._launch.code, self._identity
        found.fork = fork_at(self._stored, manifest["position"]) if manifest else None
        if found.fork:
            parent = self._stored["settings"]["fork_from"]
            found.notes.append(f"Forking {parent} at step {found.step:,}")
        elif changes := changes_since(checkpoints, *given):
            found.changes = changes.replace("the recipe's code", "the script")
            found.notes.append(f"Note: {found.changes}. Further steps use what is there now.")
        return found

    def _read(self) -> States:
        with self._world.monitor.extend_timeout(), self._reading():
            states = states_of(self._checkpoints.newest_good()[0]) if self._checkpoints else {}
        if self._found.fork:
            take_new_hyperparameters(states, self._found.fork, self._identity["hyperparameters"])
        return states

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return self._shares.helping(self._checkpoints) if self._shares else contextlib.nullcontext()

    def _restore(self, states: States, without: Collection[str]) -> None:
        self._state.restore({n: s for n, s in states.items() if n not in without}, self._shares)
        self._buffers.put_back()
        if self._shares:
            self._shares.close()

    def _started(self, folder: Folder, places: list[Placement]) -> RunStarted:
        config, parameters = self._launch.config, list(self._registry.trained.parameters())
        return RunStarted(
            folder=str(folder),
            checkpoint=folder.path(name_of(self._first_step)),
            recipe=config.recipe,
            parameters=sum(p.numel() for p in parameters),
            trainable=sum(p.numel() for p in parameters if p.requires_grad),
            precision=" and ".join(sorted({str(p.dtype)[6:] for p in parameters})),
            step=self._first_step,
            ranks=places,
        )
