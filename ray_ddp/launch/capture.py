"""Turns what a process prints, logs and warns into events, so that no reader can block it."""

import builtins
import contextlib
import io
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TextIO, TypeAlias

from ray_ddp.events import Event, Notice, Printed, WarningRaised
from ray_ddp.utils.logs import notes_sent_to
from ray_ddp.utils.redaction import redacted

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Emit: TypeAlias = Callable[[Event], None]


class _LineSink(io.RawIOBase):
    """Passes on whole lines. Of a line that is redrawn with \\r, only the last version counts."""

    def __init__(self, original: TextIO, send: Callable[[str], object]) -> None:
        self.original, self.send = original, send
        self._rest = bytearray()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.original.fileno()

    def write(self, data: "ReadableBuffer") -> int:
        chunk = bytes(data)
        self._rest += chunk
        if b"\n" in chunk or b"\r" in chunk:
            *lines, rest = self._rest.split(b"\n")
            self._rest = rest[rest.rfind(b"\r", 0, -1) + 1 :]
            for line in lines:
                self.send(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))
        return len(chunk)

    def end_line(self) -> None:
        if self._rest:
            self.write(b"\n")

    def finish(self) -> None:
        """Sends an unfinished line. Later lines, from a logging handler say, pass through."""
        self.end_line()
        self.send = lambda line: print(line, file=self.original, flush=True)


@contextlib.contextmanager
def lines_sent_to(emit: Emit, stderr: bool = False) -> Iterator[None]:
    """Replaces sys.stdout, or sys.stderr, by a stream of Printed events. No descriptor changes."""
    original = sys.stderr if stderr else sys.stdout
    sink = _LineSink(original, lambda line: emit(Printed(redacted(line), to_stderr=stderr)))
    stream = io.TextIOWrapper(sink, "utf-8", "backslashreplace", write_through=True)  # type: ignore[type-var]
    with (contextlib.redirect_stderr if stderr else contextlib.redirect_stdout)(stream):
        try:
            yield
        finally:
            sink.finish()


def end_lines() -> None:
    """Sends the unfinished lines of the streams that `lines_sent_to` has put in."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(sink := getattr(stream, "buffer", None), _LineSink):
            sink.end_line()


@contextlib.contextmanager
def notes_and_warnings_sent_to(emit: Emit) -> Iterator[None]:
    """Sends ray_ddp's notes, and the warnings that pass Python's filters, to be shown once."""

    def show(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        base = next(c for c in category.__mro__ if _is_built_in(c) and issubclass(c, Warning))
        text = redacted(str(message))
        emit(WarningRaised(text, category.__name__, base.__name__, filename, lineno))

    before, warnings.showwarning = warnings.showwarning, show
    try:
        with notes_sent_to(lambda text: emit(Notice(text, style=None, once=True))):
            yield
    finally:
        warnings.showwarning = before


def portable_warning_filters() -> list[tuple]:
    """Returns this process's warning filters, but for those whose class needs an import."""
    return [each for each in warnings.filters if _is_built_in(each[2])]


def _is_built_in(kind: object) -> bool:
    return getattr(builtins, getattr(kind, "__name__", ""), None) is kind
