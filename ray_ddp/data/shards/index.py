"""A shard's index: made once a node for each version of the file, and kept in the node's cache.

The file holds the compressed notes, the blocks, the rest of the scan as JSON, and then a trailer.
"""

import contextlib
import json
import os
import struct
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ray_ddp.data.cache import cache_root
from ray_ddp.data.shards import atomic
from ray_ddp.data.shards.files import ShardFile
from ray_ddp.data.shards.format import BLOCK, Format, Scan
from ray_ddp.errors import DataUnavailable

LAYOUT = 2  # raise it when an index or a cached block changes its form
TRAILER = struct.Struct("<QQI")  # the lengths of the blocks and of the JSON, and their checksum
AFTER = struct.Struct("<QQ")  # begins a note: the range of the note that goes before it, if any
KEPT_SECONDS = 30 * 86400  # after an index's last use
READ_BYTES = 8 << 20
ATTEMPTS = 5  # several threads may find an index spoilt, and remove each other's new one


def index_folder() -> Path:
    return cache_root() / "shards" / "index"


def remove_old_indexes() -> int:
    """Also removes what killed writers left. Returns the bytes of the rest."""
    left = 0
    with contextlib.suppress(FileNotFoundError):
        for used_at, size, name in atomic.entries(index_folder()):
            is_old = used_at < time.time() - KEPT_SECONDS or name.endswith(atomic.PARTIAL)
            left += 0 if is_old and atomic.remove_if_unused(index_folder() / name) else size
    return left


@dataclass(frozen=True)
class Index:
    """With `checksums`, a file is read through even if its format does not need that."""

    file: ShardFile
    format: Format
    checksums: bool

    @property
    def name(self) -> str:
        return atomic.name_for(LAYOUT, self)

    def scan(self) -> Scan:
        path = index_folder() / self.name
        while (found := _load(path)) is None:
            self._build(path)
        return found

    def note(self, start: int, stop: int) -> bytes:
        """An index that was removed or spoilt during the run is made again."""
        path = index_folder() / self.name
        for _ in range(ATTEMPTS):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                with contextlib.suppress(zlib.error):
                    return _note(file.fileno(), start, stop)
                atomic.remove_if_unused(path)
            self._build(path)
        raise DataUnavailable(f"the index of {self.file} in {path.parent} cannot be read back.")

    def _build(self, path: Path) -> None:
        with atomic.claimed(path) as out:
            if out is None:
                return

            def add_note(note: bytes, after: tuple[int, int] = (0, 0)) -> tuple[int, int]:
                start = out.tell()
                atomic.write(out, path, zlib.compress(AFTER.pack(*after) + note))
                return start, out.tell()

            scan = self.format.scan(self.file, add_note)
            if self.checksums and not scan.is_whole:
                scan.checksum = self._checksum()
            blocks = zlib.compress(scan.blocks.tobytes(), 1)
            rest = json.dumps(vars(scan) | {"blocks": None}).encode()
            trailer = TRAILER.pack(len(blocks), len(rest), zlib.crc32(blocks + rest))
            atomic.write(out, path, blocks, rest, trailer)
            atomic.publish(path)

    def _checksum(self) -> str:
        checksum = 0
        for start in range(0, self.file.size, READ_BYTES):
            checksum = zlib.crc32(self.file.read(start, start + READ_BYTES), checksum)
        return f"{checksum:08x}"


def _note(descriptor: int, start: int, stop: int) -> bytes:
    if start == stop:
        return b""
    content = zlib.decompress(os.pread(descriptor, stop - start, start))
    return _note(descriptor, *AFTER.unpack_from(content)) + content[AFTER.size :]


def _load(path: Path) -> Scan | None:
    try:
        with path.open("rb") as file:
            end = file.seek(0, os.SEEK_END) - TRAILER.size
            file.seek(max(0, end))
            first, second, checksum = TRAILER.unpack(file.read().ljust(TRAILER.size, b"\xff"))
            file.seek(max(0, end - first - second))
            content = file.read()[: -TRAILER.size]
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not content or zlib.crc32(content) != checksum:
        path.unlink(missing_ok=True)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    blocks = np.frombuffer(zlib.decompress(content[:first]), BLOCK)
    return Scan(**json.loads(content[first:]) | {"blocks": blocks})
