"""Cuts a text file into blocks of whole records."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ray_ddp.data.shards.files import ShardFile
from ray_ddp.errors import InputError

READ_BYTES = 8 << 20
MAX_RECORD_BYTES = 64 << 20


class LocalShard(NamedTuple):
    start: int
    raw: bytes
    line: int  # on which it begins, counted from 1


def pieces(
    file: ShardFile, start: int, size: int, end_of: Callable[[bytes], int]
) -> Iterator[LocalShard]:
    """Yields the file from `start` on in pieces of about that size, each of them valid UTF-8.

    `end_of` returns the end of the last whole record in bytes that begin with one, or else 0.
    """
    ahead, at, line, wanted = b"", 0, 1 + file.read(0, start).count(b"\n"), size
    while start < file.size:
        if (read_to := start + len(ahead) - at) < min(start + wanted, file.size):
            ahead, at = ahead[at:] + file.read(read_to, start + max(wanted, READ_BYTES)), 0
        raw = ahead[at : at + wanted]
        if not (end := len(raw) if start + wanted >= file.size else end_of(raw)):
            if wanted >= MAX_RECORD_BYTES:
                cause = f"a record is longer than {MAX_RECORD_BYTES >> 20} MiB"
                raise unreadable(file, line, cause, "Look for a quote or a line that does not end.")
            wanted *= 2
            continue
        yield checked(file, piece := LocalShard(start, raw[:end], line))
        start, at, line, wanted = start + end, at + end, line + piece.raw.count(b"\n"), size


def checked(file: ShardFile, piece: LocalShard) -> LocalShard:
    """Raises InputError unless the piece is UTF-8."""
    try:
        piece.raw.decode()
    except UnicodeDecodeError as error:
        line = piece.line + piece.raw.count(b"\n", 0, error.start)
        raise unreadable(file, line, "it is not UTF-8", "Save the file as UTF-8.") from None
    return piece


def unreadable(file: ShardFile, line: int, cause: object, fix: str) -> InputError:
    return InputError(f"cannot read {file} from line {line:,} on: {str(cause).rstrip('.')}. {fix}")
