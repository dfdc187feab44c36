"""A folder in S3. A large file goes up and down in parts, several at once."""

import contextlib
import functools
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

from boto3.s3.transfer import TransferConfig
from botocore.client import BaseClient
from botocore.exceptions import ClientError

from ray_ddp.store.folder import Content, Folder, put_into
from ray_ddp.store.s3_client import Connection, code_of
from ray_ddp.store.s3_settings import S3Settings

IN_MEMORY_BYTES = 16 << 20  # a longer file passes through a temporary one
MAX_DELETES = 1000  # in one request
PART_BYTES, PARTS_AT_ONCE = 16 << 20, 8  # one connection carries about 90 MB/s
LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


def _in_parts() -> TransferConfig:
    return TransferConfig(
        multipart_threshold=2 * PART_BYTES,
        multipart_chunksize=PART_BYTES,
        max_concurrency=PARTS_AT_ONCE,
        use_threads=threading.main_thread().is_alive(),  # Python has no pools once it is exiting
        preferred_transfer_client="classic",
    )


class _Object(NamedTuple):
    body: IO[bytes]
    etag: str
    size: int


class S3Folder(Folder):
    def __init__(self, key: str, query: str, connection: Connection | None = None) -> None:
        super().__init__()
        self._key, self._query = key, query
        self._bucket, _, self._prefix = key.partition("/")
        self.location = f"s3://{key}" + (f"?{query}" if query else "")
        self.connection = connection or Connection(S3Settings.of(query))
        self.endpoint = self.connection.settings.endpoint

    def __str__(self) -> str:
        return f"s3://{self._key}"

    def child(self, name: str) -> "S3Folder":
        return S3Folder(f"{self._key}/{name}".rstrip("/"), self._query, self.connection)

    def _key_of(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")

    def _get(self, client: BaseClient, name: str) -> _Object | None:
        try:
            reply = client.get_object(Bucket=self._bucket, Key=self._key_of(name))
        except ClientError as error:
            if code_of(error) == "NoSuchKey":
                return None
            raise
        return _Object(reply["Body"], reply["ETag"], reply.get("ContentLength", 0))

    def _open(self, name: str) -> IO[bytes] | None:
        with self.connection.client() as client, contextlib.ExitStack() as stack:
            if (found := self._get(client, name)) is None:
                return None
            file = stack.enter_context(tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES))
            if found.size < (parts := _in_parts()).multipart_threshold:
                shutil.copyfileobj(found.body, file, 1 << 20)
            else:
                found.body.close()
                client.download_fileobj(self._bucket, self._key_of(name), file, Config=parts)
            file.seek(0)
            stack.pop_all()
            return file

    def _write(self, name: str, content: Content) -> None:
        key, completing = self._key_of(name), "before-parameter-build.s3.CompleteMultipartUpload"

        def guard(params: dict[str, object], **_: object) -> None:
            if params["Key"] == key:
                self._guard()

        with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
            try:
                put_into(file, content)
            except OSError as error:
                raise OSError(f"{error.strerror} in {tempfile.gettempdir()} (TMPDIR)") from None
            is_large = file.tell() >= (parts := _in_parts()).multipart_threshold
            file.seek(0)
            with self.connection.client() as client, contextlib.ExitStack() as stack:
                if is_large:  # whose parts count for nothing until that last request
                    client.meta.events.register(completing, guard)
                    stack.callback(client.meta.events.unregister, completing, guard)
                parts.use_threads &= is_large
                client.upload_fileobj(file, self._bucket, key, Config=parts)

    def _swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        with self.connection.client() as client:
            found = self._get(client, name)
            if (found.body.read() if found else None) != old:
                return False
            request = client.delete_object
            if new is not None:
                request = functools.partial(client.put_object, Body=new)
            request = functools.partial(request, Bucket=self._bucket, Key=self._key_of(name))
            if not self.connection.settings.conditional_writes:
                request()
                return True
            if not found:
                return _succeeds(request, IfNoneMatch="*")
            if _succeeds(request, IfMatch=found.etag):
                return True
            # Ceph matches an ETag only without its quotes, and R2 only with them.
            now = self._get(client, name)
            is_unchanged = now is not None and now.body.read() == old
            return is_unchanged and _succeeds(request, IfMatch=found.etag.strip('"'))

    def _list(self, name: str, delimiter: str) -> list[str]:
        """Returns what is under a subfolder, relative to it."""
        prefix = f"{self._key_of(name)}/".lstrip("/")
        with self.connection.client() as client:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=prefix, Delimiter=delimiter
            )
            keys = pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]")
            return [key.removeprefix(prefix) for key in keys if key]

    def _stamp(self, name: str) -> object:
        key = self._key_of(name)
        with self.connection.client() as client:
            listed = client.list_objects_v2(Bucket=self._bucket, Prefix=key, MaxKeys=1)
        return next(
            (each["ETag"] for each in listed.get("Contents", ()) if each["Key"] == key), None
        )

    def _names(self, name: str) -> list[str]:
        return list({each.rstrip("/") for each in self._list(name, "/")} - {""})

    def _remove(self, name: str) -> None:
        key = self._key_of(name)
        self._delete([key, *(f"{key}/{each}" for each in self._list(name, ""))])

    def _remove_files(self, parent: str, names: Sequence[str]) -> None:
        # Other clients mark a folder with an empty object.
        self._delete([f"{self._key_of(parent)}/{name}" for name in (*names, "")])

    def _delete(self, keys: Sequence[str]) -> None:
        with self.connection.client() as client:
            for start in range(0, len(keys), MAX_DELETES):
                objects = [{"Key": key} for key in keys[start : start + MAX_DELETES]]
                # A server may not take this request, or only without its checksum.
                with contextlib.suppress(ClientError):
                    reply = client.delete_objects(Bucket=self._bucket, Delete={"Objects": objects})
                    objects = reply.get("Errors", [])
                for each in objects:
                    client.delete_object(Bucket=self._bucket, Key=each["Key"])


def _succeeds(request: Callable[..., object], **condition: str) -> bool:
    """Sends a conditional request, and tells whether its condition held."""
    try:
        request(**condition)
    except ClientError as error:
        if code_of(error) in LOST_RACE:
            return False
        if code_of(error) == "NotImplemented":
            raise OSError(
                "the server has no conditional writes, which keep two launches out of one folder. "
                "If you never start two at once, add ?conditional_writes=false to the address"
            ) from None
        raise
    return True
