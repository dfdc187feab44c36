"""What a format must do: cut a file into blocks, and give the samples of a block."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import numpy as np

from ray_ddp.data.shards.columns import Kind
from ray_ddp.data.shards.files import ShardFile

# A block: its range in the file, its samples, its bytes once decoded, and its note's range.
BLOCK = np.dtype([(name, "<i8") for name in ("start", "stop", "rows", "size", "note", "note_stop")])
Content: TypeAlias = bytes | memoryview
Samples: TypeAlias = Callable[[int], object]  # each call gives a new object, which may be changed


class AddNote(Protocol):
    def __call__(self, note: bytes, after: tuple[int, int] = (0, 0)) -> tuple[int, int]:
        """Stores what a format will need to read a block, and returns the note's range.

        It is read back with the note of the range `after` before it, which many may share.
        """


@dataclass
class Scan:
    blocks: np.ndarray  # of BLOCK; none is empty
    digest: str  # of the bytes that were read, which a copy of the file has too
    is_whole: bool = False  # whether those were all
    columns: dict[str, Kind] = field(default_factory=dict)  # which a set's files must agree on
    checksum: str = ""  # of all its bytes, where they were read for this alone
    classes: list[str] = field(default_factory=list)  # the names that the file gives its labels
    nulls: dict[str, int] = field(default_factory=dict)  # the first block with any, by column
    odd_extensions: list[str] = field(default_factory=list)  # of a tar: those that look like names


class Format(Protocol):
    """Its `repr` is part of the name of what it caches. Bad files raise `ShardFile.damaged`."""

    def scan(self, file: ShardFile, add_note: AddNote) -> Scan: ...

    def decode(self, file: ShardFile, start: int, raw: Content, note: bytes) -> Content:
        """Checks a block's bytes, and returns them in a form from which `samples` copies none."""

    def samples(self, file: ShardFile, decoded: Content, note: bytes) -> Samples: ...
