"""A client for S3: its credentials, its retries, and what a failure means."""

import contextlib
import urllib.parse
from collections.abc import Iterator
from http import HTTPStatus

import boto3
import botocore
import urllib3
from boto3.exceptions import Boto3Error
from botocore.awsrequest import AWSResponse
from botocore.client import BaseClient
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.model import OperationModel

from ray_ddp.errors import InputError
from ray_ddp.store.s3_settings import S3Settings

RETRY_PAUSE = 0.2  # seconds
PASSING_CODES = ("RequestTimeout", "ExpiredToken", "TokenRefreshRequired")  # with status 400
AMAZON = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
PUBLIC = "For a public bucket, or a server without keys, add ?anonymous=true to the address"


class Connection:
    """Connects at its first use. A request is sent up to `attempts` times."""

    def __init__(self, settings: S3Settings, attempts: int = 2) -> None:
        self.settings, self._attempts = settings, attempts
        self._client: BaseClient | None = None

    @contextlib.contextmanager
    def client(self) -> Iterator[BaseClient]:
        """Turns whatever goes wrong with a request into an OSError.

        That is a ConnectionError if it may pass, and a PermissionError if access is denied.
        """
        try:
            self._client = self._client or self._connect()
            yield self._client
        # botocore lets some of urllib3's errors through while a body is read, such as TLS's.
        except (BotoCoreError, urllib3.exceptions.HTTPError) as error:
            raise ConnectionError(str(error)) from None
        except Boto3Error as error:
            raise OSError(str(error)) from None
        except ClientError as error:
            raise _os_error(error) from None

    def _connect(self) -> BaseClient:
        session, settings = boto3.Session(), self.settings
        if not settings.anonymous and session.get_credentials() is None:
            raise PermissionError(
                "no AWS credentials were found. Give this node a role, ~/.aws/credentials or the "
                f"AWS_* variables. {PUBLIC}"
            )
        config = Config(
            signature_version=botocore.UNSIGNED if settings.anonymous else None,
            connect_timeout=5,
            read_timeout=20,
            # Its own retries draw a pause from `random`, and would change the run's augmentation.
            retries={"mode": "standard", "total_max_attempts": 1},
            response_checksum_validation="when_required",
        )
        # Only a first guess: the client follows S3's redirect to the bucket's own region.
        region = settings.region or session.region_name or "us-east-1"
        try:
            client = session.client("s3", region, endpoint_url=settings.endpoint, config=config)
        except ValueError as error:
            raise InputError(f"the s3:// address cannot be used: {error}") from None
        # Amazon's Object Lock demands a checksum with each write, which other servers may not know.
        if not str(urllib.parse.urlsplit(client.meta.endpoint_url).hostname).endswith(AMAZON):
            config = config.merge(Config(request_checksum_calculation="when_required"))
            client = session.client("s3", region, endpoint_url=settings.endpoint, config=config)
        client.meta.events.register("needs-retry.s3", self._pause)
        if settings.requester_pays:
            client.meta.events.register("provide-client-params.s3", _agree_to_pay)
        return client

    def _pause(
        self, attempts: int, response: tuple[AWSResponse, object] | None, **_: object
    ) -> float | None:
        """Returns the seconds after which a request is sent again, or None if it is not."""
        may_pass = response is None or _is_busy(response[0].status_code)
        return RETRY_PAUSE if may_pass and attempts < self._attempts else None


def code_of(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def status_of(error: ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _os_error(error: ClientError) -> OSError:
    text, status = str(error).rstrip("."), status_of(error)
    if status == HTTPStatus.FORBIDDEN:
        return PermissionError(
            f"{text}. Check this node's credentials and what they allow. {PUBLIC}, and for a "
            "requester-pays bucket ?requester_pays=true"
        )
    if status == HTTPStatus.NOT_FOUND:
        return FileNotFoundError(text)
    may_pass = _is_busy(status) or code_of(error) in PASSING_CODES
    return ConnectionError(text) if may_pass else OSError(text)


def _is_busy(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED)


def _agree_to_pay(params: dict[str, object], model: OperationModel, **_: object) -> None:
    if "RequestPayer" in model.input_shape.members:
        params["RequestPayer"] = "requester"
