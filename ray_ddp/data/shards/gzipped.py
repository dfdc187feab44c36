"""Gzipped shards. No part of one can be read by itself, so a block is the whole file."""

import bisect
import dataclasses
import gzip
import io
import itertools
import json
import zlib
from dataclasses import dataclass, field

import numpy as np

from ray_ddp.data.shards.files import ShardFile
from ray_ddp.data.shards.format import BLOCK, AddNote, Content, Format, Samples, Scan
from ray_ddp.errors import InputError

SUFFIXES = (".gz", ".tgz")
MAX_BYTES = 4 << 30  # of a file once it is unpacked, which happens in memory
READ_BYTES = 8 << 20
ALIGNMENT = 64  # of each part of a decoded block, as Arrow likes it


@dataclass(frozen=True)
class _Unpacked(ShardFile):
    content: Content = field(default=b"", repr=False, compare=False)

    def read(self, start: int, stop: int) -> bytes:
        return bytes(self.content[start:stop])


@dataclass(frozen=True)
class Gzipped:
    """The note lists the blocks of the unpacked file, and holds their notes.

    A decoded block holds each of those decoded, after a table of where they lie.
    """

    inner: Format

    def scan(self, file: ShardFile, add_note: AddNote) -> Scan:
        if file.size > MAX_BYTES:
            raise _too_large(file)
        notes = bytearray()

        def keep(note: bytes, after: tuple[int, int] = (0, 0)) -> tuple[int, int]:
            start = len(notes)
            notes.extend(notes[after[0] : after[1]] + note)
            return start, len(notes)

        scan = self.inner.scan(_unpacked(file, file.read(0, file.size)), keep)
        if not len(parts := scan.blocks):
            return scan
        note = add_note(json.dumps(parts.tolist()).encode() + b"\n" + notes)
        whole = np.array([(0, file.size, parts["rows"].sum(), parts["size"].sum(), *note)], BLOCK)
        return dataclasses.replace(scan, blocks=whole, nulls=dict.fromkeys(scan.nulls, 0))

    def decode(self, file: ShardFile, start: int, raw: Content, note: bytes) -> Content:
        unpacked, parts = _unpacked(file, raw), _parts(note)
        spans = np.zeros((len(parts), 2), "<i8")
        decoded = bytearray(spans.nbytes)
        for span, (first, stop, _, own) in zip(spans, parts, strict=True):
            decoded += bytes(-len(decoded) % ALIGNMENT)
            span[0] = len(decoded)
            decoded += self.inner.decode(unpacked, first, unpacked.content[first:stop], own)
            span[1] = len(decoded)
        decoded[: spans.nbytes] = spans.tobytes()
        return memoryview(decoded)

    def samples(self, file: ShardFile, decoded: Content, note: bytes) -> Samples:
        parts, decoded = _parts(note), memoryview(decoded)
        spans = np.frombuffer(decoded, "<i8", 2 * len(parts)).reshape(-1, 2).tolist()
        firsts = [0, *itertools.accumulate(rows for _, _, rows, _ in parts)]
        readers = [
            self.inner.samples(file, decoded[start:stop], own)
            for (start, stop), (*_, own) in zip(spans, parts, strict=True)
        ]

        def sample(row: int) -> object:
            part = bisect.bisect(firsts, row) - 1
            return readers[part](row - firsts[part])

        return sample


def _parts(note: bytes) -> list[tuple[int, int, int, bytes]]:
    """Returns the range, the samples and the note of each block of the unpacked file."""
    blocks, _, notes = note.partition(b"\n")
    return [(start, stop, rows, notes[a:b]) for start, stop, rows, _, a, b in json.loads(blocks)]


def _unpacked(file: ShardFile, raw: Content) -> _Unpacked:
    content = bytearray()
    try:
        with gzip.open(io.BytesIO(raw)) as stream:
            while len(content) <= MAX_BYTES and (piece := stream.read(READ_BYTES)):
                content += piece
    except (OSError, EOFError, zlib.error) as error:
        raise file.damaged(error) from None
    if len(content) > MAX_BYTES:
        raise _too_large(file)
    return _Unpacked(file.path, len(content), file.version, content=memoryview(content))


def _too_large(file: ShardFile) -> InputError:
    return InputError(
        f"the shard {file} unpacks to over {MAX_BYTES >> 30} GiB, and a gzipped file can only be "
        "read whole. Decompress it, or cut it into smaller files."
    )
