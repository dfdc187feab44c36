"""What a format must do: cut a file into blocks, and give the samples of a block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from ray_ddp.data.shards.files import ShardFile

# A block: its range in the file, its samples, its bytes once decoded, and its note's range.
BLOCK = np.dtype([(name, "<i8") for name in ("start", "stop", "rows", "size", "note", "note_stop")])
Content: TypeAlias = bytes | memoryview
Samples: TypeAlias = Callable[[int], object]  # each call gives a new object, which may be changed
# Stores what a format will need to read a block, and returns the note's range.
AddNote: TypeAlias = Callable[[bytes], tuple[int, int]]


@dataclass
class Scan:
    blocks: np.ndarray  # of BLOCK; none is empty
    digest: str  # of the bytes that were read, which a copy of the file has too
    is_whole: bool = False  # whether those were all
    columns: str = ""  # what the files of a set must agree on
    checksum: str = ""  # of all its bytes, where they were read for this alone


class Format(Protocol):
    """Its `repr` is part of the name of what it caches. Bad files raise `ShardFile.damaged`."""

    def scan(self, file: ShardFile, add_note: AddNote) -> Scan: ...

    def decode(self, file: ShardFile, start: int, raw: Content, note: bytes) -> Content:
        """Checks a block's bytes, and returns them in a form from which `samples` copies none."""

    def samples(self, file: ShardFile, decoded: Content, note: bytes) -> Samples: ...
