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
    """One run of a sweep. It can be passed wherever a run's folder is asked for.

    Attributes:
        path, name: The run folder, and its name.
        values: The searched settings and options.
        status: "finished", "stopped", "diverged" or "failed".
        steps: How far it has trained.
        score: That of the weights that `load_model` gives, or None.
        parent: The name of the trial that it is a fork of, or None.
        error: Why it has diverged or failed, or None.
    """

    path: str
    name: str
    values: dict[str, Option]
    status: str
    steps: int
    score: float | None
    parent: str | None
    error: str | None

    def __fspath__(self) -> str:
        return self.path


@dataclass(frozen=True)
class SweepResult:
    """A finished sweep.

    Attributes:
        path, name: The sweep's folder, and its name.
        metric: What ranks the trials, as in "max:val_accuracy".
        best, trials: The best `Trial`; and all of them, the best first.
        command: What trains the best trial again. For a fork, it has a line for each run.
    """

    path: str
    name: str
    metric: str
    best: Trial
    command: str
    trials: list[Trial] = field(repr=False)


def result_of(folder: Folder, name: str, record: Record, commands: Sequence[str]) -> SweepResult:
    trials = [
        Trial(
            path=folder.child(each.name).location,
            name=each.name,
            values=shown(each.values),
            status=each.status.value,
            steps=each.last_step,
            score=each.score,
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
