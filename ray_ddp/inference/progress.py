"""Shows on standard error how far a command is: a bar on a terminal, and lines elsewhere."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from rich import progress as rich
from rich.console import Console

from ray_ddp.utils.wording import count

LINE_SECONDS = 5.0

Advance: TypeAlias = Callable[[int], None]  # takes the count of further samples


@contextlib.contextmanager
def progress(verb: str, total: int | None, always: bool = False) -> Iterator[Advance]:
    """Without a terminal, a short job prints nothing unless `always`. A stream has no `total`."""
    done, began = 0, time.monotonic()
    shown, has_lines = began, always

    def counted() -> str:
        return count(done, "sample") if total is None else f"{done:,} of {count(total, 'sample')}"

    def pace() -> str:
        if not (rate := done / (time.monotonic() - began)):
            return counted()
        text = f"{counted()}, {rate:,.{0 if rate >= 10 else 2}f} a second"
        if total is None or done >= total:
            return text
        return f"{text}, {datetime.timedelta(seconds=round((total - done) / rate))} left"

    def with_lines(samples: int) -> None:
        nonlocal done, shown, has_lines
        done += samples
        if time.monotonic() - shown >= LINE_SECONDS and done != total:
            print(f"{verb}: {pace()}", file=sys.stderr, flush=True)
            shown, has_lines = time.monotonic(), True

    def with_bar(samples: int) -> None:
        nonlocal done
        done += samples
        bar.update(task, completed=done, pace=pace())

    if sys.stderr.isatty():
        columns = rich.TextColumn(verb), rich.BarColumn(), rich.TextColumn("{task.fields[pace]}")
        # Standard output may be a file of predictions, which rich would draw into the terminal.
        with rich.Progress(
            *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
        ) as bar:
            task = bar.add_task(verb, total=total, pace=counted())
            yield with_bar
        return
    if always:
        print(f"{verb}: {counted()}", file=sys.stderr, flush=True)
    yield with_lines
    if has_lines:
        print(f"{verb}: {pace()}", file=sys.stderr, flush=True)
