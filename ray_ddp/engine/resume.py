"""The first look at a run folder: start afresh, resume, refuse, or nothing left to do."""

from dataclasses import dataclass, field

from ray_ddp.checkpoint.identity import refuse_changes
from ray_ddp.checkpoint.manifest import Checkpoint, Checkpoints, name_of
from ray_ddp.config import ResolvedConfig
from ray_ddp.data.sampler import REPRODUCIBLE_WORKERS, default_micro_batch_size
from ray_ddp.engine.cadence import Cadence
from ray_ddp.errors import InputError
from ray_ddp.events import Summary
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import CONFIG, WEIGHTS, Document, read_config, read_summary


@dataclass
class ResumePlan:
    """How a launch begins. Every rank gets a copy."""

    micro_batch_size: int
    resumes: bool = False
    total_steps: int = 0  # that the stored schedule spans
    finished: Summary | None = None  # set if there is nothing left to do
    notes: list[str] = field(default_factory=list)


def inherited_settings(folder: Folder) -> dict[str, bool]:
    """Returns what of a ResolvedConfig the folder decides, before the recipe's functions run."""
    stored = read_config(folder) if Checkpoints(folder).any_written() else None
    if stored is None:
        return {}
    is_reproducible = stored.get("settings", {}).get("reproducible")
    return {"resumes": True} | ({"reproducible": True} if is_reproducible else {})


def stored_run(folder: Folder, identity: Document) -> Document | None:
    """Returns the folder's config.json, or None if the folder has nothing to lose.

    Raises InputError if it holds another run than `identity` describes.
    """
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
    folder: Folder, config: ResolvedConfig, stored: Document | None
) -> Summary | None:
    """Returns the stored summary if these settings ask for no further step."""
    summary = read_summary(folder)
    if not stored or summary.get("status") != "finished" or WEIGHTS not in folder.names():
        return None
    cadence = Cadence.of(config, stored["steps_per_epoch"])
    stopped = summary.get("stopped_by_callback") and cadence.last_step <= summary["planned_steps"]
    return (
        summary if stopped or cadence.is_over(summary["steps"], summary["stale_epochs"]) else None
    )


def plan_resume(
    checkpoints: Checkpoints, config: ResolvedConfig, identity: Document, workers: int
) -> tuple[ResumePlan, Checkpoint | None]:
    """Returns the plan and the checkpoint to load, and changes nothing in the folder."""
    folder = checkpoints.folder
    stored = stored_run(folder, identity)
    if stored is None:
        most = REPRODUCIBLE_WORKERS if config.reproducible else max(workers, config.workers[1])
        default = default_micro_batch_size(config.batch_size, most)
        return ResumePlan(config.micro_batch_size or default), None
    micro_batch_size = stored["settings"]["micro_batch_size"]
    if summary := finished_summary(folder, config, stored):
        return ResumePlan(micro_batch_size, finished=summary), None
    checkpoint, complaints = checkpoints.newest_good()
    if checkpoint is None:
        return ResumePlan(micro_batch_size), None
    notes = [f"{each}; using {folder.path(name_of(checkpoint.step))}" for each in complaints]
    return ResumePlan(
        micro_batch_size, True, checkpoint.position["horizon"], notes=notes
    ), checkpoint
