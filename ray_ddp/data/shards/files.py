"""A shard's bytes, from a disk or from S3. A read gets the version that was listed, or fails."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from ray_ddp.data.retry import retried
from ray_ddp.data.shards.settings import get_shard_settings
from ray_ddp.errors import DataUnavailable, InputError
from ray_ddp.utils.wording import escaped

if TYPE_CHECKING:
    from ray_ddp.data.shards.bucket import Bucket

S3 = "s3://"
THREADS = 8  # that read at once, in a process
Value = TypeVar("Value")


@dataclass(frozen=True)
class ShardFile:
    path: str  # absolute, or s3://BUCKET/KEY
    size: int
    version: str  # the ETag, or the time of the last write
    query: str = ""  # the settings of an s3:// address
    inode: str = ""  # tells a local file from another that was given the same time

    def __str__(self) -> str:
        return escaped(self.path)

    @property
    def is_remote(self) -> bool:
        return self.path.startswith(S3)

    def read(self, start: int, stop: int) -> bytes:
        """Returns that range, cut off at the file's end.

        Raises:
            InputError: If the file is gone, or has changed since it was listed.
            DataUnavailable: If it stays out of reach.
        """
        return with_retries(self.path, functools.partial(self.read_once, start, stop))

    def read_once(self, start: int, stop: int) -> bytes:
        """Is `read` without retries, and raises their OSError."""
        if (stop := min(stop, self.size)) <= start:
            return b""
        if self.is_remote:
            bucket, key = bucket_of(self.path, self.query)
            content, version = bucket.read(key, start, stop, self.version)
        else:
            with open(self.path, "rb") as file:
                file.seek(start)
                content, now = file.read(stop - start), os.fstat(file.fileno())
            version = str(now.st_mtime_ns) if now.st_size == self.size else ""
        if version != self.version:
            raise InputError(
                f"the shard {self} changed while it was in use. Put it back as it was, and run "
                "the same command again."
            )
        if len(content) != stop - start:
            raise ConnectionError(f"{len(content):,} of {stop - start:,} bytes arrived")
        return content

    def damaged(self, cause: object) -> InputError:
        return InputError(
            f"the shard {self} is damaged: {escaped(str(cause).strip().rstrip('.'))}. Replace it, "
            "or leave it out of the pattern."
        )


def open_file(path: str, query: str) -> ShardFile:
    """Returns the file as it is now. Raises as `ShardFile.read` does."""
    if path.startswith(S3):
        bucket, key = bucket_of(path, query)
        return ShardFile(path, *with_retries(path, lambda: bucket.stat(key)), query)
    now = with_retries(path, lambda: os.stat(path))
    return ShardFile(path, now.st_size, str(now.st_mtime_ns), "", f"{now.st_ino} {now.st_ctime_ns}")


def with_retries(path: str, action: Callable[[], Value]) -> Value:
    with _named(path):
        return retried(action, get_shard_settings().retry_seconds)


@contextlib.contextmanager
def _named(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"the shard {escaped(path)} is missing. Put it back, or correct the pattern."
        ) from None
    except OSError as error:
        kind = InputError if isinstance(error, PermissionError) else DataUnavailable
        cause = str(error.strerror or error).rstrip(".")
        raise kind(f"cannot read {escaped(path)}: {cause}.") from None


def bucket_of(path: str, query: str) -> tuple["Bucket", str]:
    """Returns the bucket of an s3:// address, and the key in it."""
    name, _, key = path.removeprefix(S3).partition("/")
    return _bucket(name, query, os.getpid()), key


@functools.cache
def _bucket(name: str, query: str, _process: int) -> "Bucket":
    """A forked process must not share its parent's connections."""
    from ray_ddp.data.shards.bucket import Bucket  # boto3 is slow to import

    return Bucket(name, query)
