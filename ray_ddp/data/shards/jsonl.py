"""JSON Lines: a block is a run of lines, and all of a file's blocks get the same types."""

import codecs
import hashlib
import json
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.json

from ray_ddp.data.shards.columns import ColumnTypes, kinds_of
from ray_ddp.data.shards.files import ShardFile
from ray_ddp.data.shards.format import BLOCK, AddNote, Content, Scan
from ray_ddp.data.shards.formats import JSON
from ray_ddp.data.shards.layout import USUAL_BLOCK
from ray_ddp.data.shards.patterns import has_suffix
from ray_ddp.data.shards.rows import Rows, serialized
from ray_ddp.data.shards.text import LocalShard, pieces, unreadable

FILLED_LINE = re.compile(rb"\S[^\r\n]*")
OTHER_LINE = re.compile(rb"^[ \t\r]*[^{\s]", re.MULTILINE)
STRING = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"?')
LONG = re.compile(rb"[:,\[ ](-?[0-9]{19,}+)(?![.eE])")
STEPS, NO_BRACKETS = bytes.maketrans(b"[{]}", b"\1\1\xff\xff"), bytes({*range(256)} - {*b"[{]}"})
FIX = "JSON Lines has one object on each line, and a key's values must be of one type."
ONE = (
    "Write an object on each line, as to_json(orient='records', lines=True) does. If it is one "
    "sample, name the file .jsonl."
)
MAX_DEPTH, MAX_KEYS = 32, 10_000


@dataclass(frozen=True)
class JsonLines(Rows):
    """A block's note is its file's schema. `types` are those that the user has given."""

    block_bytes: int = USUAL_BLOCK
    types: ColumnTypes = ()

    def scan(self, file: ShardFile, add_note: AddNote) -> Scan:
        given = pa.schema(self.types)
        schema, blocks, digest = pa.schema([]), [], hashlib.sha256()
        filled: list[set[str]] = []  # of each block, the keys that every row has a value for
        start = len(codecs.BOM_UTF8) * (file.read(0, 3) == codecs.BOM_UTF8)
        for piece in pieces(file, start, self.block_bytes, _last_line_end):
            digest.update(piece.raw)
            if not piece.raw.strip():
                continue
            try:
                table = _inferred(file, piece, given)
                own = pa.schema(_as_written(pa.struct(table.schema)))
                own = pa.schema([given.field(f.name) if f.name in given.names else f for f in own])
                schema = pa.unify_schemas([schema, own], promote_options="permissive")
                if _keys(pa.struct(schema)) > MAX_KEYS:
                    raise pa.ArrowInvalid(f"its objects have over {MAX_KEYS:,} different keys")
            except (pa.ArrowException, UnicodeError) as error:
                raise unreadable(file, piece.line, error, FIX) from None
            blocks.append((piece.start, piece.start + len(piece.raw), len(table), table.nbytes))
            filled.append({name for name in table.column_names if not table[name].null_count})
        is_one = has_suffix(file.path, JSON) and sum(b[2] for b in blocks) == 1
        if is_one and any(_holds_records(field.type) for field in schema):
            raise unreadable(file, 1, "it is one object, whose values seem to hold the rows", ONE)
        nulls: dict[str, int] = {}
        for number, names in enumerate(filled):
            nulls = dict.fromkeys(set(schema.names) - names, number) | nulls
        note = add_note(schema.serialize().to_pybytes())
        columns = self.columns(file, kinds_of(schema))
        digest.update(json.dumps([columns, self.folders(file)]).encode())
        found = np.array([(*block, *note) for block in blocks], BLOCK)
        return Scan(found, digest.hexdigest(), True, columns, nulls=nulls)

    def decode(self, file: ShardFile, start: int, raw: Content, note: bytes) -> Content:
        try:
            return serialized(_parsed(raw, pa.ipc.read_schema(pa.py_buffer(note))))
        except pa.ArrowException as error:
            raise file.damaged(f"from byte {start:,} on: {error}") from None


def _last_line_end(raw: bytes) -> int:
    return raw.rfind(b"\n") + 1


def _inferred(file: ShardFile, piece: LocalShard, given: pa.Schema) -> pa.Table:
    if other := OTHER_LINE.search(piece.raw):
        line = piece.line + piece.raw.count(b"\n", 0, other.start())
        raise unreadable(file, line, "the line does not begin an object", FIX)
    bare = STRING.sub(b"", piece.raw)
    if _depth(bare) > MAX_DEPTH:  # pyarrow would overflow its stack
        cause = f"a value is nested more than {MAX_DEPTH} deep"
        raise unreadable(file, piece.line, cause, "Store such a value as text.")
    too_long = (n for n in LONG.findall(bare) if len(n) > 20 or not -(2**63) <= int(n) < 2**63)
    if pa.uint64() not in given.types and (number := next(too_long, None)):
        cause = f"the integer {number[:40].decode()} would be rounded"
        raise unreadable(
            file, piece.line, cause, "Store it as text, or give column_types 'uint64'."
        )
    table = _parsed(piece.raw, given)
    if len(table) != len(FILLED_LINE.findall(piece.raw)):
        raise unreadable(file, piece.line, "its objects do not have a line each", FIX)
    return table


def _depth(bare: bytes) -> int:
    outside = np.frombuffer(bare.translate(STEPS, NO_BRACKETS), np.int8)
    return int(outside.cumsum(dtype=np.int32).max(initial=0))


def _parsed(raw: Content, schema: pa.Schema) -> pa.Table:
    table = pyarrow.json.read_json(
        pa.BufferReader(raw),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(raw) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema),
    )
    table.validate(full=True)
    return table


def _as_written(type: pa.DataType) -> pa.DataType:
    """Undoes pyarrow's taking of text for a time, which would differ from block to block."""
    if pa.types.is_struct(type):
        return pa.struct([(field.name, _as_written(field.type)) for field in type])
    if pa.types.is_list(type):
        return pa.list_(_as_written(type.value_type))
    return pa.string() if pa.types.is_timestamp(type) else type


def _holds_records(type: pa.DataType) -> bool:
    return pa.types.is_nested(type.value_type if pa.types.is_list(type) else type)


def _keys(type: pa.DataType) -> int:
    return sum(1 + _keys(type.field(number).type) for number in range(type.num_fields))
