"""Arrow's IPC files and streams: a block is a run of record batches."""

import hashlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ray_ddp.data.shards.columns import classes_of, kinds_of
from ray_ddp.data.shards.files import ShardFile
from ray_ddp.data.shards.format import BLOCK, AddNote, Content, Scan
from ray_ddp.data.shards.layout import USUAL_BLOCK
from ray_ddp.data.shards.rows import Rows, note_nulls, serialized
from ray_ddp.errors import InputError

FILE_MAGIC = b"ARROW1"
READ_BYTES = 8 << 20
END_BYTES = 8  # of the mark that ends a stream


class _Batch(NamedTuple):
    rows: pa.RecordBatch
    start: int
    raw: bytes
    like: pa.RecordBatch | None  # has the dictionaries that are in force where `raw` begins


@dataclass(frozen=True)
class Arrow(Rows):
    """A block's note begins a stream that its bytes continue: the schema, and any dictionaries."""

    block_bytes: int = USUAL_BLOCK

    def scan(self, file: ShardFile, add_note: AddNote) -> Scan:
        source, digest = _Watched(file), hashlib.sha256()
        blocks: list[list[int]] = []
        nulls: dict[str, int] = {}
        opening, note = b"", (0, 0)
        try:
            is_file = file.read(0, len(FILE_MAGIC)) == FILE_MAGIC
            reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
            for batch in (_of_file if is_file else _of_stream)(reader, source):
                digest.update(batch.raw)
                if not len(batch.rows):
                    continue
                is_adjacent = blocks and blocks[-1][1] == batch.start
                if not is_adjacent or blocks[-1][3] >= self.block_bytes:
                    if (now := _opening(reader.schema, batch.like)) != opening:
                        opening, note = now, add_note(now)
                    blocks.append([batch.start, batch.start, 0, 0, *note])
                blocks[-1][1] += len(batch.raw)
                blocks[-1][2] += len(batch.rows)
                blocks[-1][3] += batch.rows.nbytes
                note_nulls(nulls, batch.rows, len(blocks) - 1)
            classes = classes_of(reader.schema)
        except InputError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise file.damaged(error) from None
        columns = self.columns(file, kinds_of(reader.schema))
        digest.update(repr((reader.schema.names, self.folders(file))).encode())
        filled = np.array([tuple(block) for block in blocks], BLOCK)
        return Scan(filled, digest.hexdigest(), True, columns, classes=classes, nulls=nulls)

    def decode(self, file: ShardFile, start: int, raw: Content, note: bytes) -> Content:
        try:
            table = pa.ipc.open_stream(b"".join([note, raw])).read_all()
            table.validate(full=True)
        except (pa.ArrowException, OSError) as error:
            raise file.damaged(f"from byte {start:,} on: {error}") from None
        return serialized(table)


def _of_file(reader: pa.ipc.RecordBatchFileReader, source: "_Watched") -> Iterator[_Batch]:
    if reader.num_record_batches:
        reader.get_batch(0)  # which also reads all dictionaries
    for number in range(reader.num_record_batches):
        source.seen.clear()
        rows = reader.get_batch(number)
        yield _Batch(rows, *source.take(), rows)


def _of_stream(reader: pa.ipc.RecordBatchStreamReader, source: "_Watched") -> Iterator[_Batch]:
    source.seen.clear()
    before = None
    for rows in reader:
        yield _Batch(rows, *source.take(), before)
        before = rows
    if not source.take()[1]:
        raise ValueError("it is cut short, or its writer was not closed")
    if source.read(1):
        raise ValueError("a second stream follows the first")


def _opening(schema: pa.Schema, like: pa.RecordBatch | None) -> bytes:
    """Returns the beginning of a stream that has no rows yet."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as writer:
        if like is not None:
            writer.write_batch(like.take(pa.array([], pa.int64())))
    return sink.getvalue().to_pybytes()[:-END_BYTES]


class _Watched(io.RawIOBase):
    """A shard that is read ahead. `seen` has the pieces that its reader has asked for."""

    def __init__(self, file: ShardFile) -> None:
        self._file, self._at, self._first, self._ahead = file, 0, 0, b""
        self.seen: dict[int, bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1, /) -> bytes:
        start, stop = self._at, min(self._at + size, self._file.size)
        if not self._first <= start <= stop <= self._first + len(self._ahead):
            self._first, self._ahead = start, self._file.read(start, max(stop, start + READ_BYTES))
        self.seen[start] = piece = self._ahead[start - self._first : stop - self._first]
        self._at += len(piece)
        return piece

    def take(self) -> tuple[int, bytes]:
        """Returns the start and the bytes of what was seen, and forgets it."""
        seen, self.seen = self.seen, {}
        return min(seen), b"".join(seen[start] for start in sorted(seen))
