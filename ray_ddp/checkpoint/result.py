"""The result of a finished run, which outlasts an attempt to train it further."""

from ray_ddp.checkpoint.run_config import read_config, write_config
from ray_ddp.checkpoint.serialization import is_intact
from ray_ddp.store.folder import Folder, copy_file
from ray_ddp.store.run import (
    BACKUP,
    BUNDLE,
    SUMMARY,
    WEIGHTS,
    Document,
    is_result,
    parse_json,
    write_json,
)

RESULT = f"{BACKUP}/result.json"  # while it exists, model.pt and recipe.zip are that result's
ENDING = ("recipe", "epochs", "steps", "max_steps", "early_stop_patience")


def has_weights(folder: Folder) -> bool:
    """Tells whether model.pt is there and undamaged."""
    found = folder.open(WEIGHTS)
    return found is not None and is_intact(found.file)


def keep_result(folder: Folder, summary: Document, settings: Document) -> None:
    """Call before a finished run's summary and settings are replaced."""
    ending = {name: settings.get(name) for name in ENDING}
    write_json(folder, RESULT, {"summary": summary, "settings": ending})


def kept_result(folder: Folder) -> Document | None:
    """Returns the `summary` and `settings` of the result that a longer run has not yet replaced."""
    kept = _kept(folder)
    return kept if kept and is_result(kept["summary"]) else None


def kept_step(folder: Folder) -> int | None:
    """Returns that result's last step, also if no more is left of its summary."""
    return kept["summary"]["steps"] if (kept := _kept(folder)) else None


def _kept(folder: Folder) -> Document | None:
    kept = parse_json(folder.read(RESULT))
    is_whole = all(isinstance(kept.get(key), dict) for key in ("summary", "settings"))
    return kept if is_whole and isinstance(kept["summary"].get("steps"), int) else None


def restore_result(folder: Folder, kept: Document) -> None:
    """Makes the run a finished one again. Later checkpoints stay, for a longer launch."""
    if config := read_config(folder):
        write_config(folder, config | {"settings": config["settings"] | kept["settings"]})
    write_json(folder, SUMMARY, kept["summary"])


def archive_of(step: int) -> str:
    return f"{BACKUP}/finished-{step:08d}"


def retire_result(folder: Folder, step: int) -> None:
    """Call before model.pt is replaced by that of `step`. A stop at --max-steps is not archived."""
    if (kept := _kept(folder)) is None:
        return
    finished = kept["summary"]["steps"]
    if finished not in (step, kept["settings"].get("max_steps")):
        for name in (WEIGHTS, BUNDLE):
            copy_file(folder, name, folder, f"{archive_of(finished)}/{name}")
        write_json(folder, f"{archive_of(finished)}/{SUMMARY}", kept["summary"])
    folder.remove(RESULT)
