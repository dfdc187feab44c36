"""The errors a user is meant to read. Each carries the exit code of the command."""

import difflib
import signal
import traceback
from collections.abc import Iterable
from pathlib import Path

from ray_ddp.utils.redaction import redacted

PACKAGE = Path(__file__).parent


class RayDDPError(Exception):
    """The base class. The message is complete and needs no traceback."""

    exit_code = 1
    resumable = True  # the same command can get further
    lacks_workers = False  # the cluster had no room for them
    reported = False  # another rank has shown it

    def __str__(self) -> str:
        return redacted(super().__str__())


class InputError(RayDDPError, ValueError):
    """The settings, the recipe or the data cannot be used as they are."""

    exit_code = 2
    resumable = False


class GpuFailure(InputError):
    """A GPU cannot run a kernel. An elastic run that has trained goes on without its node."""


class TrainingError(RayDDPError):
    """The run failed: a bug in the recipe, a diverged loss, lost storage or too many faults."""


class Diverged(TrainingError):
    """The loss or the weights stopped being finite. A resume would take the same steps again."""

    resumable = False


class OutOfMemory(TrainingError):
    """A pass ran out of memory. The launch begins again, with micro-batches of size `smaller`."""

    smaller = 0


class StorageError(TrainingError):
    """Storage stayed full or out of reach for as long as it was retried."""


class DataUnavailable(StorageError):
    """The data stayed out of reach. The run's own state and storage are sound."""


class RunStopped(RayDDPError):
    """A signal stopped the run. `exit_code` is 128 plus its number."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


class PeerLost(Exception):
    """Another process of the run went away. The attempt can be retried."""


def refuse_inexact(allowed: bool, message: str) -> None:
    """Raises InputError unless `allowed`. The message says what would be wrong, and the fix."""
    if not allowed:
        raise InputError(f"{message} Or add --allow-inexact to go on as it is.")


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns a sentence that names the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def users_traceback(error: BaseException) -> str:
    """Formats the traceback from its first frame outside this package, torch and importlib."""
    described = traceback.TracebackException.from_exception(error)
    for position, frame in enumerate(described.stack):
        path = frame.filename
        if not (path.startswith((f"{PACKAGE}/", "<frozen")) or "/torch/" in path):
            del described.stack[:position]
            break
    return redacted("".join(described.format()).rstrip())
