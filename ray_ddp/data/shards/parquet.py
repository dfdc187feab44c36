"""Parquet: a block is a row group, and a sample is a dict of a row's Python values."""

import contextlib
import functools
import hashlib
import io
import re
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_ddp.data.shards.files import ShardFile
from ray_ddp.data.shards.format import BLOCK, AddNote, Content, Samples, Scan

MAGIC = b"PAR1"
PANDAS_INDEX = re.compile(r"__index_level_\d+__")  # which only some files of a set may have
WIDTHS = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8, "BYTE_ARRAY": 4}
NARROW = {"INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2}
COLUMN_BYTES = 256  # of Arrow's own description of a column
WHOLE = re.compile(r"0|-?[1-9][0-9]*")
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Parquet:
    """A block's note is its file's footer. `root` is the folder that holds all files of the set.

    `numbered` are the columns in the names of folders whose values are all whole numbers.
    """

    root: str
    numbered: tuple[str, ...] = ()

    @classmethod
    def of(cls, root: str, files: Sequence[ShardFile]) -> "Parquet":
        values = [pair for file in files for pair in cls(root)._partition(file).items()]
        texts = {
            name
            for name, value in values
            if not WHOLE.fullmatch("0" if value is None else str(value))
        }
        return cls(root, tuple(sorted({name for name, _ in values} - texts)))

    def scan(self, file: ShardFile, add_note: AddNote) -> Scan:
        tail = file.read(max(0, file.size - 8), file.size)
        length = int.from_bytes(tail[:4], "little")
        if tail[4:] != MAGIC or length + 12 > file.size:
            raise file.damaged("it does not end as a Parquet file does")
        footer = file.read(file.size - 8 - length, file.size)
        try:
            _check_columns(footer, file.size)
            metadata, starts = _parsed(footer)
            names = _columns(metadata)
            blocks = [_block(metadata, number) for number in starts.values()]
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise file.damaged(error) from None
        if sum(rows for _, _, rows, _ in blocks) != metadata.num_rows:
            raise file.damaged("its row groups do not add up to its rows")
        if not all(0 < start < stop <= file.size for start, stop, _, _ in blocks):
            raise file.damaged("a row group lies outside the file")
        note, partition = add_note(footer), self._partition(file)
        digest = hashlib.sha256(footer + repr(partition).encode()).hexdigest()
        columns = ", ".join(sorted({*names, *partition}))
        return Scan(np.array([(*each, *note) for each in blocks], BLOCK), digest, columns=columns)

    def decode(self, file: ShardFile, start: int, raw: Content, note: bytes) -> Content:
        metadata, starts = _parsed(note)
        try:
            with pq.ParquetFile(
                _Range(raw, start, file.size),
                metadata=metadata,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as reader:
                table = reader.read_row_group(starts[start], use_threads=False)
            table.validate(full=True)
        except (pa.ArrowException, OSError) as error:
            raise file.damaged(f"row group {starts[start]}: {error}") from None
        if len(table) != metadata.row_group(starts[start]).num_rows:
            raise file.damaged(f"row group {starts[start]} has lost rows")
        table = table.drop_columns(list(filter(PANDAS_INDEX.fullmatch, table.column_names)))
        for name, index in _ranges(metadata).items():
            first = sum(metadata.row_group(number).num_rows for number in range(starts[start]))
            table = table.append_column(name, pa.array(index[first : first + len(table)]))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return memoryview(sink.getvalue())

    def samples(self, file: ShardFile, decoded: Content, note: bytes) -> Samples:
        table = pa.ipc.open_stream(pa.py_buffer(decoded)).read_all()
        columns = [
            (name, column.chunk(0) if column.num_chunks == 1 else column)  # which is faster
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]
        partition = self._partition(file)
        return lambda row: partition | {name: column[row].as_py() for name, column in columns}

    def _partition(self, file: ShardFile) -> dict[str, str | int | None]:
        """Returns the columns that are kept in the names of folders, as in label=3/."""
        found: dict[str, str | int | None] = {}
        for folder in file.path.removeprefix(self.root).split("/")[:-1]:
            name, is_column, text = map(urllib.parse.unquote, folder.partition("="))
            if is_column:
                kind = int if name in self.numbered else str
                found[name] = None if text == HIVE_NULL else kind(text)
        return found


def _check_columns(footer: bytes, size: int) -> None:
    """Has pyarrow plan a read of all columns, which raises where their metadata is damaged.

    Its `RowGroupMetaData.column` would abort the process instead.
    """
    metadata, nothing = pq.read_metadata(pa.BufferReader(MAGIC + footer)), _Range(b"", size, size)
    with (
        contextlib.suppress(_NotAtHand),
        pq.ParquetFile(nothing, metadata=metadata, pre_buffer=True) as reader,
    ):
        next(reader.iter_batches(1, use_threads=False), None)


@functools.lru_cache(64)
def _parsed(footer: bytes) -> tuple[pq.FileMetaData, dict[int, int]]:
    """Returns the metadata, and the number of each row group with rows by its first byte."""
    metadata = pq.read_metadata(pa.BufferReader(MAGIC + footer))
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return metadata, {_span(group)[0]: n for n, group in enumerate(groups) if group.num_rows}


def _columns(metadata: pq.FileMetaData) -> list[str]:
    names = metadata.schema.to_arrow_schema().names
    return [*(name for name in names if not PANDAS_INDEX.fullmatch(name)), *_ranges(metadata)]


def _ranges(metadata: pq.FileMetaData) -> dict[str, range]:
    """Returns a named index that pandas has stored as a range, and not as a column."""
    schema = metadata.schema.to_arrow_schema()
    found = {
        str(each["name"]): range(each["start"], each["stop"], each["step"])
        for each in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(each, dict) and each["name"] not in (None, *schema.names)
    }
    return {name: index for name, index in found.items() if len(index) == metadata.num_rows}


def _span(group: pq.RowGroupMetaData) -> tuple[int, int]:
    spans = []
    for column in map(group.column, range(group.num_columns)):
        start = min(filter(None, (column.dictionary_page_offset, column.data_page_offset)))
        spans.append((start, start + column.total_compressed_size))
    return min(spans)[0], max(spans)[1]


def _block(metadata: pq.FileMetaData, number: int) -> tuple[int, int, int, int]:
    """The size is an estimate. What a dictionary encodes takes more memory than the file says."""
    group, size = metadata.row_group(number), 0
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
