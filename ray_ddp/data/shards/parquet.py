"""Parquet: a block is a row group, and a sample is a dict of a row's Python values."""

import contextlib
import hashlib
import io
import struct
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_ddp.data.shards.columns import INTEGER, classes_of, kinds_of
from ray_ddp.data.shards.files import ShardFile
from ray_ddp.data.shards.footer import cut
from ray_ddp.data.shards.format import BLOCK, AddNote, Content, Scan
from ray_ddp.data.shards.rows import Rows, folder_columns, serialized

MAGIC = b"PAR1"
# Ends a note: the lengths of the footer's parts before and after the row groups, the number of
# this group, its first row, and the file's rows.
PLACE = struct.Struct("<5Q")
WIDTHS = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8, "BYTE_ARRAY": 4}
NARROW = {"INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2}
COLUMN_BYTES = 256  # of Arrow's own description of a column


@dataclass(frozen=True)
class Parquet(Rows):
    """A block's note has its file's footer without the other row groups.

    `shared` is the deepest folder that holds all files. The columns above it have one value, and
    are no part of a file's digest.
    """

    shared: str = ""

    def scan(self, file: ShardFile, add_note: AddNote) -> Scan:
        tail = file.read(max(0, file.size - 8), file.size)
        length = int.from_bytes(tail[:4], "little")
        if tail[4:] != MAGIC or length + 12 > file.size:
            raise file.damaged("it does not end as a Parquet file does")
        footer = file.read(file.size - 8 - length, file.size)
        try:
            metadata = pq.read_metadata(pa.BufferReader(MAGIC + footer))
            _check_columns(metadata, file.size)
            schema, parts = metadata.schema.to_arrow_schema(), cut(footer)
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            filled = {number: group for number, group in enumerate(groups) if group.num_rows}
            blocks = [_block(metadata, group) for group in filled.values()]
            total = sum(group.num_rows for group in filled.values())
            kinds = kinds_of(schema) | dict.fromkeys(_ranges(schema, total), INTEGER)
            classes, nulls = classes_of(schema), dict[str, int]()
            for position, number in enumerate(filled):
                for column in parts.groups[number].nulls:
                    nulls.setdefault(metadata.schema.column(column).path, position)
        except (pa.ArrowException, OSError, ValueError, IndexError) as error:
            raise file.damaged(error) from None
        if metadata.num_rows not in (0, total):  # some writers leave it at 0
            raise file.damaged("its row groups do not add up to its rows")
        if not all(0 < start < stop <= file.size for start, stop, _, _ in blocks):
            raise file.damaged("a row group lies outside the file")
        before, after = parts.before, parts.after[:-8]
        common, first, noted = add_note(before + after), 0, []
        for number, block in zip(filled, blocks, strict=True):
            place = PLACE.pack(len(before), len(after), number, first, total)
            noted.append((*block, *add_note(parts.groups[number].content + place, common)))
            first += filled[number].num_rows
        folders = folder_columns(file, self.shared, self.numbered)
        digest = hashlib.sha256(footer + repr(folders).encode()).hexdigest()
        columns = self.columns(file, kinds)
        return Scan(np.array(noted, BLOCK), digest, False, columns, classes=classes, nulls=nulls)

    def decode(self, file: ShardFile, start: int, raw: Content, note: bytes) -> Content:
        before, after, number, first, total = PLACE.unpack(note[-PLACE.size :])
        footer = note[:before] + note[before + after : -PLACE.size] + note[before : before + after]
        try:
            ending = len(footer).to_bytes(4, "little") + MAGIC
            metadata = pq.read_metadata(pa.BufferReader(MAGIC + footer + ending))
            with pq.ParquetFile(
                _Range(raw, start, file.size),
                metadata=metadata,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as reader:
                table = reader.read_row_group(0, use_threads=False)
            table.validate(full=True)
        except (pa.ArrowException, OSError) as error:
            raise file.damaged(f"row group {number}: {error}") from None
        if len(table) != metadata.row_group(0).num_rows:
            raise file.damaged(f"row group {number} has lost rows")
        for name, index in _ranges(table.schema, total).items():
            table = table.append_column(name, pa.array(index[first : first + len(table)]))
        return serialized(table)


def _check_columns(metadata: pq.FileMetaData, size: int) -> None:
    """Has pyarrow plan a read of all columns, which raises where their metadata is damaged.

    Its `RowGroupMetaData.column` would abort the process instead.
    """
    with (
        contextlib.suppress(_NotAtHand),
        pq.ParquetFile(_Range(b"", size, size), metadata=metadata, pre_buffer=True) as reader,
    ):
        next(reader.iter_batches(1, use_threads=False), None)


def _ranges(schema: pa.Schema, rows: int) -> dict[str, range]:
    """Returns a named index that pandas has stored as a range, and not as a column."""
    found = {
        str(each["name"]): range(each["start"], each["stop"], each["step"])
        for each in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(each, dict) and each["name"] not in (None, *schema.names)
    }
    return {name: index for name, index in found.items() if len(index) == rows}


def _span(group: pq.RowGroupMetaData) -> tuple[int, int]:
    spans = []
    for column in map(group.column, range(group.num_columns)):
        start = min(filter(None, (column.dictionary_page_offset, column.data_page_offset)))
        spans.append((start, start + column.total_compressed_size))
    return min(spans)[0], max(spans)[1]


def _block(metadata: pq.FileMetaData, group: pq.RowGroupMetaData) -> tuple[int, int, int, int]:
    """The size is an estimate. What a dictionary encodes takes more memory than the file says."""
    size = 0
    for place in range(group.num_columns):
        column, kind = group.column(place), metadata.schema.column(place)
        size += COLUMN_BYTES + 4 * group.num_rows * kind.max_repetition_level  # a list's offsets
        width = NARROW.get(kind.converted_type) or WIDTHS.get(column.physical_type, 0)
        size += max(column.total_uncompressed_size, width * column.num_values)
    return *_span(group), group.num_rows, size


class _NotAtHand(OSError):
    """A read began outside a `_Range`."""


class _Range(io.RawIOBase):
    """A file of which one range is at hand. pyarrow reads a little beyond it in old files."""

    def __init__(self, content: Content, start: int, size: int) -> None:
        self._content, self._start, self._size, self._at = memoryview(content), start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1, /) -> bytes:
        at, self._at = self._at - self._start, self._at + size
        if not 0 <= at < len(self._content):
            raise _NotAtHand("a column lies outside its row group")
        return bytes(self._content[at : at + size]).ljust(size, b"\0")
