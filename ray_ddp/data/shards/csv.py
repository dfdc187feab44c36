"""CSV with a header: a block is a run of records, and all of a file's blocks get the same types."""

import codecs
import collections
import functools
import hashlib
import json
import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ray_ddp.data.shards.columns import ColumnTypes, kinds_of
from ray_ddp.data.shards.files import ShardFile
from ray_ddp.data.shards.format import BLOCK, AddNote, Content, Scan
from ray_ddp.data.shards.layout import USUAL_BLOCK
from ray_ddp.data.shards.rows import Rows, serialized
from ray_ddp.data.shards.text import pieces, unreadable
from ray_ddp.errors import InputError

# A quote opens a cell only as its first character, and line ends within such a cell are text.
CELLS = rb'(?:[^"\r\n]++|(?<![^,\r\n])"(?:[^"]++|"")*+"|(?<=[^,\r\n])")*+'
RECORDS = re.compile(rb"(?:%b[\r\n])*+" % CELLS)
LAST_RECORD, HEADER = re.compile(CELLS), re.compile(rb"[\r\n]*+%b" % CELLS)
EMPTY_ROW = re.compile(rb'(?<![^\r\n])[,"]+(?![^\r\n])')
# One with a zero in front, such as a postcode, is no number.
INTEGER = r"^ *-?(0|[1-9][0-9]*) *$"
NUMBER = r"^ *[-+]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|[iI]nf(inity)?) *$"
TRUE, FALSE = ["true", "True", "TRUE"], ["false", "False", "FALSE"]
MISSING = pyarrow.csv.ConvertOptions().null_values
FIX = "The first line must name the columns, and commas must part the cells."


@dataclass
class _Census:
    """What the cells of a column are, in a whole file."""

    cells: int = 0
    empty: int = 0
    missing: int = 0  # empty, NA, null and the like
    integers: int = 0
    numbers: int = 0
    truths: int = 0
    odd: list[str] = field(default_factory=list)  # the first that is no number

    def add(self, cells: pa.ChunkedArray) -> bool:
        """Counts them, and tells whether any is missing."""
        given = cells.filter(pc.invert(pc.is_in(cells, pa.array(MISSING))))
        is_number, is_integer = (pc.match_substring_regex(given, p) for p in (NUMBER, INTEGER))
        try:
            given.filter(is_integer).cast(pa.int64())
        except pa.ArrowInvalid:  # a float would round an integer that is too long for int64
            is_long = pc.and_(is_integer, pc.match_substring_regex(given, "[0-9]{19}"))
            is_number, is_integer = pc.and_not(is_number, is_long), pc.and_not(is_integer, is_long)
        self.cells += len(cells)
        self.empty += _count(pc.equal(cells, ""))
        self.missing += len(cells) - len(given)
        self.integers += _count(is_integer)
        self.numbers += _count(is_number)
        self.truths += _count(pc.is_in(given, pa.array(TRUE + FALSE)))
        self.odd = self.odd or given.filter(pc.invert(is_number))[:1].to_pylist()
        return len(given) < len(cells)

    def type(self, file: ShardFile, name: str) -> pa.DataType:
        """Raises InputError for a column of numbers among which there is some text."""
        if not (given := self.cells - self.missing):
            return pa.null() if self.empty == self.cells else pa.string()
        kinds = (self.integers, pa.int64()), (self.numbers, pa.float64()), (self.truths, pa.bool_())
        if found := [type for count, type in kinds if count == given]:
            return found[0]
        if 2 * self.numbers >= given:
            raise InputError(
                f"the column {name} of {file} holds numbers, and also {self.odd[0][:80]!r}. "
                f"Correct that, or read it as text with column_types={{{name!r}: 'string'}}."
            )
        return pa.string()


