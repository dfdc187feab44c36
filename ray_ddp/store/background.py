"""Writes to the run folder that training does not wait for."""

import queue
import threading
from collections.abc import Callable


class BackgroundWriter:
    """Runs jobs in order on one thread. After a job fails the rest are skipped.

    An executor would keep the process from exiting while storage hangs.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], threading.Event] | None]
        self._jobs = queue.SimpleQueue()
        self._error: Exception | None = None
        self._last_done: threading.Event | None = None
        self._latest: dict[Callable[[], object], object] = {}
        self._thread = threading.Thread(target=self._work, name="writer", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], object]) -> threading.Event:
        """Queues the job. The event is set once it has run, failed or been skipped."""
        done = self._last_done = threading.Event()
        self._jobs.put((job, done))
        return done

    def submit_latest(self, job: Callable[[], object]) -> None:
        """Queues the job, and drops any equal one that still waits."""
        ticket = self._latest[job] = object()
        self.submit(lambda: self._latest[job] is ticket and job())

    def is_busy(self) -> bool:
        return self._last_done is not None and not self._last_done.is_set()

    def check(self) -> None:
        """Raises the error of a job that has failed."""
        if self._error:
            raise self._error

    def wait(self) -> None:
        """Waits for the jobs so far, and raises the error of one that has failed."""
        self.submit(lambda: None).wait()
        self.check()

    def close(self) -> None:
        """Waits for all jobs. `check` then tells whether they succeeded."""
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        while item := self._jobs.get():
            job, done = item
            try:
                if self._error is None:
                    job()
            except Exception as error:
                self._error = error
            del item, job  # and any snapshot that it holds
            done.set()
