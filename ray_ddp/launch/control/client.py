"""A rank's connection to the coordinator, kept alive by a heartbeat thread."""

import collections
import contextlib
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ray_ddp.errors import PeerLost, RayDDPError, TrainingError, users_traceback
from ray_ddp.events import Event, StopReason
from ray_ddp.launch.control.detector import SETUP_SILENCE
from ray_ddp.launch.control.messages import (
    Bug,
    Failure,
    Heartbeat,
    Join,
    LostContact,
    Post,
    Reply,
    Report,
    Request,
    Verdict,
)
from ray_ddp.launch.control.transport import Address, Connection

HEARTBEAT_SECONDS = 0.2
UNWIND_SECONDS = 3.0  # for the main thread to notice by itself that the attempt is over
# What torch says when another process of the run has died.
LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|/gloo/|NCCL (error|communicator)|"
    r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)"
)

Value = TypeVar("Value")


class CoordinatorClient:
    """The engine's Monitor under every launcher. Raises OSError if it cannot connect.

    If the attempt is over and the rank has neither reported nor closed the client UNWIND_SECONDS
    later, the heartbeat thread calls `abandon`, which should end the process.
    """

    def __init__(
        self, address: Address, join: Join, timeout: float | None, abandon: Callable[[], None]
    ) -> None:
        self.rank, self.attempt = join.rank, join.attempt
        self.stop_request: StopReason | None = None
        self.training = False
        self.report: Report | None = None  # how this rank has ended
        self.verdict: Verdict | None = None
        self.unreachable = False  # the verdict is this rank's own: the coordinator is gone
        self._address, self._timeout, self._abandon = address, timeout, abandon
        self._progress = self._collectives = 0
        self._extra_seconds = math.inf  # set-up may take as long as it needs
        self._events: collections.deque[Event] = collections.deque()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._connection = Connection(address)
        self._ask(join)
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def emit(self, event: Event) -> None:
        self._events.append(event)

    def begin_training(self) -> None:
        self._heartbeat()  # at once, so that the coordinator knows that there is something to save
        self.training, self._extra_seconds = True, 0.0
        self.advance()

    def advance(self) -> None:
        self._progress += 1

    def enter_collective(self) -> None:
        self._collectives += 1
        self._progress += 1

    @contextlib.contextmanager
    def extend_timeout(self, seconds: float = math.inf) -> Iterator[None]:
        before, self._extra_seconds = self._extra_seconds, max(self._extra_seconds, seconds)
        try:
            yield
        finally:
            self.advance()
            self._extra_seconds = before

    def all_gather(self, name: str, value: Value) -> list[Value]:
        """Returns every rank's value, before there is a process group. Values must be JSON.

        Each `name` serves once an attempt. Raises PeerLost if the attempt ends meanwhile.
        """
        pause = 0.002
        while (values := self._heartbeat(post=Post(name, value)).gathered) is None:
            if self.verdict:
                raise PeerLost("the attempt ended during set-up")
            time.sleep(pause)
            pause = min(2 * pause, 0.1)
        return values

    def send_report(self, report: Report) -> None:
        """Tells the coordinator how this rank ended. Only the first report counts."""
        if self.report is None:
            self.report = report
            self._heartbeat(report=report)

    def close(self) -> Verdict:
        """Waits for the attempt's verdict, disconnects and returns it. Call it after a report."""
        try:
            while self.verdict is None:
                time.sleep(0.02)
                self._heartbeat()
            self._heartbeat()  # for any last events
            return self.verdict
        finally:
            self._closed.set()
            with self._lock, contextlib.suppress(OSError):
                self._connection.close()

    def _beat(self) -> None:
        while not self.verdict and not self._closed.wait(HEARTBEAT_SECONDS):
            self._heartbeat()
        ended_well = self.verdict == Verdict()
        if not ended_well and not self._closed.wait(UNWIND_SECONDS):
            self._heartbeat()
            self._abandon()

    def _heartbeat(self, post: Post | None = None, report: Report | None = None) -> Reply:
        with self._lock:
            extra_seconds = self._extra_seconds  # first: an extension ends after its progress
            beat = Heartbeat(
                attempt=self.attempt,
                rank=self.rank,
                progress=self._progress,
                collectives=self._collectives,
                extra_seconds=extra_seconds,
                events=[self._events.popleft() for _ in range(len(self._events))],
                post=post,
                report=report,
            )
            return self._ask(beat)

    def _ask(self, request: Request) -> Reply:
        timeout = self._timeout
        if timeout and not self.training:
            timeout = max(timeout, SETUP_SILENCE)
        reply = Reply(self.attempt)
        try:
            if not (self.unreachable or self._closed.is_set()):
                reply = self._connection.ask(request, timeout)
        except OSError as error:
            what = "stopped responding" if isinstance(error, TimeoutError) else "was lost"
            lost = TrainingError(f"rank 0 on {self._address.host} {what}.")
            reply = Reply(self.attempt, verdict=Verdict(failure=Failure.of(lost)))
            self.unreachable = self.verdict is None
        self.verdict = self.verdict or reply.verdict
        self.stop_request = self.stop_request or reply.stop
        return reply


def report_of(error: BaseException) -> Report:
    """Tells an error of ours, a lost peer and a bug in the user's code apart."""
    if isinstance(error, RayDDPError):
        return Failure.of(error)
    from_torch = type(error).__module__.startswith("torch.distributed")
    said = isinstance(error, RuntimeError) and LOST_PEER.search(str(error))
    if isinstance(error, PeerLost) or from_torch or said:
        return LostContact(str(error).strip().partition("\n")[0][:200])
    return Bug(users_traceback(error))
