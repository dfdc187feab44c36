"""ray.log: what Ray logs in the driver, and the course of the launch."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from typing import IO

from ray_ddp.errors import StorageError
from ray_ddp.launch.ray import _compat
from ray_ddp.store.folder import DiskFolder, Folder
from ray_ddp.store.run import RAY_LOG
from ray_ddp.utils.logs import LOGGER, RedactingFormatter

MAX_UPLOAD_BYTES = 4 << 20
FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


@contextlib.contextmanager
def logging_to(folder: Folder, verbose: bool) -> Iterator[None]:
    """Writes both loggers into the run folder. Unless `verbose`, Ray's is kept off the terminal."""
    with contextlib.ExitStack() as stack:
        log: IO[str]
        if isinstance(folder, DiskFolder):
            log = stack.enter_context(open(folder.path(RAY_LOG), "a", errors="replace"))
        else:
            log = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
            stack.callback(_upload, log, folder)
        handler = logging.StreamHandler(log)
        handler.setFormatter(RedactingFormatter(FORMAT))
        ray_logger = logging.getLogger("ray")
        stack.callback(setattr, ray_logger, "handlers", ray_logger.handlers)
        ray_logger.handlers = [*ray_logger.handlers, handler] if verbose else [handler]
        if not verbose:
            stack.enter_context(_compat.cluster_messages_logged())
        LOGGER.addHandler(handler)
        stack.callback(LOGGER.removeHandler, handler)
        # It marks the file as ours, since starting Ray gives the later lines Ray's own format.
        LOGGER.debug("a launch begins")
        yield


def _upload(log: IO[str], folder: Folder) -> None:
    size = os.fstat(log.fileno()).st_size
    tail = os.pread(log.fileno(), MAX_UPLOAD_BYTES, max(0, size - MAX_UPLOAD_BYTES))
    with contextlib.suppress(StorageError):
        folder.write(RAY_LOG, tail)
