"""A folder on a disk or in S3, with writes that are whole or absent, and retried."""

import abc
import os
import shutil
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ray_ddp.errors import InputError, StorageError

Value = TypeVar("Value")
S3_SETTINGS = ("endpoint_override", "scheme", "region")


class Folder(abc.ABC):
    """Names are relative, with forward slashes. Failures are retried for `retry_seconds`."""

    location: str  # opens the same folder again
    retry_seconds = 0.0
    guards: list[Callable[[], None]]  # each raises StorageError to stop a write

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""
        return self._retry("read", name, lambda: self._read(name))

    def write(self, name: str, content: bytes) -> None:
        for guard in self.guards:
            guard()
        self._retry("write", name, lambda: self._write(name, content))

    def names(self, name: str = "") -> list[str]:
        return sorted(self._retry("list", name, lambda: self._names(name)))

    def remove(self, name: str) -> None:
        """Removes a file or a tree, if it is there."""
        self._retry("remove", name, lambda: self._remove(name))

    def path(self, name: str = "") -> str:
        """For people and other programs: without the connection's settings."""
        return f"{self}/{name}".rstrip("/")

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

    @abc.abstractmethod
    def _read(self, name: str) -> bytes | None: ...
    @abc.abstractmethod
    def _write(self, name: str, content: bytes) -> None: ...
    @abc.abstractmethod
    def _names(self, name: str) -> list[str]: ...
    @abc.abstractmethod
    def _remove(self, name: str) -> None: ...


class DiskFolder(Folder):
    """Uses `os`, since pyarrow.fs cannot fsync."""

    def __init__(self, root: Path) -> None:
        self.root, self.guards = root, []
        self.location = str(root)

    def __str__(self) -> str:
        return self.location

    def write_from(self, name: str, offset: int, content: bytes) -> None:
        """Appends at a known offset, so that a retry does not repeat half a record."""

        def attempt() -> None:
            with open(self._place(name), "ab") as file:
                file.truncate(offset)
                file.write(content)

        self._retry("write", name, attempt)

    def _place(self, name: str) -> Path:
        # Never the root: were it gone (an unmounted disk), a new one would hide the loss.
        for parent in reversed(Path(name).parents[:-1]):
            (self.root / parent).mkdir(exist_ok=True)
        return self.root / name

    def _read(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _write(self, name: str, content: bytes) -> None:
        target = self._place(name)
        partial = target.with_name(f".{target.name}.part")
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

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


class S3Folder(Folder):
    """Credentials come from each node's own environment, files or role, never from the address."""

    def __init__(self, key: str, query: str) -> None:
        from pyarrow import fs

        self.key, self.guards = key, []
        self.location = f"s3://{key}" + (f"?{query}" if query else "")
        given = dict(urllib.parse.parse_qsl(query))
        if unknown := set(given) - set(S3_SETTINGS):
            raise InputError(
                f"an s3:// address takes {', '.join(S3_SETTINGS)}, not {min(unknown)}."
            )
        endpoint = given.get("endpoint_override") or _variable("ENDPOINT_URL_S3", "ENDPOINT_URL")
        if endpoint and "://" not in endpoint:
            endpoint = f"{given.get('scheme', 'https')}://{endpoint}"
        self.endpoint = endpoint
        region = given.get("region") or _variable("REGION", "DEFAULT_REGION")
        try:
            region = region or (
                "us-east-1" if endpoint else fs.resolve_s3_region(key.split("/")[0])
            )
        except OSError as error:
            raise InputError(f"cannot find the bucket of {self}: {error}") from None
        scheme, _, host = (endpoint or "https://").partition("://")
        self.files = fs.S3FileSystem(
            region=region,
            scheme=scheme,
            endpoint_override=host.rstrip("/") or None,
            connect_timeout=5,
            request_timeout=20,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=2),
        )

    def __str__(self) -> str:
        return f"s3://{self.key}"

    def _read(self, name: str) -> bytes | None:
        try:
            with self.files.open_input_file(f"{self.key}/{name}") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def _write(self, name: str, content: bytes) -> None:
        with self.files.open_output_stream(f"{self.key}/{name}", compression=None) as file:
            file.write(content)

    def _names(self, name: str) -> list[str]:
        from pyarrow.fs import FileSelector

        selector = FileSelector(f"{self.key}/{name}".rstrip("/"), allow_not_found=True)
        return [found.base_name for found in self.files.get_file_info(selector)]

    def _remove(self, name: str) -> None:
        from pyarrow.fs import FileType

        found = self.files.get_file_info(f"{self.key}/{name}")
        if found.type == FileType.Directory:
            self.files.delete_dir(found.path)
        elif found.type == FileType.File:
            self.files.delete_file(found.path)


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AWS_{name}") for name in names)), None)


def open_folder(location: str | os.PathLike, name: str = "", retry_seconds: float = 0.0) -> Folder:
    """The folder `name` under a path or an s3:// address. Nothing is created."""
    scheme, is_address, rest = os.fspath(location).partition("://")
    folder: Folder
    if not is_address or scheme == "file":
        path = urllib.parse.unquote(rest) if is_address else os.path.expanduser(location)
        folder = DiskFolder(Path(os.path.abspath(path), name))
    elif scheme == "s3":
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
