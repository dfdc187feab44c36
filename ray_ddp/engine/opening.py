"""Rank 0's first look at the run folder: start afresh, resume, refuse, or nothing left to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_ddp.checkpoint.manifest import Checkpoint, Checkpoints, name_of
from ray_ddp.config import Config
from ray_ddp.data.sampler import default_micro_batch_size
from ray_ddp.engine.identity import refuse_changes
from ray_ddp.engine.position import is_over
from ray_ddp.errors import InputError
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import CONFIG, WEIGHTS, read_config, read_summary


@dataclass
class Opening:
    micro_batch_size: int
    checkpoint: Checkpoint | None = None
    finished: dict[str, Any] | None = None  # the summary
    notes: list[str] = field(default_factory=list)


def stored_run(folder: Folder, identity: Mapping[str, Any]) -> dict[str, Any] | None:
    """The stored config, checked against this launch; None if the folder has nothing to lose."""
    stored = read_config(folder)
    if not (Checkpoints(folder).any_written() or WEIGHTS in folder.names()):
        return None
    if stored is None:
        raise InputError(
            f"{folder} has weights but no {CONFIG}. Restore it, or use another --name."
        )
    refuse_changes(folder, stored, identity)
    return stored


def finished_summary(
    folder: Folder, config: Config, stored: Mapping[str, Any] | None
) -> dict[str, Any] | None:
    summary = read_summary(folder)
    if not stored or summary.get("status") != "finished" or WEIGHTS not in folder.names():
        return None
    over = is_over(config, stored["steps_per_epoch"], summary["steps"], summary["stale_epochs"])
    return summary if over else None


def open_run(
    checkpoints: Checkpoints, config: Config, identity: Mapping[str, Any], workers: int
) -> Opening:
    """Changes nothing in the folder."""
    folder = checkpoints.folder
    stored = stored_run(folder, identity)
    if stored is None:
        default = default_micro_batch_size(config.batch_size or 1, max(workers, config.workers[1]))
        return Opening(config.micro_batch_size or default)
    opening = Opening(stored["settings"]["micro_batch_size"])
    opening.finished = finished_summary(folder, config, stored)
    if not opening.finished:
        opening.checkpoint, complaints = checkpoints.newest_good()
        if opening.checkpoint:
            good = folder.path(name_of(opening.checkpoint.step))
            opening.notes = [f"{complaint}; using {good}" for complaint in complaints]
    return opening
