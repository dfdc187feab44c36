"""The first look at a sweep's folder: start afresh, resume with any further trials, or refuse."""

from collections.abc import Iterator, Sequence

from ray_ddp.checkpoint.code import edits, read_bundle
from ray_ddp.checkpoint.identity import describe_settings
from ray_ddp.checkpoint.manifest import Checkpoints
from ray_ddp.config import RUN, SETTINGS, Config, flag, named_options
from ray_ddp.engine.advice import advised
from ray_ddp.errors import InputError, RayDDPError, refuse_inexact
from ray_ddp.launch.ray.ray_data import no_ray_started
from ray_ddp.launch.spec import running_users_code, try_workload
from ray_ddp.recipe import Recipe
from ray_ddp.script.spec import Script
from ray_ddp.startup.resume import stored_run
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import Document
from ray_ddp.sweeps.plan import Plan
from ray_ddp.sweeps.record import Record, Status, TrialRecord
from ray_ddp.sweeps.settings import SweepSettings
from ray_ddp.sweeps.space import Values, shown
from ray_ddp.utils import paging
from ray_ddp.utils.wording import some_of

# Besides those of the group RUN, the settings by which trials would cease to be comparable.
SHARED = ("init_from", "fork_from", "precision", "sync_batchnorm")
TRIED = 20  # trials, before the sweep is taken to have none that can start


def open_record(
    folder: Folder, config: Config, code: bytes, sweep: SweepSettings, drawn: Sequence[Values]
) -> Record:
    """Returns the record, in which each trial with work left is waiting. It writes nothing.

    Raises InputError if the folder holds another sweep.
    """
    settings, record = _shared_settings(config, sweep), Record.read(folder)
    if record is None or not any(_has_begun(folder, trial) for trial in record.trials):
        record = Record(settings)
    elif changes := list(_changes(record, settings, sweep, drawn)):
        raise InputError(
            f"{folder} holds a different sweep. Undo the change, or choose another --name:"
            + "".join(f"\n  {line}" for line in changes)
        )
    elif (before := read_bundle(folder, None)) and (edited := edits(before, code)):
        refuse_inexact(
            config.allow_inexact or not any(trial.scores for trial in record.trials),
            f"the code has changed since {folder} began ({some_of(edited)}), so its trials would "
            "not be comparable. Undo the change, or choose another --name.",
        )
    record.trials = [
        trial
        for trial in record.trials
        if trial.parent or trial.values in drawn or _has_begun(folder, trial)
    ]
    for trial in record.trials:
        # A population has replaced those that failed in an earlier round.
        if trial.status is Status.RUNNING or (trial.status is Status.FAILED and not record.rounds):
            trial.status, trial.error = Status.WAITING, None
        if trial.status is Status.WAITING and trial.stops and trial.is_saved(folder):
            trial.status = Status.PAUSED
    known = [trial.values for trial in record.trials]
    for values in drawn:
        if values not in known:
            record.add(values)
    return record


def check_trials(
    folder: Folder, plan: Plan, record: Record, trained: Recipe | Script | None, data_is_here: bool
) -> None:
    """Raises what every trial would raise, or that the data is not what the trials have had."""
    errors: list[RayDDPError] = []
    for trial in sorted(record.trials, key=lambda each: not each.scores)[:TRIED]:
        identity = None
        try:
            with running_users_code("before any trial started"), no_ray_started():
                request = plan.request(trial, trained)
                spec = request.load()
                if data_is_here and isinstance(spec.recipe, Recipe):
                    with advised(None), paging.enabled(spec.config.shard != "none"):
                        workload = try_workload(spec.recipe, spec.config)
                        identity = workload.identity() if workload and trial.scores else None
                request.close()
        except RayDDPError as error:
            errors.append(error)
            continue
        if identity:
            stored_run(Checkpoints(folder.child(trial.name)), identity)
        return
    raise errors[0]


def _has_begun(folder: Folder, trial: TrialRecord) -> bool:
    return bool(trial.steps) or Checkpoints(folder.child(trial.name)).any_written()


def _shared_settings(config: Config, sweep: SweepSettings) -> Document:
    """Returns those that were given, by their flags. The others follow from the code."""
    given = describe_settings(config)["settings"]
    names = [name for name, each in SETTINGS.items() if each.metadata["group"] == RUN]
    settings = {name: given[name] for name in (*names, *SHARED)}
    settings |= {name: str(value) for name, value in named_options(given["options"]).items()}
    if sweep.scheduler == "pbt":
        settings |= {"scheduler": "pbt", "decide_after": sweep.decide_after}
    return {flag(name): value for name, value in settings.items() if value is not None}


def _changes(
    record: Record, settings: Document, sweep: SweepSettings, drawn: Sequence[Values]
) -> Iterator[str]:
    for name in record.settings | settings:
        was, now = (each.get(name, "the default") for each in (record.settings, settings))
        if was != now:
            yield f"{name}: was {was}, now {now}"
    rules = {each.replace(":val_", ":") for each in (record.metric, sweep.metric) if each}
    if len(rules) > 1:
        yield f"--metric: was {record.metric}, now {sweep.metric}"
    first = [trial.values for trial in record.trials if trial.parent is None]
    if first[0].keys() != drawn[0].keys():
        was, now = (", ".join(shown(values)) for values in (first[0], drawn[0]))
        yield f"--search: was for {was}, now for {now}"
    elif record.rounds and first != list(drawn):
        yield "--search or --trials: the population that they give is another"
