"""The errors a user is meant to read. Each carries the exit code of the command."""

import difflib
import signal
import traceback
from collections.abc import Iterable
from pathlib import Path

PACKAGE = Path(__file__).parent


class RayDDPError(Exception):
    """Base class; the message is complete and needs no traceback."""

    exit_code = 1
    resumable = True  # the same command can get further
    reported = False  # another rank has shown it


class InputError(RayDDPError, ValueError):
    """Bad settings or data."""

    exit_code = 2
    resumable = False


class TrainingError(RayDDPError):
    """The run failed: a bug in the recipe, a diverged loss, lost storage or too many faults."""


class Diverged(TrainingError):
    """A resume would take the same steps again."""

    resumable = False


class RunStopped(RayDDPError):
    """A signal stopped the run."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


class PeerLost(Exception):
    """Another process of the run went away. Never the user's fault, so worth a retry."""


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that names the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def users_traceback(error: BaseException) -> str:
    """The traceback from the first frame outside this package, torch and the import machinery."""
    described = traceback.TracebackException.from_exception(error)
    for position, frame in enumerate(described.stack):
        path = frame.filename
        if not (path.startswith((f"{PACKAGE}/", "<frozen")) or "/torch/" in path):
            del described.stack[:position]
            break
    return "".join(described.format()).rstrip()
