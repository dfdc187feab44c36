"""What this user has written with ray_ddp: code that may be run, and outputs that may be replaced.

The record is an empty file for each checksum, in a private folder outside every run.
"""

import contextlib
import os
from pathlib import Path
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["code", "outputs"]

_of_this_process: set[Path] = set()  # for a home folder that cannot be written


def record(kind: Kind, sha256: str) -> None:
    """Notes that this user wrote the content with that checksum."""
    _of_this_process.add(path := _path(kind, sha256))
    with contextlib.suppress(OSError):
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)


def is_recorded(kind: Kind, sha256: str) -> bool:
    """Tells whether `record` was called with that checksum, by this user and with this home."""
    path = _path(kind, sha256)
    with contextlib.suppress(OSError):
        return path in _of_this_process or path.stat().st_uid == os.geteuid()
    return False


def _path(kind: Kind, sha256: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.path.expanduser(state), "ray_ddp", kind, sha256)
