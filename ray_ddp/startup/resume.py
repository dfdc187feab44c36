"""The first look at a run folder: start afresh, resume, refuse, or nothing left to do."""

import logging
from dataclasses import dataclass, field

from ray_ddp.checkpoint.code import Code, edits, read_bundle
from ray_ddp.checkpoint.fork import Fork, fork_at
from ray_ddp.checkpoint.frozen import repair
from ray_ddp.checkpoint.identity import changed_streams, refuse_changes
from ray_ddp.checkpoint.manifest import Checkpoint, Checkpoints, Manifest, name_of
from ray_ddp.checkpoint.result import archive_of, has_weights, kept_result, restore_result
from ray_ddp.checkpoint.run_config import has_damaged_config, read_config, write_config
from ray_ddp.config import SETTINGS, ResolvedConfig, flag
from ray_ddp.data.sampler import REPRODUCIBLE_WORKERS, default_micro_batch_size
from ray_ddp.engine.metrics import UnknownScore, chosen_score, ranking
from ray_ddp.errors import InputError, refuse_inexact
from ray_ddp.events import Summary
from ray_ddp.loop.cadence import Cadence
from ray_ddp.loop.epochs import known
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import BUNDLE, CONFIG, WEIGHTS, Document, is_result, read_summary
from ray_ddp.utils.wording import some_of

logger = logging.getLogger(__name__)


@dataclass
class ResumePlan:
    """How a launch begins. Every rank gets a copy."""

    micro_batch_size: int
    has_micro_batch_size: bool = False  # whether the user has given it, now or before
    halved_from: int | None = None  # the size that was given, if that did not fit into memory
    resumes: bool = False
    is_edited: bool = False  # whether the code or the data may differ from the checkpoint's
    fork: Fork | None = None  # set if that checkpoint is still the parent's
    step: int = 0  # of the checkpoint that it resumes from
    total_steps: int = 0  # that the schedule is to span; 0: as the settings say
    finished: Summary | None = None  # set if there is nothing left to do
    notes: list[str] = field(default_factory=list)


def inherited_settings(checkpoints: Checkpoints, config: ResolvedConfig) -> dict[str, object]:
    """Returns what of `config` the folder decides, before the recipe's functions run."""
    stored = read_config(checkpoints.folder) if checkpoints.any_written() else None
    if stored is None:
        return {}
    before = stored["settings"]
    inherited = dict[str, object](resumes=True, legacy_splits=stored["legacy_splits"])
    if config.seed is None:  # a script's
        inherited["seed"] = before["seed"]
    if before["reproducible"] and config.shard != "full":
        inherited["reproducible"] = True
    lasting = ("fp32", "native", "tf32") if config.use_gpu else ("fp32", "native")
    if before["precision"] in lasting and not config.precision_was_given:
        inherited["precision"] = before["precision"]
    if stored["recipe"]["scheduler"] and not config.scheduler_interval:
        inherited["scheduler_interval"] = stored["recipe"]["scheduler_interval"]
    options = dict(config.options)
    for name in (options.keys() & stored["pinned_options"]) - config.given_options:
        options[name] = before["options"][name]
        is_setting = name in SETTINGS and name not in config.derived_options
        if is_setting and before[name] != getattr(config, name) == options[name]:
            raise InputError(
                f"{flag(name)} set the recipe's option when this run began, and is now the setting "
                "of that name. Drop it, since the run keeps its option."
            )
    return inherited | {"options": options}


def stored_run(checkpoints: Checkpoints, identity: Document) -> Document | None:
    """Returns the folder's config.json, or None if the folder has nothing to lose.

    Raises InputError if it holds another run than `identity` describes.
    """
    folder = checkpoints.folder
    if not checkpoints.any_written():
        return None
    if (stored := read_config(folder)) is None:
        raise InputError(
            f"{folder} has weights but no {CONFIG}, and was left as it is. Restore it, or choose "
            "another --name (--init-from carries the weights over)."
        )
    refuse_changes(folder, stored, identity)
    _refuse_unused_settings(str(folder), stored["settings"], identity["settings"])
    if "best" in identity:
        _refuse_other_best(checkpoints, stored, identity["best"])
    return stored


def _refuse_unused_settings(folder: str, before: Document, now: Document) -> None:
    if now["init_from"] not in (None, before["init_from"]):
        refuse_inexact(
            now["allow_inexact"],
            f"--init-from {now['init_from']} would not be used, since {folder} has already begun, "
            f"from {before['init_from'] or 'its own initial weights'}. Choose another --name to "
            "use it, or drop it.",
        )
    if now["fork_from"] not in (None, before["fork_from"]):
        raise InputError(
            f"--fork-from {now['fork_from']} would not be used, since {folder} has already begun. "
            "Choose another --name to use it, or drop it."
        )
    if before["reproducible"] and now["shard"] == "full":
        refuse_inexact(
            now["allow_inexact"],
            f"{folder} began with --reproducible, which --shard full would end. Use --shard "
            "optimizer.",
        )


