"""A folder in S3. A file is one request, whatever its size up to 4 GB."""

import contextlib
import functools
import os
import shutil
import tempfile
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from typing import IO

import boto3
import botocore
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.awsrequest import AWSResponse
from botocore.client import BaseClient
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from ray_ddp.errors import InputError
from ray_ddp.store.folder import Content, Folder, put_into

SETTINGS = ("endpoint_override", "scheme", "region")
IN_MEMORY_BYTES = 16 << 20  # a longer file passes through a temporary one
MAX_DELETES = 1000  # in one request
# Parts of a killed upload stay and are billed, so only a file too long for one request has any.
TRANSFER = TransferConfig(
    multipart_threshold=4 << 30,
    multipart_chunksize=128 << 20,
    use_threads=False,
    preferred_transfer_client="classic",
)
LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
RETRY_PAUSE = 0.2  # seconds


class _Body(tempfile.SpooledTemporaryFile[bytes]):
    """Calls `guard` before it gives its last byte, without which an upload does not count."""

    last_byte = 0
    guard: Callable[[], None] | None = None

    def read(self, size: int = -1, /) -> bytes:
        piece = super().read(size)
        if self.guard and piece and self.tell() > self.last_byte:
            self.guard()
        return piece


class _Connection:
    """Credentials come from each node's own environment, files or role, never from the address."""

    def __init__(self, endpoint: str | None, region: str | None, attempts: int = 2) -> None:
        self._endpoint, self._region, self._attempts = endpoint, region, attempts
        self._client: BaseClient | None = None
        self._anonymous = False

    @contextlib.contextmanager
    def client(self) -> Iterator[BaseClient]:
        """Turns whatever goes wrong with a request into an OSError."""
        try:
            self._client = self._client or self._connect()
            yield self._client
        except (BotoCoreError, Boto3Error, ClientError) as error:
            if self._anonymous:  # the node's role may only have been slow to answer
                self._client = None
                raise OSError(f"{error} (no AWS credentials were found)") from None
            raise OSError(str(error)) from None

    def _connect(self) -> BaseClient:
        session = boto3.Session()
        self._anonymous = session.get_credentials() is None
        config = Config(
            signature_version=botocore.UNSIGNED if self._anonymous else None,
            connect_timeout=5,
            read_timeout=20,
            # Its own retries draw a pause from `random`, and would change the run's augmentation.
            retries={"mode": "standard", "total_max_attempts": 1},
            # Other servers than Amazon's may not know the newer checksums.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        # Only a first guess: the client follows S3's redirect to the bucket's own region.
        region = self._region or session.region_name or "us-east-1"
        try:
            client = session.client("s3", region, endpoint_url=self._endpoint, config=config)
        except ValueError as error:
            raise InputError(f"the s3:// address cannot be used: {error}") from None
        client.meta.events.register("needs-retry.s3", self._pause)
        return client

    def _pause(
        self, attempts: int, response: tuple[AWSResponse, object] | None, **_: object
    ) -> float | None:
        """Returns the seconds after which a request is sent again, or None if it is not."""
        may_pass = response is None or is_busy(response[0].status_code)
        return RETRY_PAUSE if may_pass and attempts < self._attempts else None


class S3Folder(Folder):
    def __init__(self, key: str, query: str, connection: _Connection | None = None) -> None:
        super().__init__()
        self._key, self._query = key, query
        self._bucket, _, self._prefix = key.partition("/")
        self.location = f"s3://{key}" + (f"?{query}" if query else "")
        given = dict(urllib.parse.parse_qsl(query))
        if unknown := set(given) - set(SETTINGS):
            raise InputError(f"an s3:// address takes {', '.join(SETTINGS)}, not {min(unknown)}.")
        endpoint = given.get("endpoint_override") or _variable("ENDPOINT_URL_S3", "ENDPOINT_URL")
        if endpoint and "://" not in endpoint:
            endpoint = f"{given.get('scheme', 'https')}://{endpoint}"
        self.endpoint = endpoint
        self._region = given.get("region") or _variable("REGION")
        self._connection = connection or _Connection(endpoint, self._region)

    def __str__(self) -> str:
        return f"s3://{self._key}"

    def child(self, name: str) -> "S3Folder":
        return S3Folder(f"{self._key}/{name}".rstrip("/"), self._query, self._connection)

    def connection(self, attempts: int) -> _Connection:
        """Returns a new connection to the folder's server, for requests of other kinds."""
        return _Connection(self.endpoint, self._region, attempts)

    def _key_of(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")

    def _get(self, client: BaseClient, name: str) -> tuple[IO[bytes], str] | None:
        """Returns the object's body and its ETag."""
        try:
            reply = client.get_object(Bucket=self._bucket, Key=self._key_of(name))
        except ClientError as error:
            if _code(error) == "NoSuchKey":
                return None
            raise
        return reply["Body"], reply["ETag"]

    def _open(self, name: str) -> IO[bytes] | None:
        with self._connection.client() as client, contextlib.ExitStack() as stack:
            if (found := self._get(client, name)) is None:
                return None
            file = stack.enter_context(tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES))
            shutil.copyfileobj(found[0], file, 1 << 20)
            file.seek(0)
            stack.pop_all()
            return file

    def _write(self, name: str, content: Content) -> None:
        with _Body(IN_MEMORY_BYTES) as file:
            try:
                put_into(file, content)
            except OSError as error:
                raise OSError(f"{error.strerror} in {tempfile.gettempdir()} (TMPDIR)") from None
            if file.tell() > IN_MEMORY_BYTES:
                file.last_byte, file.guard = file.tell() - 1, self._guard
            file.seek(0)
            try:
                with self._connection.client() as client:
                    client.upload_fileobj(file, self._bucket, self._key_of(name), Config=TRANSFER)
            except OSError:
                self._guard()  # whose error the client may have taken for the connection's
                raise

    def _swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        with self._connection.client() as client:
            found = self._get(client, name)
            if (found[0].read() if found else None) != old:
                return False
            request = client.delete_object
            if new is not None:
                request = functools.partial(client.put_object, Body=new)
            request = functools.partial(request, Bucket=self._bucket, Key=self._key_of(name))
            try:
                request(**({"IfMatch": found[1]} if found else {"IfNoneMatch": "*"}))
            except ClientError as error:
                if _code(error) in LOST_RACE:
                    return False
                if _code(error) != "NotImplemented":
                    raise
                request()
            return True

    def _list(self, name: str, delimiter: str) -> list[str]:
        """Returns what is under a subfolder, relative to it."""
        prefix = f"{self._key_of(name)}/".lstrip("/")
        with self._connection.client() as client:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=prefix, Delimiter=delimiter
            )
            keys = pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]")
            return [key.removeprefix(prefix) for key in keys if key]

    def _names(self, name: str) -> list[str]:
        return list({each.rstrip("/") for each in self._list(name, "/")} - {""})

    def _remove(self, name: str) -> None:
        key = self._key_of(name)
        self._delete([key, *(f"{key}/{each}" for each in self._list(name, ""))])

    def _remove_files(self, parent: str, names: Sequence[str]) -> None:
        # Other clients mark a folder with an empty object.
        self._delete([f"{self._key_of(parent)}/{name}" for name in (*names, "")])

    def _delete(self, keys: Sequence[str]) -> None:
        with self._connection.client() as client:
            for start in range(0, len(keys), MAX_DELETES):
                objects = [{"Key": key} for key in keys[start : start + MAX_DELETES]]
                # A server may not take this request, or only without its checksum.
                with contextlib.suppress(ClientError):
                    reply = client.delete_objects(Bucket=self._bucket, Delete={"Objects": objects})
                    objects = reply.get("Errors", [])
                for each in objects:
                    client.delete_object(Bucket=self._bucket, Key=each["Key"])


def is_busy(status: int) -> bool:
    """Tells whether a request that got this HTTP status may succeed later."""
    return status in (408, 429) or (status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED)


def _code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AWS_{name}") for name in names)), None)
