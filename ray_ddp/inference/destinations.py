"""Where predictions go as they come: to the terminal, into one file, or into a folder of parts."""

import codecs
import contextlib
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import IO, TextIO

import pyarrow as pa

from ray_ddp.errors import InputError
from ray_ddp.inference.output import (
    check_output,
    name_in_run,
    place_of,
    storage_needed,
    write_output,
)
from ray_ddp.inference.tables import TableWriter, bundles, csv_text, json_text
from ray_ddp.launch.ray.session_folder import is_temporary
from ray_ddp.store.folder import PARTIAL, DiskFolder, Folder, content_of, open_folder
from ray_ddp.store.lock import exclusive, lock_owner
from ray_ddp.store.ownership import FLOCK, LITTER, LOCK
from ray_ddp.store.run import parse_json, write_json
from ray_ddp.utils.wording import escaped, some_of

FORMATS = ("csv", "parquet", "jsonl")
# Readers of folders pass over names that begin with an underscore.
LISTING, SUCCESS = "_ray_ddp-predict.json", "_SUCCESS"
PART = re.compile(rf"part-\d{{6,}}\.({'|'.join(FORMATS)})")
PART_ROWS, PART_BYTES, PART_SECONDS = 250_000, 64 << 20, 60.0


class Destination:
    """Prints the rows."""

    is_keyed = False  # whether rows must say which they are, whatever their order

    def __init__(self, format: str, stream: TextIO) -> None:
        self._format, self._stream = format, stream

    def write(self, tables: Iterable[pa.Table]) -> None:
        """There must be at least one table, and all must have the same columns."""
        # A terminal would obey escape codes. JSON spells them out by itself.
        is_csv = self._format == "csv"
        for text in csv_text(tables, escaped, "\n") if is_csv else json_text(tables):
            print(text, end="", file=self._stream, flush=True)

    def mark_whole(self) -> None:
        """Call if every sample has its row."""

    def __str__(self) -> str:
        return ""


class OneFile(Destination):
    """The file appears whole, once the last row is there."""

    def __init__(self, format: str, given: str, run: Folder) -> None:
        check_output(given, run)
        self._format, self._given, self._run, self.is_keyed = (
            format,
            given,
            run,
            format == "parquet",
        )

    def write(self, tables: Iterable[pa.Table]) -> None:
        def content(file: IO[bytes]) -> None:
            if self._format == "csv":
                file.write(codecs.BOM_UTF8)  # which Excel needs
            TableWriter(self._format).write(tables, file)

        write_output(self._given, self._run, "", content)

    def __str__(self) -> str:
        folder, name = place_of(self._given, None, "")
        return folder.path(name)


class Parts(Destination):
    """A folder of numbered files, each whole or absent. The caller holds its lock.

    The listing has each part's checksum from before that part is written, so a later command knows
    what is ours, however this one ends.
    """

    is_keyed = True

    def __init__(self, format: str, folder: Folder) -> None:
        self._folder, self._writer = folder, TableWriter(format)
        self._earlier = _earlier_output(folder)

    def write(self, tables: Iterable[pa.Table]) -> None:
        folder, listed, began = self._folder, dict[str, str](), time.monotonic()
        parts = bundles(
            tables, PART_ROWS, PART_BYTES, lambda: time.monotonic() - began > PART_SECONDS
        )
        for number, part in enumerate(parts):
            with tempfile.TemporaryFile() as staged:
                self._writer.write(part, staged)
                staged.seek(0)
                name = f"part-{number:06}.{self._writer.format}"
                listed[name] = hashlib.file_digest(staged, "sha256").hexdigest()
                # Only now, so that a command which fails at once leaves the earlier output whole.
                while self._earlier:
                    folder.remove(self._earlier.pop(0))
                write_json(folder, LISTING, {"files": listed})
                folder.write(name, content_of(staged))
            began = time.monotonic()

    def mark_whole(self) -> None:
        self._folder.write(SUCCESS, b"")

    def __str__(self) -> str:
        return str(self._folder)


@contextlib.contextmanager
def destination(
    given: str | None, format: str | None, run: Folder, stream: TextIO, retry_seconds: float
) -> Iterator[Destination]:
    """Opens what --output and --format say. Raises InputError if it cannot be used."""
    if not given:
        if format == "parquet":
            raise InputError("Parquet cannot be printed. Add --output.")
        yield Destination(format or "csv", stream)
        return
    folder, path = open_folder(given), given.partition("?")[0] if "://" in given else given
    if isinstance(folder, DiskFolder) and is_temporary(folder.root):
        raise InputError(
            f"{folder} is among Ray's temporary files, and would be deleted with them. Give "
            "--output an s3:// address, or the absolute path of a folder that lasts."
        )
    suffix = PurePosixPath(path).suffix[1:].lower()
    named = suffix if suffix in FORMATS else None
    if format and named and format != named:
        raise InputError(f"--output ends in .{named}, and --format is {format}. Change one.")
    is_file = suffix.isalpha() and not path.endswith("/")
    if isinstance(folder, DiskFolder):
        is_file = os.path.isfile(folder.root) or (is_file and not folder.root.is_dir())
    elif path.count("/") < 3:  # a bucket, whose name may have dots
        is_file = False
    if is_file and suffix and not (format or named):
        raise InputError(
            f"--output ends in .{suffix}. Add --format, or use .csv, .parquet or .jsonl."
        )
    format = format or named or "csv"
    if is_file:
        yield OneFile(format, folder.location, run)
        return
    name_in_run(run, str(folder))
    with contextlib.ExitStack() as stack:
        with storage_needed():
            _refuse_foreign(folder, [name for name in folder.names() if not _is_ours(folder, name)])
            _lock(folder, stack)
            parts = Parts(format, folder)
        folder.retry_seconds = retry_seconds
        yield parts


def _lock(folder: Folder, stack: contextlib.ExitStack) -> None:
    try:
        stack.enter_context(exclusive(folder))
    except InputError:
        raise InputError(
            f"another command is writing to {folder}. Wait for it, or change --output."
        ) from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Change --output.") from None


def _is_ours(folder: Folder, name: str) -> bool:
    """Goes by the name. What file browsers leave is in nobody's way."""
    if name == LOCK:
        return folder.read(LOCK) is None or "token" in lock_owner(folder)
    name = partial[1] if (partial := PARTIAL.fullmatch(name)) else name
    return name in (LISTING, SUCCESS, LOCK, FLOCK) or any(
        pattern.fullmatch(name) for pattern in (PART, LITTER)
    )


def _earlier_output(folder: Folder) -> list[str]:
    """Returns the files that the new output replaces, with the mark of a whole one first."""
    names, listed = folder.names(), parse_json(folder.read(LISTING)).get("files")
    parts, marks = [*filter(PART.fullmatch, names)], [SUCCESS] * (SUCCESS in names)
    if not isinstance(listed, dict):
        _refuse_foreign(folder, marks + parts + [LISTING] * (LISTING in names))
        listed = {}
    _refuse_foreign(folder, [name for name in parts if folder.sha256(name) != listed.get(name, "")])
    halves = [n for n in names if (half := PARTIAL.fullmatch(n)) and half[1] != LOCK]
    return marks + parts + halves


def _refuse_foreign(folder: Folder, names: list[str]) -> None:
    if names:
        raise InputError(
            f"{folder} holds {some_of(names)}, which predict did not write, or which has changed. "
            "Nothing was written. Give --output a new folder, or a file's name."
        )
