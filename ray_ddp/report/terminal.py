"""What the user sees: a live bar on a terminal, plain lines anywhere else."""

import builtins
import collections
import contextlib
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from ray_ddp.events import (
    Evaluated,
    Event,
    LiveTable,
    Notice,
    Printed,
    RunStarted,
    StepsTaken,
    WarningRaised,
)
from ray_ddp.report import text
from ray_ddp.utils.wording import for_terminal

LINE_SECONDS, TABLE_SECONDS = 5, 30
MAX_WAITING_CHARACTERS = 32 << 20  # of printed lines that nobody reads; later ones are dropped
LINE_OVERHEAD = 100  # a waiting line's memory besides its text


class Terminal:
    """Shows events on a thread of its own, so a reader that is slow or gone holds nobody up.

    The function `also` gets each event too, and must not block.
    """

    def __init__(self, also: Callable[[Event], None] | None = None) -> None:
        self._screen, self._also = _Screen(), also
        self._events: collections.deque[Event] = collections.deque()
        self._changed = threading.Condition()
        self._waiting_characters = self._dropped = 0
        self._closing = False
        self._thread = threading.Thread(target=self._work, name="terminal", daemon=True)
        self._thread.start()

    def show(self, event: Event) -> None:
        """Queues the event and returns at once. Any thread may call it."""
        if self._also:
            self._also(event)
        with self._changed:
            if isinstance(event, Printed):
                if self._waiting_characters > MAX_WAITING_CHARACTERS:
                    self._dropped += 1
                    return
                self._waiting_characters += len(event.text) + LINE_OVERHEAD
            last = self._events[-1] if self._events else None
            if isinstance(event, StepsTaken | LiveTable) and type(last) is type(event):
                self._events.pop()
            self._events.append(event)
            self._changed.notify()

    def close(self, timeout: float | None = None) -> None:
        """Waits until all is shown, or for `timeout` seconds."""
        with self._changed:
            if self._dropped:
                lines, self._dropped = self._dropped, 0
                self.show(Notice(f"Note: the output was not read; {lines:,} lines were dropped."))
            self._closing = True
            self._changed.notify()
        self._thread.join(timeout)

    def _work(self) -> None:
        with contextlib.closing(self._screen):
            while event := self._next():
                # A closed pipe, or the caller's narrow stream, is no reason to lose the run.
                with contextlib.suppress(OSError, UnicodeError):
                    self._screen.draw(event)

    def _next(self) -> Event | None:
        with self._changed:
            self._changed.wait_for(lambda: self._events or self._closing)
            event = self._events.popleft() if self._events else None
            if isinstance(event, Printed):
                self._waiting_characters -= len(event.text) + LINE_OVERHEAD
            return event


class _Screen:
    """Draws events on the streams that were standard output and error when it was made."""

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()
        self._out, self._err = self._own(sys.stdout), self._own(sys.stderr)
        self._show_warning = warnings.showwarning
        # No markup or highlighting: paths and class names are the user's text.
        self._console = Console(
            file=self._out,
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
            force_jupyter=False,
            force_terminal=self._out.isatty(),
        )
        self._bar: Progress | None = None
        self._live: Live | None = None
        self._last_line = self._table_at = time.monotonic()
        self._last_table: list[str] = []
        self._has_shown_plan = False
        self._seen: set[str | tuple[str, str]] = set()

    def _own(self, stream: TextIO) -> TextIO:
        """Opens the descriptor anew, so a failed or blocked write leaves `stream` usable."""
        if stream not in (sys.__stdout__, sys.__stderr__):
            return stream
        with contextlib.suppress(OSError):
            stream.flush()
        form = {"encoding": stream.encoding, "errors": "backslashreplace"}
        return self._cleanup.enter_context(open(stream.fileno(), "w", 1, closefd=False, **form))  # type: ignore[call-overload]

    def draw(self, event: Event) -> None:
        match event:
            case StepsTaken():
                self._progress(event)
            case LiveTable():
                self._table(event.lines)
            case RunStarted():
                self._plan(event)
            case Evaluated():
                self._say(text.evaluation_line(event))
            case Notice() if not event.once or self._is_new(event.text):
                self._say(event.text, event.style)
            case Printed(to_stderr=False):  # the recipe's own line, whose colours are meant
                self._put(event.text)
            case Printed():
                self._end_bar()
                self._write(self._err, event.text)
            case WarningRaised() if self._is_new((event.category, event.text)):
                self._end_bar()
                self._warn(event)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._cleanup:
            self._end_bar()

    def _is_new(self, key: str | tuple[str, str]) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def _say(self, message: str, style: str | None = None) -> None:
        self._put(for_terminal(message), style)

    def _put(self, line: str, style: str | None = None) -> None:
        if self._console.is_terminal:
            self._console.print(line, style=style)
        else:
            self._write(self._out, line)
        self._last_line = time.monotonic()

    def _write(self, stream: TextIO, line: str) -> None:
        print(line, file=stream, flush=True)

    def _warn(self, event: WarningRaised) -> None:
        """Goes through the caller's own hook, so that it can log or record the warning."""
        category = getattr(builtins, event.base)
        if event.category != event.base:
            category = type(event.category, (category,), {})
        self._show_warning(category(event.text), category, event.filename, event.line)

    def _plan(self, plan: RunStarted) -> None:
        """Shows all of the first plan, and after a restart only where the ranks are now."""
        lines = [] if self._has_shown_plan else list(text.plan_lines(plan))
        if lines or len({rank.host for rank in plan.ranks}) > 1:
            lines += text.placement_lines(plan.ranks)
        self._has_shown_plan = True
        for line in lines:
            self._say(line)

    def _progress(self, event: StepsTaken) -> None:
        line = text.progress_line(event)
        if not self._console.is_terminal:
            if time.monotonic() - self._last_line >= LINE_SECONDS:
                self._say(line)
            return
        if self._bar is None:
            self._bar = Progress(
                BarColumn(bar_width=14),
                TextColumn("{task.description}", markup=False),
                console=self._console,
                transient=True,
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task(line, total=event.last_step)
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0], completed=event.step, description=line, refresh=True
        )

    def _table(self, lines: list[str]) -> None:
        if not lines:
            self._end_bar()
        elif self._console.is_terminal:
            if self._live is None:
                quiet = dict.fromkeys(("auto_refresh", "redirect_stdout", "redirect_stderr"), False)
                self._live = Live(console=self._console, transient=True, **quiet)  # type: ignore[arg-type]
                self._live.start()
            rows = Text(for_terminal("\n".join(lines)), no_wrap=True, overflow="ellipsis")
            self._live.update(rows, refresh=True)
        elif time.monotonic() - self._table_at >= TABLE_SECONDS and lines != self._last_table:
            self._table_at, self._last_table = time.monotonic(), lines
            self._say("\n".join(lines))

    def _end_bar(self) -> None:
        shown, self._bar, self._live = self._bar or self._live, None, None
        if shown is not None:
            shown.stop()
