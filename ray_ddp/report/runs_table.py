"""The table that `python -m ray_ddp.runs` prints. It is plain text."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from ray_ddp.config import SETTINGS, flag
from ray_ddp.report.listing import ListedRun
from ray_ddp.utils.wording import escaped

# These say where and how safely a run goes on, and change nothing that it learns.
UNIMPORTANT = (
    "name", "storage_path", "address", "launcher", "backend", "cpus_per_worker", "loader_workers",
    "checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "max_failures", "timeout",
    "start_timeout", "storage_timeout", "log_every", "report_to", "profile", "verbose",
    "timing_only",
)  # fmt: skip


def table_lines(runs: Sequence[ListedRun]) -> Iterator[str]:
    """A heading, and a line for each run. A setting's column is headed by its flag."""
    readable = [run for run in runs if not run.problem]
    names = dict.fromkeys(name for run in readable for name in run.settings)
    differing = [
        name
        for name in names
        if name not in UNIMPORTANT and len({_setting(run, name) for run in readable}) > 1
    ]
    rows = [["name", "status", "steps", "best", *map(flag, differing)]]
    for run in runs:
        steps = "-" if run.steps is None else f"{run.steps:,}"
        settings = ("-" if run.problem else _setting(run, name) for name in differing)
        best = f"{run.best[0]} {score_text(*run.best)}" if run.best else "-"
        rows.append([run.name, run.status, steps, best, *settings])
    return aligned(rows)


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Returns the rows as lines, whose cells stand in columns."""
    rows = [list(map(escaped, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, strict=True)
        yield "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in cells).rstrip()


def _setting(run: ListedRun, name: str) -> str:
    """A run from before a setting existed has its default."""
    value = run.settings.get(name, SETTINGS[name].default if name in SETTINGS else None)
    if isinstance(value, list):  # a range of workers
        return ":".join(dict.fromkeys(map(str, value)))
    return "-" if value is None else str(value)


def score_text(name: str, value: float) -> str:
    return f"{value:.2%}" if name == "val_accuracy" else f"{value:.5g}"
