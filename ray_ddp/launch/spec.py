"""What a launch is to run, and what can be settled about it before any rank starts."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
import re
import secrets
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_ddp.checkpoint.code import Code
from ray_ddp.checkpoint.fork import copy_checkpoint
from ray_ddp.checkpoint.frozen import FrozenWeightsLost
from ray_ddp.checkpoint.identity import describe_settings
from ray_ddp.checkpoint.manifest import Checkpoints
from ray_ddp.checkpoint.result import kept_result, restore_result
from ray_ddp.checkpoint.weights import initial_weights
from ray_ddp.config import Config, ResolvedConfig, TrialInfo, storage_or_default
from ray_ddp.data.shards.settings import ShardSettings, set_shard_settings
from ray_ddp.data.streams.stream import Stream
from ray_ddp.engine.advice import advised
from ray_ddp.errors import (
    InputError,
    RayDDPError,
    RunStopped,
    StorageError,
    TrainingError,
    users_traceback,
)
from ray_ddp.events import Summary
from ray_ddp.launch.ray.ray_data import NeedsRay, load_sets_for_ray, no_ray_started
from ray_ddp.launch.steering import Steering
from ray_ddp.loop.streams.checks import check_for_stream
from ray_ddp.packaging.bundle import as_packed, bundle_for_storage, bundle_script
from ray_ddp.packaging.digests import digests_of, discount_changes
from ray_ddp.packaging.resolve import find_recipe, is_file_spec, split_spec
from ray_ddp.recipe import Recipe
from ray_ddp.report.trackers.clients import require_clients
from ray_ddp.script.spec import Script, resolve_for_script
from ray_ddp.startup.resume import finished_summary, inherited_settings, stored_run
from ray_ddp.startup.settings import resolve_config
from ray_ddp.startup.start import refuse_other_start, start_of
from ray_ddp.startup.workload import Workload, load_workload
from ray_ddp.store import provenance
from ray_ddp.store.folder import Folder, open_folder
from ray_ddp.store.lock import locked
from ray_ddp.store.run import SUMMARY, write_json
from ray_ddp.utils import paging
from ray_ddp.utils.redaction import add_secrets, redacted_command

_unnamed_runs = itertools.count()  # a script may call fit more than once


@dataclass(frozen=True)
class LaunchSpec:
    """What every rank needs to train."""

    config: ResolvedConfig
    recipe: Recipe | Script
    bundle: bytes  # the recipe's code, for the run folder

    def __post_init__(self) -> None:
        add_secrets({"data": self.config.data, **self.config.options})  # on a worker too

    def inheriting(self, settings: Mapping[str, Any]) -> "LaunchSpec":
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **settings))


class LaunchRequest:
    """What the user asked for. `command` is the command line, or None in a call of `function`."""

    def __init__(
        self,
        config: Config,
        recipe: Recipe | Script | None = None,
        command: list[str] | None = None,
        steering: Steering | None = None,
        function: str = "fit",
    ) -> None:
        self.given, self.recipe, self.command, self.steering = config, recipe, command, steering
        trial = config.trial or (TrialInfo() if steering else None)
        config = dataclasses.replace(config, recipe=config.script or config.recipe, trial=trial)
        self.launcher = config.chosen_launcher
        self.storage = storage_or_default(config.storage_path)
        self.name = config.name or _new_name(config.recipe, self.launcher)
        self._loaded: tuple[Recipe, Mapping[str, str]] | None = None
        self._was_named, self._function = config.name is not None, function
        self.config = dataclasses.replace(config, launcher=self.launcher, storage_path=self.storage)

    @property
    def recipe_spec(self) -> str | None:
        """--recipe, or None if the recipe is an object."""
        return None if self.recipe else self.config.recipe

    @functools.cached_property
    def folder(self) -> Folder:
        return open_folder(self.storage, self.name)

    @property
    def resume_hint(self) -> str:
        """What to show when training begins, which is nothing if the user chose the name."""
        return "" if self._was_named else self.how_to_resume()

    def how_to_resume(self) -> str:
        if self.command is None:
            return f"Resume by calling ray_ddp.{self._function} again with name={self.name!r}."
        if self.launcher == "torchrun" and self.command[0] != "torchrun":
            return f"Resume by starting the ranks as before, with --name {shlex.quote(self.name)}."
        command = list(self.command)
        end = command.index("--") if "--" in command else len(command)
        command[end:end] = [] if self._was_named else ["--name", self.name]
        return f"Resume with: {shlex.join(redacted_command(command))}"

    def load(self) -> LaunchSpec:
        """Runs the recipe's file, if it has one, and resolves the settings."""
        recipe = self.recipe or find_recipe(self.config.recipe)[0]
        named = dataclasses.replace(self.config, name=self.name)
        if isinstance(recipe, Script):
            config = resolve_for_script(named)
        else:
            config = resolve_config(named, recipe)
        add_secrets(config.options)
        bundle = self.code_of(recipe)
        provenance.record("code", hashlib.sha256(bundle).hexdigest())
        require_clients(config.report_to)
        for location in filter(None, (config.init_from, config.fork_from)):
            open_folder(location)  # refuses an address with keys in it
        return LaunchSpec(config, recipe, bundle)

    def code_of(self, recipe: Recipe | Script) -> bytes:
        """Returns the bundle that a run folder keeps of it."""
        if isinstance(packed := as_packed(recipe), Script):
            return bundle_script(packed, for_storage=True)
        self._loaded = packed, digests_of(packed)
        return bundle_for_storage(packed, self.recipe_spec, self._loaded[1])

    @contextlib.contextmanager
    def taking_folder(self) -> Iterator[str]:
        """Is `locked`, and gives a fork its first checkpoint."""
        with locked(self.folder) as token:
            if self.config.fork_from:
                copy_checkpoint(self.config.fork_from, self.folder)
            yield token

    def close(self) -> None:
        """Notes what the launch has done to the recipe, which this process may fit again."""
        if self._loaded and self.command is None:
            discount_changes(*self._loaded)

    def halve(self, size: int) -> None:
        """Readies the request for another launch, with micro-batches of that size."""
        self.close()
        self.config = dataclasses.replace(self.config, halved_size=size)
        del self.folder  # whose guards are those of the last launch's lock

    def record_failure(self, error: RayDDPError) -> None:
        """Marks a run that had begun as failed or stopped, and adds how to go on to the error.

        A finished run that has saved no further step is a finished one again.
        """
        self.folder.retry_seconds = 0
        status = "stopped" if isinstance(error, RunStopped) else "failed"
        with contextlib.suppress(StorageError, InputError):  # which may be the very failure
            steps = max(Checkpoints(self.folder).manifests(), default=0)
            if (kept := kept_result(self.folder)) and steps <= kept["summary"]["steps"]:
                restore_result(self.folder, kept)
            else:
                summary = {"status": status, "steps": steps, "error": str(error)}
                write_json(self.folder, SUMMARY, summary)
        if error.resumable:
            error.args = (f"{error}\n{self.how_to_resume()}",)


