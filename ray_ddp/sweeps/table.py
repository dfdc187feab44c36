"""The wording of a sweep's table of trials. It is plain text."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from ray_ddp.config import Config
from ray_ddp.report.runs_table import aligned, score_text
from ray_ddp.report.text import field_line
from ray_ddp.store.folder import Folder
from ray_ddp.sweeps.record import Record, Status, TrialRecord
from ray_ddp.sweeps.space import Space, shown
from ray_ddp.utils.wording import count

LIVE_ROWS = 16


def plan_lines(
    folder: Folder, record: Record, space: Space, at_once: int, largest: Config
) -> Iterator[str]:
    yield field_line("Sweep", str(folder))
    for number, (name, dimension) in enumerate(shown(space.dimensions).items()):
        yield field_line("" if number else "Search", f"{name}: {dimension}")
    left = len(record.with_status(Status.WAITING, Status.PAUSED))
    trials = f"{left:,}" + (f" left of {len(record.trials):,}" if left < len(record.trials) else "")
    each = f"{record.cpus_per_worker:g} CPU" + " and 1 GPU" * largest.use_gpu
    workers = count(largest.workers[1], "worker")
    yield field_line("Trials", f"{trials}, {at_once:,} at once, on {workers} with {each} each")


def table_lines(
    record: Record, trials: Sequence[TrialRecord], steps: Mapping[str, int] | None = None
) -> list[str]:
    """Returns a heading and a line for each trial. `steps` are those of the running ones."""
    has_forks = any(trial.parent for trial in record.trials)
    heading = ["trial", "status", "steps", _metric(record), *shown(record.trials[0].values)]
    keys, rows = record.trials[0].values, [heading + ["fork of"] * has_forks]
    for trial in trials:
        step = (steps or {}).get(trial.name, max(trial.steps, default=0))
        values = ("default" if trial.values[k] is None else str(trial.values[k]) for k in keys)
        parent = f"{trial.parent} at {trial.forked_at:,}" if trial.parent else "-"
        cells = [trial.name, trial.status, f"{step:,}", _score(record, trial), *values]
        rows.append(cells + [parent] * has_forks)
    return list(aligned(rows))


def live_lines(record: Record, steps: Mapping[str, int]) -> list[str]:
    """Returns the table of the running trials and the best others, and the count of each status."""
    ranked = record.ranked()
    chosen = sorted(ranked, key=lambda each: each.status is not Status.RUNNING)[:LIVE_ROWS]
    names = {trial.name for trial in chosen}
    counts = collections.Counter(trial.status for trial in ranked)
    total = ", ".join(f"{counts[status]:,} {status}" for status in Status if counts[status])
    return [*table_lines(record, [each for each in ranked if each.name in names], steps), total]


def ending_line(record: Record, trial: TrialRecord) -> str:
    line = f"{trial.name} ({values_text(trial)}) {trial.status}"
    if trial.error:
        return f"{line}: {trial.error}"
    return f"{line} at step {max(trial.steps, default=0):,}: {result_text(record, trial)}"


def values_text(trial: TrialRecord) -> str:
    return ", ".join(f"{name} {value}" for name, value in shown(trial.values).items())


def result_text(record: Record, trial: TrialRecord) -> str:
    return f"{_metric(record)} {_score(record, trial)}"


def _metric(record: Record) -> str:
    return record.metric.partition(":")[2] if record.metric else "score"


def _score(record: Record, trial: TrialRecord) -> str:
    score = record.best_score(trial)
    return "-" if score is None else score_text(_metric(record), score)
