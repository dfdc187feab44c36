"""Downloads through torchvision, which by itself has no lock, timeout or temporary folder."""

import contextlib
import http.client
import io
import logging
import shutil
import socket
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from ray_ddp.errors import InputError

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30


def download_once(
    name: str,
    root: Path,
    folder: str,
    archives: str,
    is_present: Callable[[], bool],
    download: Callable[[Path], object],
) -> None:
    """Make `root/folder` by running `download` in a staging folder.

    Files under `root` that match `archives` are offered to it, and save it the network.
    """
    if is_present():
        return
    staging = root / f".{name}.partial"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{name}.lock"):
            if is_present():
                return
            shutil.rmtree(staging, ignore_errors=True)
            (staging / folder).mkdir(parents=True)
            for archive in root.glob(archives):
                shutil.copy(archive, staging / archive.relative_to(root))
            try:
                _fetch(name, root, lambda: download(staging))
                (root / folder).mkdir(parents=True, exist_ok=True)
                for file in (staging / folder).iterdir():
                    file.replace(root / folder / file.name)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise InputError(
            f"cannot write {name} to {root}: {error.strerror}. Pass a writable folder as --data."
        ) from None


def _fetch(name: str, root: Path, download: Callable[[], object]) -> None:
    logger.info("Downloading %s to %s", name, root)
    try:
        with socket_timeout(), contextlib.redirect_stdout(io.StringIO()):
            download()
    except (OSError, RuntimeError, EOFError, tarfile.TarError, http.client.HTTPException) as error:
        cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        raise InputError(
            f"{name} is not in {root} and its download failed: {cause[0].rstrip('.')}. "
            "Check the network, or pass a folder that already holds it as --data."
        ) from None


@contextlib.contextmanager
def socket_timeout() -> Iterator[None]:
    """Makes a download in the block fail once the server has been silent for a while."""
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(previous)
