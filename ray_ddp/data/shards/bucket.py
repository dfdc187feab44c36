"""The requests that reading shards makes of S3."""

import contextlib
import threading
from collections.abc import Iterator

from botocore.client import BaseClient
from botocore.exceptions import ClientError

from ray_ddp.store.folder import open_folder
from ray_ddp.store.s3_client import Connection, status_of
from ray_ddp.store.s3_settings import S3Settings

CHANGED = (412, 416)  # another ETag, or an object that has shrunk


class Bucket:
    """Any thread may call it. What may pass raises ConnectionError, and the rest other OSErrors."""

    def __init__(self, name: str, query: str) -> None:
        open_folder(f"s3://{name}")  # which refuses keys in the address
        # One attempt, since the reader retries, and says so.
        self._connection = Connection(S3Settings.of(query), attempts=1)
        self._name, self._connecting = name, threading.Lock()

    def first_keys(self, prefix: str) -> list[str]:
        """Returns up to a page of the keys that begin so. It is empty if they may not be listed."""
        with contextlib.suppress(PermissionError), self._client() as client:
            reply = client.list_objects_v2(Bucket=self._name, Prefix=prefix)
            return [each["Key"] for each in reply.get("Contents", ())]
        return []

    def list(self, prefix: str) -> list[tuple[str, int, str]]:
        """Returns the key, size and ETag of each object whose key begins so."""
        with self._client() as client:
            paginator = client.get_paginator("list_objects_v2")
            found = paginator.paginate(Bucket=self._name, Prefix=prefix).search("Contents[]")
            return [(each["Key"], each["Size"], each["ETag"]) for each in found if each]

    def stat(self, key: str) -> tuple[int, str]:
        """Returns the object's size and ETag."""
        with self._client() as client:
            reply = client.head_object(Bucket=self._name, Key=key)
            return reply["ContentLength"], reply["ETag"]

    def read(self, key: str, start: int, stop: int, etag: str) -> tuple[bytes, str]:
        """Returns a range and the object's ETag, or no bytes and no ETag if that has changed."""
        span = f"bytes={start}-{stop - 1}"
        with self._client() as client:
            try:
                reply = client.get_object(Bucket=self._name, Key=key, Range=span, IfMatch=etag)
            except ClientError as error:
                if status_of(error) in CHANGED:
                    return b"", ""
                raise
            return reply["Body"].read(), reply["ETag"]

    @contextlib.contextmanager
    def _client(self) -> Iterator[BaseClient]:
        with contextlib.ExitStack() as stack:
            with self._connecting:
                client = stack.enter_context(self._connection.client())
            yield client
