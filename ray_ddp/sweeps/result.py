"""What a finished sweep returns and prints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ray_ddp.config import Option
from ray_ddp.report.text import field_line, watch_line
from ray_ddp.store.folder import Folder
from ray_ddp.sweeps import table
from ray_ddp.sweeps.record import Record
from ray_ddp.sweeps.space import shown


@dataclass(frozen=True)
class Trial:
    """One run of a sweep. It can be passed wherever a run's folder is asked for."""

    path: str
    name: str
    values: dict[str, Option]  # the searched ones
    status: str
    steps: int
    score: float | None  # that of its best evaluation
    parent: str | None  # the trial that it is a fork of
    error: str | None

    def __fspath__(self) -> str:
        return self.path


@dataclass(frozen=True)
class SweepResult:
    """A finished sweep. Its `trials` are in the order of their scores, the best first."""

    path: str
    name: str
    metric: str
    best: Trial
    command: str  # that trains the best trial again; a line for each run if that is a fork
    trials: list[Trial] = field(repr=False)


def result_of(folder: Folder, name: str, record: Record, commands: Sequence[str]) -> SweepResult:
    trials = [
        Trial(
            path=folder.child(each.name).location,
            name=each.name,
            values=shown(each.values),
            status=each.status.value,
            steps=max(each.steps, default=0),
            score=record.best_score(each),
            parent=each.parent,
            error=each.error,
        )
        for each in record.ranked()
    ]
    metric = record.metric or ""
    return SweepResult(folder.location, name, metric, trials[0], "\n".join(commands), trials)


def result_lines(
    folder: Folder, record: Record, commands: Sequence[str]
) -> Iterator[tuple[str, str | None]]:
    """Yields each line with its style."""
    best = record.ranked()[0]
    result = f"{table.result_text(record, best)} with {table.values_text(best)}"
    yield field_line("Best", f"{best.name}: {result}"), "bold green"
    yield field_line("Results", folder.path(best.name)), None
    for number, command in enumerate(commands):
        yield field_line("" if number else "Train it", command), None
    yield watch_line(folder, ""), None
