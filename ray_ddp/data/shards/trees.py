"""The folders in which shards are looked for, on a disk or in S3."""

import collections
import os
from collections.abc import Collection
from typing import Protocol

from ray_ddp.data.shards.files import S3, ShardFile, bucket_of, open_file, with_retries
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import escaped


class Tree(Protocol):
    """Paths are absolute, and do not end in a slash. So a disk's root is ""."""

    def names(self, folder: str) -> Collection[str]:
        """Returns what is in the folder, or nothing if it is none."""

    def names_in(self, folder: str, name: str) -> Collection[str]:
        """Returns some of what is in a subfolder of any folder, unless access is denied."""

    def exists(self, path: str) -> bool: ...

    def is_folder(self, path: str) -> bool: ...

    def real(self, path: str) -> str:
        """Returns the path with its links resolved."""

    def open(self, path: str) -> ShardFile: ...


class Disk:
    def names(self, folder: str) -> Collection[str]:
        try:
            return os.listdir(f"{folder}/")
        except (FileNotFoundError, NotADirectoryError):
            return ()
        except OSError as error:
            raise InputError(f"cannot list {escaped(folder)}: {error.strerror}.") from None

    def names_in(self, folder: str, name: str) -> Collection[str]:
        return self.names(path) if os.access(path := f"{folder}/{name}", os.R_OK) else ()

    def exists(self, path: str) -> bool:
        return os.path.lexists(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(f"{path}/")

    def real(self, path: str) -> str:
        return os.path.realpath(f"{path}/").rstrip("/")

    def open(self, path: str) -> ShardFile:
        return open_file(path, "")


class Listing:
    """The objects whose addresses begin with `prefix`, which are listed at once."""

    def __init__(self, prefix: str, query: str) -> None:
        bucket, key = bucket_of(prefix, query)
        self._prefix, self._query = prefix, query
        self._files: dict[str, ShardFile] = {}
        self._folders = collections.defaultdict[str, set[str]](set)
        root = S3 + prefix.removeprefix(S3).partition("/")[0]
        for name, size, etag in with_retries(prefix, lambda: bucket.list(key)):
            if not name.endswith("/"):
                path = f"{root}/{name}"
                self._files[path] = ShardFile(path, size, etag, query)
                while path != root:
                    path, _, last = path.rpartition("/")
                    self._folders[path].add(last)

    def names(self, folder: str) -> Collection[str]:
        return self._folders.get(folder, ())

    def names_in(self, folder: str, name: str) -> Collection[str]:
        if (path := f"{folder}/{name}/").startswith(self._prefix):
            return self.names(path[:-1])
        bucket, key = bucket_of(path, self._query)
        found = with_retries(path, lambda: bucket.first_keys(key))
        return [each.removeprefix(key) for each in found]

    def exists(self, path: str) -> bool:
        return path in self._files or path in self._folders

    def is_folder(self, path: str) -> bool:
        return path in self._folders

    def real(self, path: str) -> str:
        return path

    def open(self, path: str) -> ShardFile:
        return self._files[path]
