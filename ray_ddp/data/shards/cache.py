"""A node's cache of blocks, which all its processes and runs share, within a limit."""

import contextlib
import fcntl
import mmap
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

from ray_ddp.data.cache import cache_root, make_private_folder, open_private
from ray_ddp.data.shards import atomic
from ray_ddp.data.shards.format import Content
from ray_ddp.utils.logs import warn_once

CHECKSUM_BYTES = 4
REFILLED_FROM = 0.9  # of the limit; so a full cache is not listed for each block


class BlockCache:
    """An entry ends in its checksum, so one that a power cut has spoilt is made again.

    The least recently used go first, but never one that a process has mapped. Whatever the limit,
    it takes no more than it leaves free on its disk, which checkpoints may need.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self.limit = folder, limit

    def get(self, name: str, make: Callable[[], Content], mapped: bool) -> Content:
        """Returns the entry. Of all who miss it at once, only one calls `make`.

        If the cache has no room, the result is returned without being stored.
        """
        path = self._folder / name
        while (content := _read(path, mapped)) is None:
            stored = False
            with contextlib.suppress(atomic.DiskFull), atomic.claimed(path) as file:
                if file is None:
                    continue
                content = make()
                if self._reserve(file, len(content) + CHECKSUM_BYTES):
                    atomic.write(file, path, content, zlib.crc32(content).to_bytes(CHECKSUM_BYTES))
                    atomic.publish(path)
                    stored = True
            content = make() if content is None else content
            if mapped and not stored:
                warn_once(
                    "Note: the shard cache is full of blocks that are in use, so each process "
                    "fetches more into its own memory. Raise --cache-limit, or free some of its "
                    "disk."
                )
            return (mapped and _read(path, mapped)) or content
        return content

    def discard(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def _reserve(self, file: IO[bytes], size: int) -> bool:
        """Grows the file to that size if room can be made.

        The ledger's count errs only upwards, whoever is killed, and each eviction corrects it.
        """
        if size > self.limit:
            return False
        with atomic.writing(self._folder):
            descriptor = open_private(self._folder.with_suffix(".used"), os.O_RDWR | os.O_CREAT)
            with open(descriptor, "r+b", buffering=0) as ledger:
                fcntl.flock(ledger, fcntl.LOCK_EX)
                used = int.from_bytes(ledger.read()) or self.limit
                free = shutil.disk_usage(self._folder).free
                if not (fits := used + size <= min(self.limit, _share(used, free))):
                    used, fits = self._evict(size, free)
                os.pwrite(descriptor, (used + size if fits else used).to_bytes(8), 0)
                if fits:
                    file.truncate(size)
                return fits

    def _evict(self, wanted: int, free: int) -> tuple[int, bool]:
        """Returns the bytes that are left, and whether `wanted` more fit beside them."""
        found = atomic.entries(self._folder)
        used = sum(size for _, size, _ in found)
        limit = min(self.limit, _share(used, free))
        for _, size, name in found:
            # What killed writers left always goes.
            is_due = used + wanted > REFILLED_FROM * limit or name.endswith(atomic.PARTIAL)
            if is_due and atomic.remove_if_unused(self._folder / name):
                used -= size
        return used, used + wanted <= limit


def block_folder() -> Path:
    return cache_root() / "shards" / "blocks"


def disk_room() -> int:
    """Returns the bytes that blocks may take of their disk."""
    with atomic.writing(folder := block_folder()):
        make_private_folder(folder)
        used = sum(size for _, size, _ in atomic.entries(folder))
        return _share(used, shutil.disk_usage(folder).free)


def _share(used: int, free: int) -> int:
    return (used + free) // 2


def _read(path: Path, mapped: bool) -> Content | None:
    """A map keeps the file's lock for as long as it lives."""
    try:
        with path.open("rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            is_mapped = mapped and os.fstat(file.fileno()).st_size > 0
            whole = memoryview(
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_mapped else file.read()
            )
    except (FileNotFoundError, NotADirectoryError):
        return None
    content = whole[:-CHECKSUM_BYTES]
    if whole[-CHECKSUM_BYTES:] != zlib.crc32(content).to_bytes(CHECKSUM_BYTES):
        path.unlink(missing_ok=True)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content
