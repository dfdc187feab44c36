"""One launch at a time in a run folder, and a guard that stops one that has lost it.

`.lock` names the holder by a token. Others are kept out by flock, or where there is none, as on
S3, by a lease that the holder renews.
"""

import contextlib
import errno
import fcntl
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import psutil

from ray_ddp.errors import InputError, StorageError
from ray_ddp.store.folder import DiskFolder, Folder
from ray_ddp.store.ownership import FLOCK, LOCK, holds_run
from ray_ddp.store.run import Document, parse_json

logger = logging.getLogger(__name__)

RENEW_SECONDS = 4.0
MISSED_RENEWALS = 3  # after which a lease is taken to be a dead run's
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_flocked: set[IO[str]] = set()


def _let_go_in_child() -> None:
    """A forked loader process would hold the flock for seconds after its launch has died."""
    while _flocked:
        _flocked.pop().close()


os.register_at_fork(after_in_child=_let_go_in_child)


class LockLost(StorageError):
    """The folder is no longer this launch's."""


@contextlib.contextmanager
def locked(folder: Folder, holds_ours: Callable[[Folder], object] = holds_run) -> Iterator[str]:
    """Creates, holds and guards the folder. Yields a token by which workers recognise it.

    Raises InputError if it is foreign or in use. So does the first write into a run that cannot be
    locked, since a finished one needs none. `holds_ours` tells those cases apart.
    """
    token = secrets.token_hex(8)
    plain = folder.child("")  # no retries: a wrong bucket should fail at once
    with contextlib.ExitStack() as stack:
        has_run = False
        try:
            has_run = bool(holds_ours(plain))
            _take(plain, _owner(token), stack)
            guard_by_token(folder, token)
        except (OSError, StorageError) as error:
            refusal = _not_writable(folder, error)
            if not has_run:
                raise refusal from None

            def refuse() -> None:
                raise refusal

            folder.guards.append(refuse)
        yield token


@contextlib.contextmanager
def exclusive(folder: Folder) -> Iterator[None]:
    """Creates, holds and guards a folder that is no run's.

    Raises InputError if it is in use, and OSError or StorageError if it cannot be written.
    """
    token = secrets.token_hex(8)
    with contextlib.ExitStack() as stack:
        _take(folder.child(""), _owner(token), stack)
        guard_by_token(folder, token)
        yield


def _owner(token: str) -> Document:
    return {"token": token, "host": socket.gethostname(), "pid": os.getpid()}


def guard_by_token(folder: Folder, token: str) -> None:
    """Lets the folder change only while its lock carries the token, be the holder alive or dead."""
    others = [guard for guard in folder.guards if not isinstance(guard, _TokenGuard)]
    folder.guards[:] = [*others, _TokenGuard(folder, token)]


class _TokenGuard:
    def __init__(self, folder: Folder, token: str) -> None:
        self._folder, self._plain, self._token = folder, folder.child(""), token
        self._series: object | None = None
        self._seen_at = 0.0

    def __call__(self) -> None:
        # By the wall clock, which goes on while the machine sleeps.
        folder, series, now = self._folder, self._folder.series, time.time()
        on_disk = isinstance(folder, DiskFolder)
        recent = series and series is self._series and abs(now - self._seen_at) < RENEW_SECONDS
        if recent and not on_disk:
            return
        try:
            owner = lock_owner(self._plain)
            if not owner and on_disk:
                if not self._plain.names():
                    raise OSError("the run folder was moved or removed, or its disk is away")
                owner = lock_owner(self._plain)  # it may have come back just now
        except StorageError as error:
            raise OSError(str(error)) from None
        if owner.get("token") != self._token:
            cause = f"{_holder(owner)} has taken it" if owner else "its lock is gone"
            raise LockLost(
                f"{folder} is no longer this launch's: {cause}. The folder was moved or replaced, "
                "or this launch was cut off from it. Nothing more was written. If it was moved, "
                "resume under its new name."
            )
        self._series, self._seen_at = series, now


def lock_owner(folder: Folder) -> Document:
    return parse_json(folder.read(LOCK))


def is_held(folder: Folder) -> bool:
    """Tells whether a launch is alive in the folder, and writes nothing. On S3 it takes seconds."""
    owner = lock_owner(folder)
    if isinstance(folder, DiskFolder) and "renewed" not in owner:
        return _is_flocked(folder.root / FLOCK)
    return _holds_lease(folder, owner)