def _refuse_other_best(checkpoints: Checkpoints, stored: Document, best: str | None) -> None:
    """Goes by the stored scores too, since older runs do not name their rule."""
    scored = [each for each in checkpoints.known.values() if each["score"]]
    if not scored:
        return
    scores, value = scored[-1]["position"]["scores"], (scored[-1]["score"] or [])[0]
    default = "min:loss" if stored["ranks_by_loss"] else None
    try:
        rules = {chosen_score(scores, each or default) for each in (best, stored.get("best", best))}
        is_same = len(rules) == 1 and (ranking(scores, best or default) or [])[:1] == [value]
    except UnknownScore:
        is_same = False
    if not is_same:
        was = repr(stored["best"]) if "best" in stored else "another"
        raise InputError(
            f"{checkpoints.folder} chose its best weights by another score, which the new one "
            "cannot be compared with. Undo the change, or choose another --name (--init-from "
            f"carries the weights over):\n  the recipe's best: was {was}, now {best!r}"
        )


def finished_summary(
    checkpoints: Checkpoints,
    config: ResolvedConfig,
    stored: Document | None,
    code: Code,
    identity: Document,
) -> Summary | None:
    """Returns the run's result if these settings ask for no further step.

    It then repairs the files beside it, and says what it finds changed. A longer run that has not
    finished is set aside. Raises InputError if the result is that of other code or data.
    """
    folder = checkpoints.folder
    summary = read_summary(folder)
    kept = None if is_result(summary) else kept_result(folder)
    summary = kept["summary"] if kept else summary
    if not stored or not is_result(summary):
        return None
    steps, last = summary["steps"], checkpoints.known.get(summary["steps"])
    cadence = _cadence(config, stored, last)
    stopped = summary.get("stopped_by_callback") and cadence.last_step <= summary["planned_steps"]
    if not (stopped or cadence.is_over(steps, summary["stale_epochs"])) or not has_weights(folder):
        return None

    if changed := changes_since(checkpoints, stored, last, code, identity):
        raise InputError(
            f"{folder} holds the finished result of a different run: {changed}. Undo the change, "
            "or choose another --name (--init-from carries the weights over)."
        )
    notes = _config_notes(folder)
    if kept:
        restore_result(folder, kept)
    elif has_damaged_config(folder):
        write_config(folder, stored)
    bundle = last and "code" in last and read_bundle(folder, last["code"])
    if bundle and read_bundle(folder, None) is None:
        folder.write(BUNDLE, bundle)
    if (newest := max(checkpoints.known, default=0)) > steps:
        notes.append(
            f"Note: a longer run got to step {newest:,}. The result of step {steps:,} stands, and "
            "a higher --epochs or --steps goes on with the longer run."
        )
    if cadence.total_steps < steps:
        archive = archive_of(cadence.total_steps)
        where = f" That result is in {folder.path(archive)}." if folder.names(archive) else ""
        notes.append(f"Note: the run took {steps:,} steps, not {cadence.total_steps:,}.{where}")
    for note in notes:
        logger.info("%s", note)
    return summary


