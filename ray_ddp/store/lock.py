"""One launch at a time in a run folder: flock on a disk, a best-effort lease on S3."""

import contextlib
import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator

import psutil

from ray_ddp.errors import InputError, StorageError
from ray_ddp.store.folder import DiskFolder, Folder, open_folder
from ray_ddp.store.run import Document

LOCK = ".lock"
RENEW_SECONDS = 3.0
MISSED_RENEWALS = 4  # after which a lease is taken to be a dead run's


@contextlib.contextmanager
def locked(folder: Folder) -> Iterator[str]:
    """Creates and holds the folder. Yields a token by which workers recognise it."""
    owner = {"token": secrets.token_hex(8), "host": socket.gethostname(), "pid": os.getpid()}
    holding = _flock(folder, owner) if isinstance(folder, DiskFolder) else _lease(folder, owner)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(holding)
        except (OSError, StorageError) as error:
            cause = error if isinstance(error, StorageError) else f"{folder}: {error.strerror}."
            raise InputError(
                f"the run folder is not writable: {cause} Choose another --storage-path."
            ) from None
        yield str(owner["token"])


def lock_owner(folder: Folder) -> Document:
    try:
        return dict(json.loads(folder.read(LOCK) or b"{}"))
    except (ValueError, TypeError):
        return {}


def is_held(folder: Folder) -> bool:
    """Tells whether a launch is alive in the folder, and writes nothing. On S3 it takes seconds."""
    if not isinstance(folder, DiskFolder):
        seen = lock_owner(folder)
        return "pid" in seen and _is_alive(folder, seen)
    try:
        with (folder.root / LOCK).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def _in_use(folder: Folder) -> InputError:
    owner = lock_owner(folder)
    holder = f"process {owner['pid']} on {owner['host']}" if owner else "another launch"
    return InputError(f"{folder} is already in use by {holder}. Stop it, or choose another --name.")


@contextlib.contextmanager
def _flock(folder: DiskFolder, owner: Document) -> Iterator[None]:
    folder.root.mkdir(parents=True, exist_ok=True)
    path = folder.root / LOCK
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder removes the file, perhaps between our open and our flock.
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            raise _in_use(folder) from None
        file.truncate(0)
        json.dump(owner, file)
        file.flush()
        os.fsync(file.fileno())
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()
                folder.root.rmdir()  # succeeds only if the launch wrote nothing


@contextlib.contextmanager
def _lease(folder: Folder, owner: Document) -> Iterator[None]:
    folder = open_folder(folder.location)  # no retries: a wrong bucket should fail at once
    if (seen := lock_owner(folder)) and _is_alive(folder, seen):
        raise _in_use(folder)
    folder.write(LOCK, json.dumps(owner).encode())
    time.sleep(0.2)  # of two launches that wrote together, the later one wins
    if lock_owner(folder).get("token") != owner["token"]:
        raise _in_use(folder)
    released = threading.Event()

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with contextlib.suppress(StorageError):
                folder.write(LOCK, json.dumps({**owner, "renewed": time.time()}).encode())

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        released.set()
        renewing.join()
        with contextlib.suppress(StorageError):
            folder.remove(LOCK)


def _is_alive(folder: Folder, seen: Document) -> bool:
    """Watches for a renewal, which needs no agreement between clocks."""
    if seen.get("host") == socket.gethostname() and not psutil.pid_exists(seen["pid"]):
        return False
    for _ in range(2 * MISSED_RENEWALS):
        time.sleep(RENEW_SECONDS / 2)
        if (now := lock_owner(folder)) != seen:
            return bool(now)
    return False
