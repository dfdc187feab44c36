"""What the formats of tables share: a decoded block is Arrow, and a sample is a dict of a row."""

import re
import urllib.parse
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ray_ddp.data.shards.columns import INTEGER, NULL, TEXT, ColumnTypes, Kind
from ray_ddp.data.shards.files import ShardFile
from ray_ddp.data.shards.format import Content, Samples
from ray_ddp.errors import InputError

PANDAS_INDEX = re.compile(r"__index_level_\d+__")  # which only some files of a set may have
WHOLE, DIGITS = re.compile(r"0|-?[1-9][0-9]*"), re.compile(r"-?[0-9]+")
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Rows:
    """The folders under `root` may be columns, as label=3/ is. `numbered` are those of integers."""

    root: str
    numbered: tuple[str, ...] = ()

    def samples(self, file: ShardFile, decoded: Content, note: bytes) -> Samples:
        table = pa.ipc.open_stream(pa.py_buffer(decoded)).read_all()
        columns = [
            (name, column.chunk(0) if column.num_chunks == 1 else column)  # which is faster
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]
        folders = self.folders(file)
        return lambda row: folders | {name: column[row].as_py() for name, column in columns}

    def folders(self, file: ShardFile) -> dict[str, str | int | None]:
        """Returns the columns that are kept in the names of the file's folders."""
        return folder_columns(file, self.root, self.numbered)

    def columns(self, file: ShardFile, own: dict[str, Kind]) -> dict[str, Kind]:
        """Returns the kinds of all columns of a sample, given those in the file."""
        kinds = {int: INTEGER, str: TEXT}
        folders = {name: kinds.get(type(value), NULL) for name, value in self.folders(file).items()}
        return folders | {name: own[name] for name in own if not PANDAS_INDEX.fullmatch(name)}


def folder_columns(
    file: ShardFile, root: str, numbered: Collection[str] = ()
) -> dict[str, str | int | None]:
    found: dict[str, str | int | None] = {}
    for folder in file.path.removeprefix(root).split("/")[:-1]:
        name, is_column, text = map(urllib.parse.unquote, folder.partition("="))
        if is_column:
            kind = int if name in numbered else str
            found[name] = None if text == HIVE_NULL else kind(text)
    return found


def numbered_folders(root: str, files: Sequence[ShardFile], given: ColumnTypes) -> tuple[str, ...]:
    """Returns the folders' columns that hold integers. Raises InputError if that is in doubt."""
    values: dict[str, set[str]] = {}
    for file in files:
        for name, value in folder_columns(file, root).items():
            values.setdefault(name, set()).update(() if value is None else [str(value)])
    numbered, types = [], dict(given)
    for name, texts in sorted(values.items()):
        numbers, words = (
            set(filter(WHOLE.fullmatch, texts)),
            texts - {*filter(DIGITS.fullmatch, texts)},
        )
        is_integer = pa.types.is_integer(types[name]) if name in types else numbers == texts
        if words and (is_integer or (numbers and name not in types)):
            raise InputError(
                f"the folders {name}=... must be all integers or all text, and {name}={min(words)} "
                f"is no integer. For text, give each set column_types={{{name!r}: 'string'}}."
            )
        numbered += [name] * is_integer
    return tuple(numbered)


def serialized(table: pa.Table) -> Content:
    """Returns the table as `Rows.samples` takes it."""
    table = table.drop_columns(list(filter(PANDAS_INDEX.fullmatch, table.column_names)))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return memoryview(sink.getvalue())


def note_nulls(nulls: dict[str, int], table: pa.Table | pa.RecordBatch, block: int) -> None:
    """Adds the block to `Scan.nulls`, for each column that has its first null there."""
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if column.null_count:
            nulls.setdefault(name, block)