def plan_resume(
    checkpoints: Checkpoints,
    config: ResolvedConfig,
    stored: Document | None,
    code: Code,
    identity: Document,
    workers: int,
    has_schedule: bool,
) -> tuple[ResumePlan, Checkpoint | None]:
    """Returns the plan and the checkpoint to load. It changes no run that has steps to take."""
    folder = checkpoints.folder
    if stored is None:
        most = REPRODUCIBLE_WORKERS if config.reproducible else max(workers, config.workers[1])
        default = default_micro_batch_size(config.batch_size, most)
        return _sized(config, default, False, None), None
    before = stored["settings"]["micro_batch_size"]
    if summary := finished_summary(checkpoints, config, stored, code, identity):
        return ResumePlan(before, finished=summary), None
    folder.check_guards()
    checkpoint, complaints = checkpoints.newest_good()
    manifest, cadence = checkpoint.manifest, _cadence(config, stored, checkpoint.manifest)
    step, path = manifest["step"], folder.path(name_of(manifest["step"]))
    fork = fork_at(stored, manifest["position"])
    try:
        if fork and step >= cadence.last_step and not config.trial:
            raise InputError(
                f"--fork-from has a checkpoint of step {step:,}, so this run would take no step. "
                "Give a higher --epochs or --steps, or an earlier checkpoint's folder."
            )
        _refuse_shorter(folder, step, cadence.total_steps, config.allow_inexact)
    except InputError:
        checkpoint.close()
        raise
    if checkpoint.frozen:
        repair(folder, manifest["frozen"], checkpoint.frozen)

    plan = _sized(config, before, stored["has_micro_batch_size"], stored["halved_from"])
    plan.resumes, plan.step = True, step
    plan.notes += [f"{each}; using {path}" for each in complaints]
    plan.notes += _config_notes(folder)
    if fork:
        plan.is_edited, plan.fork = True, fork
        plan.notes.append(f"Forking {stored['settings']['fork_from']} at step {step:,}")
    elif changed := changes_since(checkpoints, stored, manifest, code, identity):
        plan.is_edited = True
        plan.notes.append(
            f"Note: {changed}. Further steps use what is there now, and each checkpoint keeps "
            "the code that made it."
        )
    plan.total_steps, notes = _schedule(manifest["position"], cadence.total_steps, has_schedule)
    plan.notes += notes
    if plan.micro_batch_size != before and not config.halved_size:
        plan.notes.append(
            f"Note: --micro-batch-size is now {plan.micro_batch_size}, not {before}. That changes "
            "dropout masks, batched augmentation, BatchNorm's groups and rounding from here on."
        )
    if (precision := stored["settings"]["precision"]) != config.precision:
        plan.notes.append(f"Note: --precision is now {config.precision}, not {precision}.")
    if read_summary(folder).get("status") == "finished" and not has_weights(folder):
        plan.notes.append(f"Note: {folder.path(WEIGHTS)} is missing or damaged, and is made again.")
    if checkpoints.has_lost_best(manifest):
        plan.notes.append(
            "Note: the best checkpoint so far, or its manifest, is missing or damaged. The best "
            "of the others takes its place."
        )
    return plan, checkpoint


def _sized(config: ResolvedConfig, size: int, was_given: bool, too_large: int | None) -> ResumePlan:
    """Returns a plan with the micro-batch size that is given, unless that is known not to fit."""
    given = config.micro_batch_size
    if config.halved_size:
        return ResumePlan(config.halved_size, True, given or too_large)
    if given and given != too_large:
        return ResumePlan(given, True)
    return ResumePlan(size, was_given, too_large)


def _refuse_shorter(folder: Folder, step: int, asked: int, allow_inexact: bool) -> None:
    if step <= asked:
        return
    beyond = f"got to step {step:,}, beyond the {asked:,} that are asked for. Ask for more"
    if kept := kept_result(folder):
        raise InputError(
            f"{folder} finished at step {kept['summary']['steps']:,}, and a longer run has since "
            f"{beyond}, or remove the checkpoints after that first step to go on from there."
        )
    refuse_inexact(allow_inexact, f"{folder} has {beyond}, or choose another --name.")


def _cadence(config: ResolvedConfig, stored: Document, manifest: Manifest | None) -> Cadence:
    position = manifest["position"] if manifest else {}
    found = position.get("epoch_ends"), position.get("resizes")
    return Cadence.of(config, stored["steps_per_epoch"], *found)


def _schedule(position: Document, asked: int, has_schedule: bool) -> tuple[int, list[str]]:
    """Returns the steps that the schedule spans: those asked for, but no fewer than at first."""
    step, before = position["step"], position["horizon"]
    if asked < step:
        return before, [f"Note: the run ends at step {step:,}, where it is."]
    total = max(asked, position["first_horizon"])
    if not (known(total) and known(before)):  # a stream, and no schedule that needs its length
        return asked, []
    notes = []
    if has_schedule and total != before:
        notes.append(f"Note: the schedule now spans {total:,} steps, not {before:,}.")
    elif total != before:
        notes.append(f"Note: the run now has {asked:,} steps, not {before:,}.")
    if has_schedule and asked < total:
        notes.append(f"Note: the run stops at step {asked:,} of a schedule that spans {total:,}.")
    return total, notes


def _config_notes(folder: Folder) -> list[str]:
    note = f"Note: {folder.path(CONFIG)} is missing or damaged; using its copy."
    return [note] if has_damaged_config(folder) else []


def changes_since(
    checkpoints: Checkpoints,
    stored: Document,
    manifest: Manifest | None,
    code: Code,
    identity: Document,
) -> str:
    """Says what may differ from when the checkpoint was made, of what a resume accepts."""
    record = (manifest.get("code") if manifest else None) or stored["older_code"]
    if record != code.record:
        if (before := read_bundle(checkpoints.folder, record)) is None:
            file = checkpoints.folder.path(record["file"] if record else BUNDLE)
            return f"{file} is missing or damaged, so the recipe's code may have changed"
        if edited := edits(before, code.bundle):
            return f"the recipe's code has changed since the run was saved ({some_of(edited)})"
    if len({stored["data_files"], identity["data_files"]} - {None}) > 1:
        return "the files in --data have changed since the run was saved"
    streams = changed_streams(stored, identity)
    return f"the stream of {streams[0]} gives other samples than it did before" if streams else ""
