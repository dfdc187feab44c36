"""The `ray_ddp` logger. INFO is a note for the user, and DEBUG traces a launch."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

from ray_ddp.utils.redaction import redacted
from ray_ddp.utils.wording import for_terminal

LOGGER = logging.getLogger("ray_ddp")


class _ConsoleHandler(logging.Handler):
    """Prints notes, and warnings to standard error, unless a launch has taken them over."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.sink: Callable[[str], None] | None = None
        self.warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if self.sink:
            self.sink(redacted(self.format(record)))
        else:
            stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
            print(for_terminal(self.format(record)), file=stream, flush=True)


class RedactingFormatter(logging.Formatter):
    """Formats records without their secrets."""

    def format(self, record: logging.LogRecord) -> str:
        return redacted(super().format(record))


_console = _ConsoleHandler(logging.INFO)


def set_up_logging() -> None:
    """Shows notes without any configuration. The root logger would show them a second time."""
    LOGGER.setLevel(LOGGER.level or logging.DEBUG)
    LOGGER.addHandler(_console)
    LOGGER.propagate = False


def warn_once(text: str) -> None:
    """Logs a warning unless this launch has already given it."""
    if text not in _console.warned:
        _console.warned.add(text)
        LOGGER.warning("%s", text)


@contextlib.contextmanager
def notes_sent_to(sink: Callable[[str], None]) -> Iterator[None]:
    """Passes the text of notes and warnings to `sink` in place of printing it."""
    before, _console.sink = _console.sink, sink
    _console.warned.clear()
    try:
        yield
    finally:
        _console.sink = before
