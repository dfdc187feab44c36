"""A folder on a disk or in S3, with writes that are whole or absent, guarded, and retried."""

import abc
import contextlib
import errno
import hashlib
import io
import os
import re
import secrets
import shutil
import time
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias, TypeVar

from ray_ddp.errors import InputError, StorageError

Value = TypeVar("Value")
Location: TypeAlias = str | os.PathLike[str]
# The bytes, or a function that writes them, and is called again for each retry.
Content: TypeAlias = bytes | Callable[[IO[bytes]], object]
PARTIAL = re.compile(r"\.(.+?)(\.[0-9a-f]{8})?\.part")  # what a killed writer leaves on a disk


class OpenFile(NamedTuple):
    file: IO[bytes]  # seekable, at its start, and the caller's to close
    sha256: str


class Folder(abc.ABC):
    """Names are relative, with forward slashes. Failures are retried for `retry_seconds`.

    Each of the `guards` is called before every write, append and removal, and again just before a
    long file becomes visible. It raises a StorageError to stop the change, or an OSError to have
    it tried again.
    """

    location: str  # opens the same folder again
    endpoint: str | None = None  # of an S3 server other than Amazon's

    def __init__(self) -> None:
        self.retry_seconds = 0.0
        self.guards: list[Callable[[], None]] = []
        self.unsent: dict[str, Callable[[], None]] = {}  # name -> uploads what a log holds back
        self.series: object | None = None  # see `as_series`
        self.busy_since: float | None = None  # while a change waits for the storage

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""
        return self._retry("read", name, lambda: self._read(name))

    def open(self, name: str) -> OpenFile | None:
        """Is `read` for a file that need not fit into memory."""

        def attempt() -> OpenFile | None:
            if (file := self._open(name)) is None:
                return None
            digest = hashlib.sha256()
            while piece := file.read(1 << 20):
                digest.update(piece)
            file.seek(0)
            return OpenFile(file, digest.hexdigest())

        return self._retry("read", name, attempt)

    def sha256(self, name: str) -> str | None:
        """Returns a file's checksum, or None if there is no such file."""
        if (found := self.open(name)) is None:
            return None
        found.file.close()
        return found.sha256

    def stamp(self, name: str) -> object:
        """Returns what changes when the file does, without reading it. None if there is none."""
        return self._retry("read", name, lambda: self._stamp(name))

    def names(self, name: str = "") -> list[str]:
        return sorted(self._retry("list", name, lambda: self._names(name)))

    def write(self, name: str, content: Content) -> None:
        self._change("write", name, lambda: self._write(name, content))

    def swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        """Changes a small file only if it holds `old`, and tells if it did. None is no file."""
        return self._change("write", name, lambda: self._swap(name, old, new))

    def remove(self, name: str) -> None:
        """Removes a file or a tree, if it is there."""
        self._change("remove", name, lambda: self._remove(name))

    def remove_files(self, parent: str, names: Sequence[str]) -> None:
        """Removes these files of a subfolder in order, and the subfolder if that empties it."""
        self._change("remove", parent, lambda: self._remove_files(parent, names))

    def check_guards(self) -> None:
        """Raises what a write would be stopped by."""
        self._change("write", "", lambda: None)

    @contextlib.contextmanager
    def as_series(self) -> Iterator[None]:
        """Marks changes that follow each other at once, for which a guard need not ask S3 anew."""
        self.series = object()
        try:
            yield
        finally:
            self.series = None

    def path(self, name: str = "") -> str:
        """For people and other programs: without the connection's settings."""
        return f"{self}/{name}".rstrip("/")

    def _guard(self) -> None:
        for guard in self.guards:
            guard()

    def _change(self, verb: str, name: str, action: Callable[[], Value]) -> Value:
        def attempt() -> Value:
            self._guard()
            return action()

        self.busy_since = time.monotonic()
        try:
            return self._retry(verb, name, attempt)
        finally:
            self.busy_since = None

    def _retry(self, verb: str, name: str, action: Callable[[], Value]) -> Value:
        deadline, pause = time.monotonic() + self.retry_seconds, 0.1
        while True:
            try:
                return action()
            except OSError as error:
                if time.monotonic() + pause > deadline:
                    tried = (
                        f" after trying for {self.retry_seconds:g} s" if self.retry_seconds else ""
                    )
                    cause = str(error.strerror or error).rstrip(".")
                    raise StorageError(
                        f"cannot {verb} {self.path(name)}{tried}: {cause}."
                    ) from None
            time.sleep(pause)
            pause = min(2 * pause, 2)

    def _read(self, name: str) -> bytes | None:
        if (file := self._open(name)) is None:
            return None
        with file:
            return file.read()

    @abc.abstractmethod
    def child(self, name: str) -> "Folder":
        """Returns a subfolder, or for "" this one again, without guards and retries."""

    @abc.abstractmethod
    def _open(self, name: str) -> IO[bytes] | None: ...
    @abc.abstractmethod
    def _stamp(self, name: str) -> object: ...
    @abc.abstractmethod
    def _names(self, name: str) -> list[str]: ...
    @abc.abstractmethod
    def _write(self, name: str, content: Content) -> None: ...
    @abc.abstractmethod
    def _swap(self, name: str, old: bytes | None, new: bytes | None) -> bool: ...
    @abc.abstractmethod
    def _remove(self, name: str) -> None: ...
    @abc.abstractmethod
    def _remove_files(self, parent: str, names: Sequence[str]) -> None: ...


