"""Keeps Ray's output off the terminal."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from ray_ddp.store.folder import DiskFolder, Folder, StorageError

LOG = "ray.log"
MAX_UPLOAD_BYTES = 4 << 20


@contextlib.contextmanager
def ray_output_to_log(folder: Folder) -> Iterator[None]:
    """Into the run folder. The Terminal keeps the real stdout, which it took before this."""
    on_disk = isinstance(folder, DiskFolder)
    with (
        open(folder.path(LOG), "a", buffering=1, errors="replace")
        if on_disk
        else tempfile.TemporaryFile("a+", buffering=1, errors="replace") as log,
        contextlib.ExitStack() as stack,
    ):
        if not on_disk:
            stack.callback(_upload, log, folder)
        sys.stderr.flush()
        saved = os.dup(2)
        stack.callback(os.close, saved)
        stack.callback(os.dup2, saved, 2)
        os.dup2(log.fileno(), 2)  # Ray's C++ and its daemons write there
        stack.enter_context(contextlib.redirect_stdout(log))
        stack.enter_context(contextlib.redirect_stderr(log))
        logger = logging.getLogger("ray")
        stack.callback(setattr, logger, "handlers", logger.handlers)
        logger.handlers = [logging.StreamHandler(log)]
        yield


def _upload(log: IO[str], folder: Folder) -> None:
    size = os.fstat(log.fileno()).st_size
    tail = os.pread(log.fileno(), MAX_UPLOAD_BYTES, max(0, size - MAX_UPLOAD_BYTES))
    with contextlib.suppress(StorageError):
        folder.write(LOG, tail)
