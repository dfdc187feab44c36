"""Files that a node's processes write once between them, whole or not at all."""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ray_ddp.data.cache import make_private_folder, open_private
from ray_ddp.errors import InputError

PARTIAL = ".part"


class DiskFull(InputError):
    """The cache's disk has no room for a write."""


def name_for(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[IO[bytes] | None]:
    """Yields a file for `publish`, or None if `path` exists, maybe after another has written it."""
    partial = path.with_suffix(PARTIAL)
    while not path.exists():
        with writing(path.parent):
            make_private_folder(path.parent)
            descriptor = open_private(partial, os.O_RDWR | os.O_CREAT)
        with open(descriptor, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not _is_at(file, partial):  # its last holder has published or removed it
                continue
            try:
                file.truncate(0)
                yield None if path.exists() else file
                return
            finally:
                if _is_at(file, partial):
                    partial.unlink()
    yield None


def write(file: IO[bytes], path: Path, *parts: bytes | memoryview) -> None:
    with writing(path.parent):
        for part in parts:
            rest = memoryview(part).cast("B")
            while rest:
                rest = rest[file.write(rest) :]


def publish(path: Path) -> None:
    with writing(path.parent):
        path.with_suffix(PARTIAL).replace(path)


def remove_if_unused(path: Path) -> bool:
    """Removes a file unless a process is writing or mapping it. Tells whether it is gone."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_there := _is_at(file, path):
                path.unlink()
            return is_there
    except BlockingIOError:
        return False
    except FileNotFoundError:
        return path.suffix != PARTIAL  # which may have been published


def entries(folder: Path) -> list[tuple[float, int, str]]:
    """Returns the time, size and name of each file, with the oldest first."""
    found: dict[str, tuple[float, int, str]] = {}
    # A file that is published during a listing can be missed by it, but not by a second.
    for entry in itertools.chain.from_iterable(os.scandir(folder) for _ in range(2)):
        if entry.name not in found:
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                found[entry.name] = status.st_mtime, status.st_size, entry.name
    return sorted(found.values())


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = DiskFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
        raise kind(
            f"cannot write the shard cache in {folder}: {error.strerror or error}. Set "
            "RAY_DDP_CACHE to a writable folder with room, or lower --cache-limit."
        ) from None


def _is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
