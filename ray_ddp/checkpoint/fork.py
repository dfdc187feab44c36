"""--fork-from: a run that goes on from another run's checkpoint, with other hyperparameters.

The checkpoint is copied into the new run, which then resumes as any other does. Optimizers and
schedulers keep their hyperparameters in their state, so that first restore has to change those.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import TypeAlias, TypedDict

import torch
from torch import Tensor

from ray_ddp.checkpoint.formats.v1 import States
from ray_ddp.checkpoint.manifest import Checkpoints, Damaged, Manifest, name_of, step_at
from ray_ddp.checkpoint.run_config import read_config, write_config
from ray_ddp.errors import InputError
from ray_ddp.store.folder import Folder, copy_file, open_folder
from ray_ddp.store.run import Document
from ray_ddp.utils.redaction import redacted

# The parts of the state that hold hyperparameters, by how their names begin.
PARTS = ("optimizer", "wrapped_optimizers", "rates", "the script's ")
# What is no hyperparameter in them. A resume stretches a schedule's total by itself.
SKIPPED = re.compile(r"(wrapped_)?optimizers?/.*\b(state|params)|rates/total")
MAX_ITEMS = 1000  # a longer list or dict holds data

Number: TypeAlias = bool | int | float
Hyperparameters: TypeAlias = dict[str, Number]  # by their paths in the state


class Fork(TypedDict):
    """`fork` of config.json."""

    position: list[int]  # the copied checkpoint's step, and its last evaluated one
    hyperparameters: Hyperparameters  # with which the parent began
    is_new: bool  # whether the rest of config.json is still the parent's


def copy_checkpoint(location: str, folder: Folder) -> None:
    """Begins the run in `folder` with that checkpoint or that run's newest, unless it has begun."""
    own = Checkpoints(folder)
    if own.any_written():
        return
    parent, manifest = _checkpoint_at(location)
    config = read_config(parent)
    if not config or config["hyperparameters"] is None or "code" not in manifest:
        raise InputError(
            f"--fork-from {parent} is a run of an earlier release, which has no record of its "
            "hyperparameters. Use --init-from, which takes only its weights."
        )
    position = manifest["position"]
    fork = Fork(position=_place(position), hyperparameters=config["hyperparameters"], is_new=True)
    config["settings"]["fork_from"] = redacted(location)
    write_config(folder, config | {"fork": fork, "start": None})
    files = {f"{name_of(manifest['step'])}/{n}": r["sha256"] for n, r in manifest["files"].items()}
    if frozen := manifest.get("frozen"):
        files[frozen["file"]] = frozen["sha256"]
    for name, sha256 in files.items():
        if copy_file(parent, name, folder, name) != sha256:
            raise InputError(f"--fork-from: {parent.path(name)} is missing or damaged.")
    copy_file(parent, manifest["code"]["file"], folder, manifest["code"]["file"])
    # The new run picks its best weights among its own.
    manifest["score"] = None
    position |= {"best_epoch_score": None, "stale_epochs": 0, "stopped_under": 0}
    own.commit(manifest)


def _checkpoint_at(location: str) -> tuple[Folder, Manifest]:
    run, step = step_at(location) or (open_folder(location), None)
    checkpoints = Checkpoints(run)
    try:
        manifest = checkpoints.manifest(max(checkpoints.known, default=0) if step is None else step)
    except Damaged as damage:
        raise InputError(f"--fork-from {open_folder(location)}: {damage}.") from None
    if manifest is None:
        steps = ", ".join(map(str, checkpoints.known))
        fix = f"Its run has those of steps {steps}." if steps else "Give the folder of a run."
        raise InputError(f"--fork-from {open_folder(location)} has no checkpoint. {fix}")
    return checkpoints.folder, manifest


def is_copied(stored: Document | None, position: Document) -> bool:
    """Tells whether that is the position of the checkpoint with which a fork began."""
    return bool(stored and stored["fork"] and stored["fork"]["position"] == _place(position))


def _place(position: Document) -> list[int]:
    return [position["step"], position["evaluated_step"]]


def hyperparameters_in(states: States) -> Hyperparameters:
    """Returns the numbers in the states of parts that have just been built."""
    found: Hyperparameters = {}
    for part, state in states.items():
        _map_numbers(state, part, found.setdefault)
    return found


def take_new_hyperparameters(states: States, stored: Document | None, now: Hyperparameters) -> None:
    """If the states are still the parent's, changes each number that begins otherwise in the fork.

    A number that training has moved since, as a scheduler does the rate, changes in proportion.
    """
    if not (stored and is_copied(stored, states["progress"])):
        return
    before = stored["fork"]["hyperparameters"]

    def changed(path: str, value: Number) -> Number:
        if path.endswith("/lr") and (peak := f"{path[:-2]}initial_lr") in before:
            path = peak  # under a warm-up, the rate itself may begin at 0 in both runs
        old, new = before.get(path), now.get(path)
        if old is None or new is None or old == new:
            return value
        if value == old:
            return new
        return value * (new / old) if old and isinstance(value, float) else value

    for part in [name for name in states if name.startswith(PARTS)]:
        states[part] = _map_numbers(states[part], part, changed)


def _map_numbers(value: object, path: str, function: Callable[[str, Number], Number]) -> object:
    """Returns the value with the function's results in place of its finite numbers."""
    if SKIPPED.fullmatch(path):
        return value
    if isinstance(value, Tensor) and value.ndim == 0 and not value.is_complex():
        return torch.full_like(value, _map_numbers(value.item(), path, function))  # type: ignore[arg-type]
    if isinstance(value, Number):
        return function(path, value) if math.isfinite(value) else value
    if not isinstance(value, Mapping | list | tuple) or len(value) > MAX_ITEMS:
        return value
    items = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    mapped = {key: _map_numbers(each, f"{path}/{key}", function) for key, each in items.items()}
    if all(mapped[key] is each for key, each in items.items()):
        return value
    if isinstance(value, Mapping):
        return mapped
    return tuple(mapped.values()) if isinstance(value, tuple) else list(mapped.values())