def stem_of(spec: str) -> str:
    """Returns how the name of a run begins that the user has not named."""
    where = split_spec(spec)[0]
    return re.sub(r"[^\w.-]+", "-", Path(where).stem if is_file_spec(where) else where)[:40]


def _new_name(spec: str, launcher: str) -> str:
    stem = stem_of(spec)
    # torchrun's restarts run the command again, and must come to the same name.
    launch = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    if launcher == "torchrun" and launch != "none":
        digest = hashlib.sha256(f"{launch}/{next(_unnamed_runs)}".encode())
        return f"{stem}-{digest.hexdigest()[:8]}"
    return f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def check_before_start(spec: LaunchSpec, folder: Folder, data_is_here: bool) -> Summary | None:
    """Raises what the workers would raise. Returns the summary if the run is finished already."""
    if isinstance(spec.recipe, Script):  # which tells what it is only as it runs
        folder.check_guards()
        return None
    checkpoints = Checkpoints(folder)
    config = spec.inheriting(inherited_settings(checkpoints, spec.config)).config
    stored = stored_run(checkpoints, describe_settings(config) | {"best": spec.recipe.best})
    summary = None
    with advised(None), paging.enabled(config.shard != "none"):
        workload = try_workload(spec.recipe, config) if data_is_here else None
        if workload:  # without the data, only rank 0 can tell whether it is the same run
            identity = workload.identity()
            stored = stored_run(checkpoints, identity)
            code = Code(config.recipe, spec.bundle)
            summary = finished_summary(checkpoints, config, stored, code, identity)
            if summary and stored:
                starts = stored["start"], start_of(workload.built)
                refuse_other_start(str(folder), *starts, workload.built, config.init_from)
        if data_is_here and config.init_from and not stored:
            with contextlib.suppress(FrozenWeightsLost):  # which rank 0 may rebuild
                initial_weights(config.init_from)
    if summary is None:
        folder.check_guards()
    return summary


def try_workload(recipe: Recipe, config: ResolvedConfig) -> Workload | None:
    """Loads the workload outside a rank. Returns None if that would read a stream or need Ray."""
    set_shard_settings(ShardSettings.of(config))
    with contextlib.suppress(NeedsRay), no_ray_started():
        given = config.data, config.options, config.seed, config.legacy_splits
        sets = load_sets_for_ray(recipe, *given)
        if isinstance(sets.train, Stream):
            check_for_stream(recipe, config)
        return None if sets.sources else load_workload(recipe, config, sets)
    return None


@contextlib.contextmanager
def running_users_code(where: str) -> Iterator[None]:
    """Turns any other exception into a TrainingError with the user's traceback."""
    try:
        yield
    except RayDDPError:
        raise
    except Exception as error:
        raise TrainingError(f"the recipe failed {where}:\n{users_traceback(error)}") from None