def put_into(file: IO[bytes], content: Content) -> None:
    if isinstance(content, bytes):
        file.write(content)
    else:
        content(file)


class DiskFolder(Folder):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root
        self.location = str(root)

    def __str__(self) -> str:
        return self.location

    def child(self, name: str) -> "DiskFolder":
        return DiskFolder(self.root / name)

    def append(self, name: str, content: bytes) -> None:
        """A retry starts where the first attempt did, and so repeats no half of a record."""
        start: int | None = None

        def attempt() -> None:
            nonlocal start
            with open(self._place(name), "ab") as file:
                start = file.tell() if start is None else min(start, file.tell())
                file.truncate(start)
                file.write(content)

        self._change("write", name, attempt)

    def _place(self, name: str) -> Path:
        # Never the root: were it gone (an unmounted disk), a new one would hide the loss.
        for parent in reversed(Path(name).parents[:-1]):
            with contextlib.suppress(FileExistsError):
                (self.root / parent).mkdir()
                _sync_folder((self.root / parent).parent)
        return self.root / name

    def _open(self, name: str) -> io.BufferedReader | None:
        try:
            return (self.root / name).open("rb")
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def _stamp(self, name: str) -> object:
        try:
            status = (self.root / name).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _write(self, name: str, content: Content) -> None:
        target = self._place(name)
        partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
        try:
            with partial.open("wb") as file:
                put_into(file, content)
                file.flush()
                os.fsync(file.fileno())
            self._guard()
            partial.replace(target)
            _sync_folder(target.parent)  # before an older checkpoint is pruned
        finally:
            partial.unlink(missing_ok=True)

    def _swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        if self._read(name) != old:
            return False
        if new is None:
            self._remove(name)
        else:
            self._write(name, new)
        return True

    def _names(self, name: str) -> list[str]:
        try:
            return os.listdir(self.root / name)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _remove(self, name: str) -> None:
        target = self.root / name
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)

    def _remove_files(self, parent: str, names: Sequence[str]) -> None:
        folder = self.root / parent
        if folder.is_symlink():  # the user has moved the files, to keep them
            folder.unlink()
            return
        for name in names:
            (folder / name).unlink(missing_ok=True)
        try:
            folder.rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
                raise


def _sync_folder(path: Path) -> None:
    """Makes a new name in the folder outlast a power cut, on file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def content_of(file: IO[bytes]) -> Content:
    """Returns an open file as what to write. Each retry reads it from its start."""

    def copy(into: IO[bytes]) -> None:
        file.seek(0)
        shutil.copyfileobj(file, into, 1 << 20)

    return copy


def copy_file(source: Folder, name: str, target: Folder, new_name: str) -> str | None:
    """Copies a file of any size, and returns its SHA-256. None if there is no such file."""
    if (found := source.open(name)) is None:
        return None
    with found.file:
        target.write(new_name, content_of(found.file))
    return found.sha256


def split_location(location: str) -> tuple[str, str]:
    """Returns the location of the folder above, and the name in it."""
    folder = open_folder(location)
    above, _, name = str(folder).rpartition("/")
    return (above or "/") + folder.location.removeprefix(str(folder)), name


def open_folder(location: str | os.PathLike, name: str = "", retry_seconds: float = 0.0) -> Folder:
    """The folder `name` under a path or an s3:// address. Nothing is created."""
    scheme, is_address, rest = os.fspath(location).partition("://")
    folder: Folder
    if not is_address or scheme == "file":
        path = urllib.parse.unquote(rest) if is_address else os.path.expanduser(location)
        folder = DiskFolder(Path(os.path.abspath(path), name))
    elif scheme == "s3":
        from ray_ddp.store.s3 import S3Folder

        key, _, query = rest.partition("?")
        if "@" in key.split("/")[0] or ":" in key.split("/")[0] or not key.strip("/"):
            raise InputError(
                "write the address as s3://BUCKET/PREFIX. Keys would end up in logs: put them in "
                "~/.aws/credentials or the AWS_* variables of each node."
            )
        folder = S3Folder(f"{key.strip('/')}/{name}".rstrip("/"), query)
    else:
        raise InputError(f"{scheme}:// storage is not supported. Use a folder or s3://.")
    folder.retry_seconds = retry_seconds
    return folder
