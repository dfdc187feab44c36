"""Writes a command's file, and never over one that is the user's."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from ray_ddp.errors import InputError, StorageError
from ray_ddp.store import provenance
from ray_ddp.store.folder import Content, DiskFolder, Folder, content_of, open_folder, put_into
from ray_ddp.store.run import (
    BACKUP,
    BUNDLE,
    CHECKPOINTS,
    CONFIG,
    METRICS,
    SUMMARY,
    WEIGHTS,
    parse_json,
    write_json,
)

OUTPUTS = "outputs.json"  # in a run folder: the checksum of each file that a command wrote there
RUNS_OWN = (BACKUP, BUNDLE, CHECKPOINTS, CONFIG, METRICS, OUTPUTS, SUMMARY, WEIGHTS)
EMPTY = hashlib.sha256().hexdigest()


def copy_of(path: Path) -> Content:
    """Returns a file as what to write, without reading it into memory."""

    def copy(into: IO[bytes]) -> None:
        with path.open("rb") as file:
            shutil.copyfileobj(file, into, 1 << 20)

    return copy


def write_output(given: str | None, run: Folder | None, name: str, content: Content) -> str:
    """Writes to the path or address given, else as `name` in the run folder or the current one.

    Returns where it went. Raises InputError if a file is in the way that no command wrote.
    """
    folder, name = place_of(given, run, name)
    in_run = name_in_run(run, where := folder.path(name))
    with tempfile.TemporaryFile() as staged:
        put_into(staged, content)
        staged.seek(0)
        written = hashlib.file_digest(staged, "sha256").hexdigest()
        with storage_needed():
            listed = parse_json(run.read(OUTPUTS)) if run and in_run else {}
            _refuse_others_file(folder, name, (written, listed.get(in_run or "")))
            provenance.record("outputs", written)
            folder.write(name, content_of(staged))
            if run and in_run:
                write_json(run, OUTPUTS, listed | {in_run: written})
    return where


def check_output(given: str, run: Folder) -> None:
    """Raises before long work what `write_output` would raise after it."""
    folder, name = place_of(given, run, "")
    in_run = name_in_run(run, folder.path(name))
    if isinstance(folder, DiskFolder) and not os.access(folder.root, os.W_OK):
        raise InputError(f"{folder} is no folder that you can write to. Change --output.")
    with storage_needed():
        listed = parse_json(run.read(OUTPUTS)) if in_run else {}
        _refuse_others_file(folder, name, [listed.get(in_run or "")])


def place_of(given: str | None, run: Folder | None, name: str) -> tuple[Folder, str]:
    """Returns the folder and the name of the file."""
    folder = run or DiskFolder(Path.cwd())
    if given and given.startswith("s3://"):
        address, mark, query = given.partition("?")
        parent, _, last = (address if address.count("/") > 2 else f"{address}/").rpartition("/")
        folder, name = open_folder(f"{parent}{mark}{query}"), last or name
    elif given:
        path = Path(os.path.abspath(os.path.expanduser(given)))
        folder, name = (
            (DiskFolder(path), name) if path.is_dir() else (DiskFolder(path.parent), path.name)
        )
    return folder, name


def name_in_run(run: Folder | None, where: str) -> str | None:
    """Returns a path's name in the run folder. Raises InputError for one of the run's own."""
    in_run = where.removeprefix(f"{run}/") if run and where.startswith(f"{run}/") else None
    if in_run and in_run.partition("/")[0] in RUNS_OWN:
        raise InputError(f"{where} is a name that the run itself uses. Change --output.")
    return in_run


@contextlib.contextmanager
def storage_needed() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise InputError(f"{error} Choose another place with --output.") from None


def _refuse_others_file(folder: Folder, name: str, ours: Sequence[str | None]) -> None:
    found = folder.sha256(name)
    if found and not (found in (*ours, EMPTY) or provenance.is_recorded("outputs", found)):
        raise InputError(
            f"{folder.path(name)} is there already, and ray_ddp did not write it, or it has "
            "changed since. It was left as it is. Move it, or change --output."
        )
