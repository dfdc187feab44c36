"""Rank 0's end of a client's process. Nothing here raises because of a tracker."""

import contextlib
import functools
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

from ray_ddp.errors import StorageError
from ray_ddp.report.trackers.clients import IGNORED_VARIABLES, TITLES, Opening
from ray_ddp.report.trackers.link import write_link
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import Folder
from ray_ddp.store.run import Document, json_line
from ray_ddp.utils.redaction import redacted
from ray_ddp.utils.sigterm import hold_sigterm

logger = logging.getLogger(__name__)
QUIET_SECONDS = 5.0  # of waiting at the end, before the user is told why
MAX_CAUSE_LENGTH = 400


class ClientProcess:
    """Feeds one tracker, keeps its link in the run folder, and reports its first failure."""

    def __init__(self, tracker: str, opening: Opening, folder: Folder, seconds: float) -> None:
        """Raises OSError if no process can be started."""
        self._tracker, self._opening, self._folder = tracker, opening, folder
        self._over = threading.Lock()  # taken by the first outcome
        variables = {name: os.environ[name] for name in os.environ.keys() - IGNORED_VARIABLES}
        command = [sys.executable, "-P", "-m", "ray_ddp.report.trackers.serve"]
        with hold_sigterm():
            self._process = subprocess.Popen(
                [*command, tracker, str(seconds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for rank 0, which then says how the run ended
            )
        self._sender = BackgroundWriter()  # not the run's, whose saves must never wait for this
        self._listener = threading.Thread(target=self._listen, name=tracker, daemon=True)
        self._listener.start()
        self.send(opening)

    def send(self, message: Mapping[str, object]) -> None:
        """Never waits."""
        self._sender.submit(functools.partial(self._write, json_line(message)))

    def close(self, deadline: float) -> None:
        """Waits for the reply to "end" until that time.monotonic(), and ends the process."""
        try:
            self._listener.join(min(deadline - time.monotonic(), QUIET_SECONDS))
            if self._listener.is_alive() and (left := deadline - time.monotonic()) > 1:
                logger.info("Waiting up to %.0f s for %s", left, TITLES[self._tracker])
            self._listener.join(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
            self._fail("it did not answer within --storage-timeout")
        finally:
            self._over.acquire(blocking=False)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._sender.close()
            with contextlib.suppress(OSError):
                assert self._process.stdin
                self._process.stdin.close()

    def _write(self, line: bytes) -> None:
        assert self._process.stdin
        self._process.stdin.write(line)
        self._process.stdin.flush()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as replies:
            for line in replies:
                try:
                    self._hear(json.loads(line))
                except (StorageError, ValueError) as error:
                    self._fail(str(error))
        self._fail("its client's process ended")

    def _hear(self, reply: Document) -> None:
        title = TITLES[self._tracker]
        if "link" in reply:
            link = self._opening["link"] | reply["link"] | {"ended": reply.get("ended")}
            write_link(self._folder, self._tracker, link)
        if "where" in reply:
            logger.info("%-12s%s", title, _shown(reply["where"]))
        elif "no_media" in reply:
            cause = _shown(reply["no_media"])
            logger.warning("Note: %s gets no pictures or texts (%s).", title, cause)
        elif "error" in reply:
            self._fail(reply["error"])
        else:
            self._over.acquire(blocking=False)

    def _fail(self, cause: str) -> None:
        if self._over.acquire(blocking=False):
            report_failure(self._tracker, cause)


def report_failure(tracker: str, cause: str) -> None:
    logger.warning(
        "Warning: reporting to %s failed (%s). Training is not affected, and the next launch of "
        "this run sends what is missing.",
        TITLES[tracker],
        _shown(cause),
    )


def _shown(text: str) -> str:
    return " ".join(redacted(text).split())[:MAX_CAUSE_LENGTH]