@dataclass(frozen=True)
class Csv(Rows):
    """A block's note is its file's schema. `types` are those that the user has given."""

    block_bytes: int = USUAL_BLOCK
    types: ColumnTypes = ()

    def _given(self, names: list[str]) -> dict[str, pa.DataType]:
        return dict(self.types)

    def scan(self, file: ShardFile, add_note: AddNote) -> Scan:
        names, start = _header(file, self.block_bytes)
        given, texts = self._given(names), pa.schema([(name, pa.string()) for name in names])
        stated = pa.schema([(name, given.get(name, pa.string())) for name in names])
        census = {name: _Census() for name in names if name}
        blocks: list[tuple[int, int, int, int]] = []
        digest, nulls = hashlib.sha256(), dict[str, int]()
        for piece in pieces(file, start, self.block_bytes, _last_record_end):
            digest.update(piece.raw)
            if not LAST_RECORD.fullmatch(piece.raw, end := _last_record_end(piece.raw)):
                line = piece.line + piece.raw.count(b"\n", 0, end)
                raise unreadable(
                    file, line, "a quote is never closed", 'Write one in a cell as "".'
                )
            if not piece.raw.strip(b"\r\n"):
                continue
            try:
                table = _parsed(piece.raw, texts)
                if stated != texts:
                    _parsed(piece.raw, stated)
            except pa.ArrowException as error:
                raise unreadable(file, piece.line, error, FIX) from None
            for name, column in census.items():
                if column.add(table[name]):
                    nulls.setdefault(name, len(blocks))
            if len(table):
                blocks.append((piece.start, piece.start + len(piece.raw), len(table), table.nbytes))
        types = {name: given.get(name) or each.type(file, name) for name, each in census.items()}
        _refuse_data_as_header(file, {n: t for n, t in types.items() if n not in given}, names)
        schema = pa.schema([(name, types.get(name, pa.string())) for name in names])
        note = add_note(schema.serialize().to_pybytes())
        digest.update(
            json.dumps([names, list(map(str, schema.types)), self.folders(file)]).encode()
        )
        columns = self.columns(file, kinds_of(pa.schema(types)))
        nulls = {name: block for name, block in nulls.items() if types[name] != pa.string()}
        found = np.array([(*block, *note) for block in blocks], BLOCK)
        return Scan(found, digest.hexdigest(), True, columns, nulls=nulls)

    def decode(self, file: ShardFile, start: int, raw: Content, note: bytes) -> Content:
        try:
            return serialized(_parsed(raw, pa.ipc.read_schema(pa.py_buffer(note))))
        except pa.ArrowException as error:
            raise file.damaged(f"from byte {start:,} on: {error}") from None


@dataclass(frozen=True)
class CsvLike(Csv):
    """Reads new files like an earlier set. Digits are text, except in that set's `numeric`."""

    numeric: tuple[str, ...] = ()

    def _given(self, names: list[str]) -> dict[str, pa.DataType]:
        return {name: pa.string() for name in names if name not in self.numeric} | dict(self.types)


def _header(file: ShardFile, size: int) -> tuple[list[str], int]:
    """Returns the names of the columns, and where the rows begin."""
    start = len(codecs.BOM_UTF8) * (file.read(0, 3) == codecs.BOM_UTF8)
    if (first := next(pieces(file, start, size, _last_record_end), None)) is None:
        return [], file.size
    line = (HEADER.match(first.raw) or [b""])[0]
    try:
        names = _read(line + b"\n", pyarrow.csv.ReadOptions(), None).column_names
    except pa.ArrowException as error:
        raise unreadable(file, 1, error, FIX) from None
    names = [name.strip() for name in names]
    if not any(names) or b"\0" in line:
        raise unreadable(file, 1, "it has no names in UTF-8", FIX)
    if len(names) == 1 and (other := re.search(r"[;\t|]", names[0])):
        raise unreadable(file, 1, f"its cells are parted by {other[0]!r}", "Save it with commas.")
    if twice := [name for name, n in collections.Counter(names).items() if name and n > 1]:
        raise unreadable(file, 1, f"two columns are called {twice[0]}", FIX)
    return names, start + len(line)


def _refuse_data_as_header(
    file: ShardFile, types: dict[str, pa.DataType], names: list[str]
) -> None:
    """pandas calls columns 0, 1, 2 and so on, and other numbers may be a first row."""
    numbers = [n for n in names if re.match(NUMBER, n)]
    if len(numbers) > 2 and numbers == list(map(str, range(len(numbers)))):
        return
    for name in numbers:
        if types.get(name) in (pa.int64(), pa.float64()):
            fix = f"Add a line of names. If {name} is one, give its type in column_types."
            raise unreadable(file, 1, f"the number {name} stands in place of a column's name", fix)


def _last_record_end(raw: bytes) -> int:
    return len((RECORDS.match(raw) or [b""])[0])


def _parsed(raw: Content, schema: pa.Schema) -> pa.Table:
    """Leaves out columns without a name, as pandas' index is, and a spreadsheet's empty rows."""
    places = [str(place) for place in range(len(schema))]
    reading = pyarrow.csv.ReadOptions(column_names=places)

    def read(types: list[pa.DataType]) -> pa.Table:
        converting = pyarrow.csv.ConvertOptions(
            column_types=dict(zip(places, types, strict=True)),
            true_values=[*TRUE, "1"],
            false_values=[*FALSE, "0"],
        )
        return _read(raw, reading, converting)

    table = read(schema.types)
    if len(schema) > 1 and EMPTY_ROW.search(raw):
        filled = [pc.not_equal(column, "") for column in read([pa.string()] * len(schema)).columns]
        table = table.filter(functools.reduce(pc.or_, filled))
    named = [place for place, name in enumerate(schema.names) if name]
    return table.select(named).rename_columns(list(filter(None, schema.names)))


def _read(
    raw: Content, reading: pyarrow.csv.ReadOptions, converting: pyarrow.csv.ConvertOptions | None
) -> pa.Table:
    reading.use_threads, reading.block_size = False, len(raw) + 1
    parsing = pyarrow.csv.ParseOptions(newlines_in_values=True)
    return pyarrow.csv.read_csv(pa.BufferReader(raw), reading, parsing, converting)


def _count(flags: pa.ChunkedArray) -> int:
    return pc.sum(flags, min_count=0).as_py()
