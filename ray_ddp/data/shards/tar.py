"""WebDataset tars: a block is a run of whole samples, and a sample is a dict of files' bytes."""

import collections
import hashlib
import io
import itertools
import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, cast

import numpy as np

from ray_ddp.data.shards.files import ShardFile
from ray_ddp.data.shards.format import BLOCK, AddNote, Content, Samples, Scan
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import escaped

READ_BYTES = 8 << 20
REMEMBERED_KEYS = 100_000  # of a file, to notice a sample whose files lie apart
COMPRESSED = (b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
HIDDEN = re.compile(r"(?:^|/)\.(?!\.?/)")  # a file or a folder, but not ./ or ../
Files = dict[str, tuple[int, int]]  # of a sample: each extension's range in the tar


@dataclass(frozen=True)
class Tar:
    """A block's note has its checksum and its samples' files, so headers are parsed only once.

    A sample's key ends at the first dot of its files' names, or else at the `last_dot`.
    """

    block_bytes: int
    last_dot: bool = False

    def scan(self, file: ShardFile, add_note: AddNote) -> Scan:
        stream, blocks, digest = _Stream(file), [], hashlib.sha256()
        held: list[tuple[str, Files]] = []
        dotted = collections.Counter[str]()

        def end_block() -> None:
            start, stop = min(held[0][1].values())[0], max(held[-1][1].values())[1]
            samples = [
                (key, [(name, a - start, b - start) for name, (a, b) in files.items()])
                for key, files in held
            ]
            note = _checksum(stream.take(start, stop)) + json.dumps(samples).encode()
            digest.update(note)
            blocks.append((start, stop, len(held), stop - start, *add_note(note)))
            held.clear()

        for key, files in _samples(file, stream, self.last_dot):
            if len(dotted) < REMEMBERED_KEYS:
                dotted.update(name for name in files if "." in name)
            held.append((key, files))
            if max(files.values())[1] - min(held[0][1].values())[0] >= self.block_bytes:
                end_block()
        if held:
            end_block()
        # A true extension, such as seg.png, comes again in other samples.
        is_alone = sum(block[2] for block in blocks) == 1
        odd = [
            name
            for name, times in dotted.items()
            if re.search(r"\d.*\.", name) or (times == 1 and not is_alone)
        ]
        return Scan(np.array(blocks, BLOCK), digest.hexdigest(), True, odd_extensions=odd)

    def decode(self, file: ShardFile, start: int, raw: Content, note: bytes) -> Content:
        if _checksum(raw) != note[:4]:
            raise file.damaged(f"the bytes from {start:,} on are not those that were indexed")
        return raw

    def samples(self, file: ShardFile, decoded: Content, note: bytes) -> Samples:
        samples = json.loads(note[4:])

        def sample(row: int) -> dict[str, str | bytes]:
            key, files = samples[row]
            return {"__key__": key} | {name: bytes(decoded[a:b]) for name, a, b in files}

        return sample


def _checksum(content: Content) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def _samples(file: ShardFile, stream: "_Stream", last_dot: bool) -> Iterator[tuple[str, Files]]:
    """Groups neighbours whose paths agree up to their extensions, as WebDataset does."""
    seen: dict[str, set[str]] = {}
    for key, members in itertools.groupby(
        _members(file, stream, last_dot), lambda member: member[0]
    ):
        files: Files = {}
        for _, extension, span in members:
            if extension in files:
                raise file.damaged(f"it holds {key}.{extension} twice")
            files[extension] = span
        if key in seen and seen[key].isdisjoint(files):
            raise InputError(
                f"the files of the sample {escaped(key)} are not next to each other in {file}, as "
                "WebDataset needs. Pack it with tar --sort=name."
            )
        if len(seen) < REMEMBERED_KEYS:
            seen[key] = set(files)
        yield key, files


def _members(
    file: ShardFile, stream: "_Stream", last_dot: bool
) -> Iterator[tuple[str, str, tuple[int, int]]]:
    """Yields the key, extension and range of each file that belongs to a sample."""
    if stream.read(8).startswith(COMPRESSED):
        raise InputError(
            f"the shard {file} is compressed as a whole. Decompress it to a plain .tar, or, if it "
            "is gzipped, end its name in .tar.gz."
        )
    stream.seek(0)
    end = 0
    try:
        with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:", encoding="utf-8") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or else it keeps them all
                end = member.offset_data + member.size + -member.size % tarfile.BLOCKSIZE
                folder, slash, name = member.name.rpartition("/")
                stem, _, extension = name.rpartition(".") if last_dot else name.partition(".")
                top = member.name.partition("/")[0]
                is_meta = top.startswith("__") and top.endswith("__")
                is_hidden = HIDDEN.search(member.name)
                if member.isdir() or is_meta or is_hidden or not (stem and extension):
                    continue
                if not member.isreg() or member.issparse():
                    raise InputError(
                        f"{escaped(member.name)} in {file} is a link or no plain file. Pack it "
                        "with tar --dereference --hard-dereference."
                    )
                span = member.offset_data, member.offset_data + member.size
                yield folder + slash + stem, extension.lower(), span
    except tarfile.TarError as error:
        raise file.damaged(error) from None
    # tarfile takes a bad or missing header for the end of the archive.
    if file.size < end + tarfile.BLOCKSIZE:
        raise file.damaged("it is cut short")
    stream.seek(end)
    while rest := stream.read(READ_BYTES):
        if rest.strip(b"\0"):
            raise file.damaged(f"a bad header or a second archive follows byte {end:,}")


class _Stream:
    """Reads a file once, from front to back, and keeps what has not been taken."""

    def __init__(self, file: ShardFile) -> None:
        self._file, self._kept, self._first, self._at = file, bytearray(), 0, 0

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        self._at = offset

    def read(self, size: int) -> bytes:
        content = self._range(self._at, self._at + size)
        self._at += len(content)
        return content

    def take(self, start: int, stop: int) -> bytes:
        """Returns a range, and forgets all before it."""
        content = self._range(start, stop)
        del self._kept[: start - self._first]
        self._first = start
        return content

    def _range(self, start: int, stop: int) -> bytes:
        if stop > (end := self._first + len(self._kept)) and end < self._file.size:
            self._kept += self._file.read(end, max(stop, end + READ_BYTES))
        return bytes(self._kept[start - self._first : stop - self._first])
