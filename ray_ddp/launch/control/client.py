"""A rank's connection to the coordinator, on which one thread beats and another listens."""

import collections
import contextlib
import dataclasses
import math
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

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

HEARTBEAT_SECONDS = 0.2
HEARTBEATS_A_SECOND = 2000  # of all ranks together, at most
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
        size: int,
        timeout: float | None,
        abandon: Callable[[], None],
        in_driver: bool = False,
    ) -> None:
        self.rank, self.size, self.attempt = join.rank, size, join.attempt
        self.stop_request: StopReason | None = None
        self.training, self.pauses = False, 0
        self.report: Report | None = None  # how this rank has ended
        self.verdict: Verdict | None = None
        self.unreachable = False  # the verdict is this rank's own: the coordinator is gone
        self.interrupt: Callable[[], None] = lambda: None  # makes this rank's collectives fail
        self._address, self._abandon, self._in_driver = address, abandon, in_driver
        self._timeout = None if in_driver else timeout
        self._is_failing = self._is_orphan = self._is_saving = False
        self._can_rescue: Callable[[], bool] = lambda: False
        self._is_writing: Callable[[], bool] = lambda: False
        self._gathered: dict[str, list[Any] | None] = {}
        self._offer: int | None = None
        self._saved: bool | None = None
        self._rescuer: int | None = None
        self._asked_at, self._answered_at = math.inf, 0.0  # the first while a request is open
        self._progress = self._collectives = self._allowed_step = 0
        self._extra_seconds = math.inf  # set-up may take as long as it needs
        self._events: collections.deque[Event] = collections.deque()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._heard, self._awaits_answer, self._is_connected = threading.Condition(), False, True
        self._connection = Connection(address, probes_host=in_driver)
        threading.Thread(target=self._listen, name="listener", daemon=True).start()
        self._ask(join)
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def emit(self, event: Event) -> None:
        self._events.append(event)

    def begin_training(
        self, can_rescue: Callable[[], bool], is_writing: Callable[[], bool]
    ) -> None:
        self._can_rescue, self._is_writing = can_rescue, is_writing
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

    def await_verdict(self, step: int) -> StopReason | None:
        self._heartbeat()  # which carries the scores
        self._wait_for(
            lambda: self._allowed_step >= step or bool(self.stop_request) or self._is_failing
        )
        self.advance()
        return self.stop_request

    def offer_rescue(self, error: BaseException, step: int) -> bool:
        self._offer = step
        self.send_report(report_of(error))
        self._wait_for(lambda: self._rescuer == self.rank)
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

    def gather(self, name: str, value: Value, sources: Iterable[int] | None) -> list[Value]:
        """Waits for all ranks, and returns the values of those `sources`. Values must be JSON.

        None stands for the ranks of this host. It needs no process group, and any thread may call
        it. Each `name` serves once an attempt. Raises PeerLost if a rank will never come.
        """
        self._heartbeat(post=Post(name, value, None if sources is None else list(sources)))
        self._wait_for(lambda: name in self._gathered)
        if (values := self._gathered.pop(name, None)) is None:
            raise PeerLost("the attempt has ended")
        return values

    def broadcast(self, name: str, value: Value) -> Value:
        """Is `gather` for the value of rank 0."""
        return self.gather(name, value if self.rank == 0 else None, [0])[0]  # type: ignore[return-value]

    def barrier(self, name: str) -> None:
        self.gather(name, None, [])

    def send_report(self, report: Report) -> None:
        """Tells the coordinator how this rank ended. Only the first report counts."""
        if self.report is None:
            self.report = report
            self._heartbeat(report=report)

    def close(self) -> Verdict:
        """Waits for the attempt's verdict, disconnects and returns it. Call it after a report."""
        try:
            self._wait_for(lambda: False)
            self._heartbeat()  # for any last events
            assert self.verdict
            return self.verdict
        finally:
            self._closed.set()
            self._connection.close()

    def _wait_for(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        """Also returns once there is a verdict."""
        with self._heard:
            self._heard.wait_for(lambda: self.verdict or condition(), seconds)

    def _beat(self) -> None:
        seconds = max(HEARTBEAT_SECONDS, self.size / HEARTBEATS_A_SECOND if self.rank else 0)
        while not (self.verdict or self._is_failing or self._closed.is_set()):
            self._wait_for(lambda: self._is_failing, seconds)
            self._heartbeat()  # which after a failure tells at once whether this rank is writing
        if self._is_failing:  # NCCL's abort may take long, and must not silence the rank
            threading.Thread(target=self.interrupt, name="interrupt", daemon=True).start()
        while not self.verdict and not self._closed.wait(seconds):
            self._heartbeat()
        ended_well = self.verdict == Verdict()
        if self._stands_in and self._can_rescue():
            self._closed.wait(OFFER_SECONDS)
        while not ended_well and not self._closed.wait(UNWIND_SECONDS):
            if not self._is_saving:
                self._heartbeat()
                self._abandon()
                return

    def _heartbeat(self, post: Post | None = None, report: Report | None = None) -> None:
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
                can_rescue=self._can_rescue(),
                is_writing=self._is_writing(),
                offer=self._offer,
                saved=self._saved,
            )
            self._ask(beat)

    def _ask(self, request: Request) -> None:
        """Returns once the answer has taken effect, or cannot come."""
        timeout = self._timeout
        if timeout and not self.training:
            timeout = max(timeout, SETUP_SILENCE)
        if not self._is_connected:
            return
        try:
            self._asked_at, self._awaits_answer = time.monotonic(), True
            self._connection.send(request)
            with self._heard:
                if not self._heard.wait_for(
                    lambda: not (self._awaits_answer and self._is_connected), timeout
                ):
                    raise TimeoutError
        except OSError as error:
            self._lose_coordinator(error)
        finally:
            self._asked_at = math.inf

    def _listen(self) -> None:
        try:
            while True:
                for reply in self._connection.receive():
                    self._take(reply)
        except OSError as error:
            self._lose_coordinator(error)

    def _take(self, reply: Reply) -> None:
        with self._heard:
            if not reply.is_news:
                self._answered_at, self._awaits_answer = time.monotonic(), False
            if reply.rescuing:
                self._rescuer = reply.rescuer
            self._gathered |= reply.gathered
            self._allowed_step = max(self._allowed_step, reply.allowed_step)
            self.verdict = self.verdict or reply.verdict
            self.stop_request = self.stop_request or reply.stop
            self._is_failing |= reply.rescuing or self.verdict not in (None, Verdict())
            self._heard.notify_all()

    def _lose_coordinator(self, error: OSError) -> None:
        with self._heard:
            if self._is_connected and self.verdict is None:
                self.unreachable = True
                self._is_orphan = isinstance(error, ConnectionError) and not self._in_driver
            self._is_connected = False
            what = "stopped responding" if isinstance(error, TimeoutError) else "was lost"
            lost = Failure.of(TrainingError(f"rank 0 on {self._address.host} {what}."))
            self._take(Reply(self.attempt, verdict=Verdict(failure=lost), is_news=True))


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