def _holds_lease(folder: Folder, owner: Document) -> bool:
    has_lease = "renewed" in owner or not isinstance(folder, DiskFolder)
    return has_lease and "pid" in owner and _is_renewed(folder, owner)


def _is_flocked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _is_renewed(folder: Folder, seen: Document) -> bool:
    """Watches for a renewal, which needs no agreement between clocks."""
    if seen.get("host") == socket.gethostname() and not psutil.pid_exists(seen["pid"]):
        return False
    for _ in range(2 * MISSED_RENEWALS):
        time.sleep(RENEW_SECONDS / 2)
        if (now := lock_owner(folder)) != seen:
            return bool(now)
    return False


def _take(folder: Folder, owner: Document, stack: contextlib.ExitStack) -> None:
    """Puts on `stack` what gives the folder back."""
    has_flock = isinstance(folder, DiskFolder) and stack.enter_context(_flock(folder))
    seen, content = folder.read(LOCK), _content(owner, is_lease=not has_flock)
    if _holds_lease(folder, parse_json(seen)):
        raise _in_use(folder)
    if not folder.swap(LOCK, seen, content):
        folder.swap(LOCK, None, content)  # its holder may have ended while it was watched
    if lock_owner(folder).get("token") != owner["token"]:
        raise _in_use(folder)
    stack.callback(_release, folder, owner)
    if not has_flock:
        released = threading.Event()
        renewing = threading.Thread(target=_renew, args=(folder, owner, released), daemon=True)
        renewing.start()
        stack.callback(renewing.join)
        stack.callback(released.set)


@contextlib.contextmanager
def _flock(folder: DiskFolder) -> Iterator[bool]:
    """Yields False on a file system that has none."""
    folder.root.mkdir(parents=True, exist_ok=True)
    path = folder.root / FLOCK
    with path.open("a") as file:

        def is_ours() -> bool:
            return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            has_flock = True
        except BlockingIOError:
            raise _in_use(folder) from None
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            has_flock = False
        if not is_ours():  # the last holder removed the file between our open and our flock
            raise _in_use(folder)
        _flocked.add(file)
        try:
            yield has_flock
        finally:
            _flocked.discard(file)
            with contextlib.suppress(OSError):
                if is_ours() or not has_flock:
                    path.unlink(missing_ok=True)
                    folder.root.rmdir()  # succeeds only if the launch wrote nothing


def _content(owner: Document, is_lease: bool) -> bytes:
    return json.dumps(owner | ({"renewed": time.time()} if is_lease else {})).encode()


def _renew(folder: Folder, owner: Document, released: threading.Event) -> None:
    held, missed = None, 0
    while not released.wait(RENEW_SECONDS):
        cause = "it has been taken or removed, or the server refuses the write."
        try:
            # Unknown after a failure: a write whose reply was lost may have counted.
            old, held = held or folder.read(LOCK), None
            new = _content(owner, is_lease=True)
            if parse_json(old).get("token") == owner["token"] and folder.swap(LOCK, old, new):
                held = new
        except StorageError as error:
            cause = str(error)
        missed = 0 if held else missed + 1
        if missed == MISSED_RENEWALS:
            text = "Warning: the lock of %s is not being renewed, so another launch may take it: %s"
            logger.warning(text, folder, cause)


def _release(folder: Folder, owner: Document) -> None:
    with contextlib.suppress(StorageError):
        if parse_json(content := folder.read(LOCK)).get("token") == owner["token"]:
            folder.swap(LOCK, content, None)


def _holder(owner: Document) -> str:
    return f"process {owner['pid']} on {owner.get('host')}" if "pid" in owner else "another launch"


def _in_use(folder: Folder) -> InputError:
    holder = _holder(lock_owner(folder))
    return InputError(f"{folder} is already in use by {holder}. Stop it, or choose another --name.")


def _not_writable(folder: Folder, error: OSError | StorageError) -> InputError:
    cause = str(error) if isinstance(error, StorageError) else f"{folder}: {error.strerror}."
    is_full = any(os.strerror(code) in cause for code in (errno.ENOSPC, errno.EDQUOT))
    fix = "Free some space there." if is_full else "Allow that, or choose another --storage-path."
    return InputError(f"the run folder is not writable: {cause} {fix}")
