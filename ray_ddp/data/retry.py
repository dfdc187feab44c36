"""Reads from a data set again after an I/O error that may pass."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from ray_ddp.utils.logs import warn_once

QUICK_SECONDS = 2.0  # for an error of any other kind, which is most likely a bad file
PASSING = {
    errno.EAGAIN, errno.EBUSY, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EIO, errno.ENETDOWN,
    errno.ENETUNREACH, errno.ENOTCONN, errno.ESTALE,
}  # fmt: skip

Value = TypeVar("Value")


def retried(read: Callable[[], Value], seconds: float) -> Value:
    """Returns what `read` gives, or raises its OSError after trying for up to `seconds`."""
    failed_at, pause = None, 0.1
    while True:
        try:
            return read()
        except OSError as error:
            failed_at = failed_at or time.monotonic()
            may_pass = error.errno in PASSING or isinstance(error, ConnectionError | TimeoutError)
            limit = max(seconds, QUICK_SECONDS) if may_pass else QUICK_SECONDS
            if time.monotonic() - failed_at + pause > limit:
                raise
            cause = error.strerror or type(error).__name__
            warn_once(f"Note: reading the data failed ({cause}), and is tried again.")
        time.sleep(pause)
        pause = min(2 * pause, 2)
