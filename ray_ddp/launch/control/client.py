"""A rank's connection to the coordinator, kept alive by a heartbeat thread."""

import collections
import contextlib
import dataclasses
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ray_ddp.errors import PeerLost, RayDDPError, StorageError, TrainingError, users_traceback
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
from ray_ddp.launch.control.rescue import OFFER_SECONDS, saved_line
from ray_ddp.launch.control.transport import Address, Connection

HEARTBEAT_SECONDS, POLL_SECONDS = 0.2, 0.02
SUSPENDED_SECONDS = 0.5  # without an answer, after which the rank waits for one
UNWIND_SECONDS = 3.0  # for the main thread to notice by itself that the attempt is over
# What torch says when another process of the run has died.
LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|/gloo/|"
    r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)"
)
# NCCL's other errors are this rank's own, and would come again after a restart.
LOST_NCCL_PEER = re.compile(
    r"ncclRemoteError|remote process exited|communicator was aborted|timed out|[Tt]imeout|"
    r"Connection (closed|reset|refused)|Broken pipe|No route to host"
)

Value = TypeVar("Value")


class CoordinatorClient:
    """The engine's Monitor under every launcher. Raises OSError if it cannot connect.

    If the attempt is over and the rank has neither reported nor closed the client UNWIND_SECONDS
    later, the heartbeat thread calls `abandon`, which should end the process.

    A coordinator `in_driver` may be suspended for any time, and nothing is written without it. One
    beside rank 0 must answer within `timeout`, and if it dies with that rank, rank 1 saves.
    """

    def __init__(
        self,
        address: Address,
        join: Join,
        timeout: float | None,
        abandon: Callable[[], None],
        in_driver: bool = False,
    ) -> None:
        self.rank, self.attempt = join.rank, join.attempt
        self.stop_request: StopReason | None = None
        self.training, self.pauses = False, 0
        self.report: Report | None = None  # how this rank has ended
        self.verdict: Verdict | None = None
        self.unreachable = False  # the verdict is this rank's own: the coordinator is gone
        self.interrupt: Callable[[], None] = lambda: None  # makes this rank's collectives fail
        self._address, self._abandon, self._in_driver = address, abandon, in_driver
        self._timeout = None if in_driver else timeout
        self._can_rescue = self._is_failing = self._is_orphan = self._is_saving = False
        self._offer: int | None = None
        self._saved: bool | None = None
        self._rescuer: int | None = None
        self._asked_at, self._answered_at = math.inf, 0.0  # the first while a request is open
        self._progress = self._collectives = 0
        self._extra_seconds = math.inf  # set-up may take as long as it needs
        self._events: collections.deque[Event] = collections.deque()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._connection = Connection(address, probes_host=in_driver)
        self._ask(join)
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def emit(self, event: Event) -> None:
        self._events.append(event)

    def begin_training(self, can_rescue: bool) -> None:
        self._can_rescue = can_rescue
        self._heartbeat()  # at once, so that the coordinator knows that there is something to save
        self.training, self._extra_seconds = True, 0.0
        self._progress += 1

    def advance(self) -> None:
        self._progress += 1
        if time.monotonic() - self._asked_at > SUSPENDED_SECONDS:
            with self._lock:  # which the open request holds
                self.pauses += 1
        if self._is_failing:
            raise PeerLost("the attempt has failed")

    def enter_collective(self) -> None:
        self._collectives += 1
        self._progress += 1

    @contextlib.contextmanager
    def extend_timeout(self, seconds: float = math.inf) -> Iterator[None]:
        before, self._extra_seconds = self._extra_seconds, max(self._extra_seconds, seconds)
        try:
            yield
        finally:
            self._progress += 1
            self._extra_seconds = before

    def offer_rescue(self, error: BaseException, step: int) -> bool:
        self._offer = step
        self.send_report(report_of(error))
        while self._rescuer != self.rank and not self.verdict:
            time.sleep(POLL_SECONDS)
            self._heartbeat()
        self._is_saving = not self.verdict or self._stands_in
        return self._is_saving

    def end_rescue(self, saved: bool) -> None:
        self._saved, self._is_saving = saved, False
        self._heartbeat()
        if saved and self._stands_in and self.verdict and (lost := self.verdict.failure):
            text = f"{lost.text}\n{saved_line(self._offer)}"
            self.verdict = Verdict(failure=dataclasses.replace(lost, text=text))

    def check_may_write(self) -> None:
        """Raises StorageError unless the coordinator is alive, and still lets this rank write."""
        asked_at = time.monotonic()
        if asked_at - self._answered_at > HEARTBEAT_SECONDS / 2:
            self._heartbeat()
            if self._answered_at < asked_at and not self._stands_in:
                raise StorageError("the launch's driver is gone, so nothing more is written.")
        if self._rescuer not in (None, self.rank) or self.verdict == Verdict(retry=True):
            raise StorageError("another worker has taken over the writing.")

    @property
    def _stands_in(self) -> bool:
        return self._is_orphan and self.rank == 1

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
                time.sleep(POLL_SECONDS)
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
        if self._stands_in and self._can_rescue:
            self._closed.wait(OFFER_SECONDS)
        while not ended_well and not self._closed.wait(UNWIND_SECONDS):
            if not self._is_saving:
                self._heartbeat()
                self._abandon()
                return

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
                can_rescue=self._can_rescue,
                offer=self._offer,
                saved=self._saved,
            )
            return self._ask(beat)

    def _ask(self, request: Request) -> Reply:
        timeout = self._timeout
        if timeout and not self.training:
            timeout = max(timeout, SETUP_SILENCE)
        reply = Reply(self.attempt)
        try:
            if not (self.unreachable or self._closed.is_set()):
                self._asked_at = time.monotonic()
                reply = self._connection.ask(request, timeout)
                self._answered_at = time.monotonic()
        except OSError as error:
            what = "stopped responding" if isinstance(error, TimeoutError) else "was lost"
            lost = TrainingError(f"rank 0 on {self._address.host} {what}.")
            reply = Reply(self.attempt, verdict=Verdict(failure=Failure.of(lost)))
            self.unreachable = self.verdict is None
            is_dead = isinstance(error, ConnectionError)
            self._is_orphan |= self.unreachable and is_dead and not self._in_driver
        self._asked_at = math.inf
        if reply.rescuing:
            self._rescuer = reply.rescuer
        if (reply.rescuing or self.unreachable) and not self._is_failing:
            self._is_failing = True
            self.interrupt()
        self.verdict = self.verdict or reply.verdict
        self.stop_request = self.stop_request or reply.stop
        return reply


def report_of(error: BaseException) -> Report:
    """Tells an error of ours, a lost peer and a bug in the user's code apart."""
    if isinstance(error, RayDDPError):
        return Failure.of(error)
    text = str(error).strip()
    from_torch = type(error).__module__.startswith("torch.distributed")
    said = isinstance(error, RuntimeError) and LOST_PEER.search(text)
    if isinstance(error, RuntimeError) and re.search("NCCL (error|communicator)", text):
        # Its cause is in its last lines.
        return LostContact(text) if LOST_NCCL_PEER.search(text) else Bug(users_traceback(error))
    if isinstance(error, PeerLost) or from_torch or said:
        return LostContact(text.partition("\n")[0][:200])
    return Bug(users_traceback(error))
