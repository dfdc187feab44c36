"""One launch's request, and what can be settled about it before any rank starts."""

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
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_ddp.checkpoint.weights import initial_weights
from ray_ddp.config import Config
from ray_ddp.engine.identity import identify
from ray_ddp.engine.opening import finished_summary, stored_run
from ray_ddp.engine.workload import load_workload, with_recipe_defaults
from ray_ddp.errors import RayDDPError, TrainingError, users_traceback
from ray_ddp.packaging.bundle import bundle_object, bundle_spec
from ray_ddp.packaging.resolve import find_recipe, is_file_spec, split_spec
from ray_ddp.recipe import Recipe
from ray_ddp.store.folder import Folder, open_folder

_unnamed_runs = itertools.count()  # a script may call fit more than once


@dataclass
class Job:
    config: Config
    recipe: Recipe
    bundle: bytes  # for the run folder
    is_object: bool  # given as a Recipe, not by name

    def bundle_for_workers(self) -> bytes:
        return bundle_object(self.recipe, for_workers=True) if self.is_object else self.bundle


class Request:
    """What the user asked for. `command` is the command line, when there was one."""

    def __init__(self, config: Config, recipe: Recipe | None, command: list[str] | None) -> None:
        self.recipe, self.command, self.was_named = recipe, command, config.name is not None
        storage = config.storage_path or os.environ.get("RAY_DDP_STORAGE") or "runs"
        self.config = dataclasses.replace(
            config, name=config.name or _new_name(config.recipe), storage_path=storage
        )

    @functools.cached_property
    def folder(self) -> Folder:
        return open_folder(str(self.config.storage_path), str(self.config.name))

    def how_to_resume(self) -> str:
        name = str(self.config.name)
        if self.command is None:
            return f"Resume by calling ray_ddp.fit again with name={name!r}."
        command = self.command + ([] if self.was_named else ["--name", name])
        return f"Resume with: {shlex.join(command)}"

    def load(self) -> Job:
        """Runs the recipe's file."""
        if self.recipe:
            recipe, bundle = self.recipe, bundle_object(self.recipe, for_workers=False)
        else:
            recipe, module = find_recipe(self.config.recipe)
            bundle = bundle_spec(self.config.recipe, module)
        config = with_recipe_defaults(self.config, recipe)
        if config.init_from:
            open_folder(config.init_from)  # refuses an address with keys in it
        return Job(config, recipe, bundle, is_object=self.recipe is not None)


def _new_name(spec: str) -> str:
    where = split_spec(spec)[0]
    stem = re.sub(r"[^\w.-]+", "-", Path(where).stem if is_file_spec(where) else where)[:40]
    # torchrun's restarts run the command again, and must come to the same name.
    if (launch := os.environ.get("TORCHELASTIC_RUN_ID", "none")) != "none":
        digest = hashlib.sha256(f"{launch}/{next(_unnamed_runs)}".encode())
        return f"{stem}-{digest.hexdigest()[:8]}"
    return f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def check_before_start(job: Job, folder: Folder, data_is_here: bool) -> dict[str, Any] | None:
    """Raises what the workers would raise. Returns the summary if the run is finished already."""
    config = job.config
    stored = stored_run(folder, identify(config))
    if data_is_here:
        stored = stored_run(folder, identify(config, load_workload(job.recipe, config)))
        if config.init_from and not stored:
            initial_weights(config.init_from)
    return finished_summary(folder, config, stored)


@contextlib.contextmanager
def running_users_code(where: str) -> Iterator[None]:
    try:
        yield
    except RayDDPError:
        raise
    except Exception as error:
        raise TrainingError(f"the recipe failed {where}:\n{users_traceback(error)}") from None
