"""--fork-from: a run that goes on from another run's checkpoint, with other hyperparameters.

The checkpoint is copied into the new run, which then resumes as any other does. That first restore
also changes the hyperparameters that lie in the state (`hyperparameters.py`).
"""

from typing import TypedDict

from ray_ddp.checkpoint.manifest import Checkpoints, Damaged, Manifest, name_of, step_at
from ray_ddp.checkpoint.run_config import read_config, write_config
from ray_ddp.errors import InputError
from ray_ddp.store.folder import Folder, copy_file, open_folder
from ray_ddp.store.run import Document
from ray_ddp.utils.redaction import redacted


class Fork(TypedDict):
    """`fork` of config.json."""

    position: list[int]  # the copied checkpoint's step, and its last evaluated one
    hyperparameters: dict[str, float]  # with which the parent began
    had_schedule: bool  # whether the parent's rate was a function of the step
    is_new: bool  # whether the rest of config.json is still the parent's


def copy_checkpoint(location: str, folder: Folder) -> None:
    """Begins the run in `folder` with that checkpoint or that run's newest, unless it has begun."""
    own = Checkpoints(folder)
    if own.any_written():
        return
    parent, manifest = checkpoint_at(location)
    config = read_config(parent)
    if not config or config["hyperparameters"] is None or "code" not in manifest:
        raise InputError(
            f"--fork-from {parent} is a run of an earlier release, which has no record of its "
            "hyperparameters. Use --init-from, which takes only its weights."
        )
    position = manifest["position"]
    settings = config["settings"]
    fork = Fork(
        position=_place(position),
        hyperparameters=config["hyperparameters"],
        had_schedule=not settings["script"]
        and (settings["schedule"] != "constant" or settings["warmup_steps"] > 0),
        is_new=True,
    )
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


def checkpoint_at(location: str) -> tuple[Folder, Manifest]:
    """Returns the run and the checkpoint that --fork-from names. Raises InputError."""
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


def fork_at(stored: Document | None, position: Document) -> Fork | None:
    """Returns a run's `fork` if that is the position of the checkpoint with which it began."""
    fork = stored["fork"] if stored else None
    return fork if fork and fork["position"] == _place(position) else None


def _place(position: Document) -> list[int]:
    return [position["step"], position["evaluated_step"]]
