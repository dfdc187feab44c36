"""The settings of an s3:// address."""

import os
import urllib.parse
from dataclasses import dataclass

from ray_ddp.errors import InputError

S3_SETTINGS = (
    "endpoint_override", "scheme", "region", "anonymous", "requester_pays", "conditional_writes",
)  # fmt: skip


@dataclass(frozen=True)
class S3Settings:
    """What follows the question mark of an address. Credentials never do."""

    endpoint: str | None
    region: str | None
    anonymous: bool
    requester_pays: bool
    conditional_writes: bool

    @classmethod
    def of(cls, query: str) -> "S3Settings":
        given = dict(urllib.parse.parse_qsl(query, keep_blank_values=True))
        if unknown := set(given) - set(S3_SETTINGS):
            known = ", ".join(S3_SETTINGS)
            raise InputError(f"an s3:// address takes {known}, not {min(unknown)}.")

        def switch(name: str, default: str = "false") -> bool:
            if (value := given.get(name, default).lower()) not in ("true", "false"):
                raise InputError(f"{name} in an s3:// address is true or false, not {value!r}.")
            return value == "true"

        if switch("anonymous") and switch("requester_pays"):
            raise InputError("a requester who pays cannot be anonymous. Drop anonymous=true.")
        endpoint = given.get("endpoint_override") or _variable("ENDPOINT_URL_S3", "ENDPOINT_URL")
        if endpoint and "://" not in endpoint:
            endpoint = f"{given.get('scheme') or 'https'}://{endpoint}"
        return cls(
            endpoint,
            given.get("region") or _variable("REGION"),
            switch("anonymous"),
            switch("requester_pays"),
            switch("conditional_writes", "true"),
        )


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AWS_{name}") for name in names)), None)
