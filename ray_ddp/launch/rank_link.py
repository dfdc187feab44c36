"""A rank's end of the line to its supervisor, kept alive by a thread of its own."""

import collections
import contextlib
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from ray_ddp.engine.link import Link
from ray_ddp.errors import PeerLost, RayDDPError, users_traceback
from ray_ddp.launch.hub import Address, Connection, Message

PULSE_SECONDS = 0.2
UNWIND_SECONDS = 3.0  # for the main thread to notice by itself that the attempt is over
BUSY_SILENCE = 30.0  # in set-up, an import can hold the GIL, and the pulse with it
# What torch says when another process of the run has died.
LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|/gloo/|NCCL (error|communicator)|"
    r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)"
)


class RankLink(Link):
    """`abandon` is called from the pulse thread if the attempt ends while this rank is stuck."""

    def __init__(
        self, address: Address, rank: int, timeout: float | None, abandon: Callable[[], None]
    ) -> None:
        self.rank, self.timeout, self._abandon = rank, timeout, abandon
        self.grace = float("inf")
        self.attempt = 0
        self.ending: Any = None
        self.verdict: Message | None = None  # exit code and text, once the attempt has failed
        greeting = {"rank": rank, "host": socket.gethostname(), "pid": os.getpid()}
        self._connection = Connection(address, greeting)
        self._events: collections.deque[Message] = collections.deque()
        self._lock, self._left = threading.Lock(), threading.Event()
        self._exchange()
        threading.Thread(target=self._pulse, name="pulse", daemon=True).start()

    def emit(self, kind: str, **fields: Any) -> None:
        self._events.append({"kind": kind, **fields})
        if kind == "plan":  # from now on a stop must wait for a save, so this cannot wait
            self._exchange()

    def _exchange(self, **more: Any) -> Message:
        with self._lock:
            events = [self._events.popleft() for _ in range(len(self._events))]
            pulse = {"ticks": self.ticks, "arrivals": self.arrivals, "grace": self.grace}
            timeout = self.timeout and max(self.timeout, 0 if self.training else BUSY_SILENCE)
            try:
                reply = self._connection.ask({**pulse, "events": events, **more}, timeout)
            except (OSError, ValueError) as error:
                text = "stopped responding" if isinstance(error, TimeoutError) else "was lost"
                reply = {"verdict": {"exit_code": 1, "text": text, "unreachable": True}}
            self.verdict = self.verdict or reply["verdict"]
            self.stop = self.stop or reply.get("stop", 0)
            self.attempt = reply.get("attempt", self.attempt)
            return reply

    def _pulse(self) -> None:
        while not self.verdict and not self._left.wait(PULSE_SECONDS):
            self._exchange()
        if self.verdict and not self._left.wait(UNWIND_SECONDS):
            self._abandon()

    def gather(self, name: str, value: Any) -> list:
        """Every rank's value, through the supervisor: for before there is a process group."""
        pause = 0.002
        while (values := self._exchange(post=[name, value]).get("values")) is None:
            if self.verdict:
                raise PeerLost("the attempt ended during set-up")
            time.sleep(pause)
            pause = min(2 * pause, 0.1)
        return list(values)

    def leave(self, **outcome: Any) -> None:
        """Reports how this rank ended. After a failure, waits to hear whose fault it was."""
        self.ending = outcome.get("ending")
        self._exchange(outcome=outcome)
        deadline = time.monotonic() + UNWIND_SECONDS
        while "ending" not in outcome and not self.verdict and time.monotonic() < deadline:
            time.sleep(0.05)
            self._exchange()
        self._left.set()
        with self._lock, contextlib.suppress(OSError):
            self._connection.close()

    def leave_with(self, error: BaseException) -> None:
        if isinstance(error, RayDDPError):
            self.leave(error=str(error), exit_code=error.exit_code, resumable=error.resumable)
        elif _is_lost_peer(error):
            self.leave(suspect=str(error).strip().partition("\n")[0][:200])
        else:
            self.leave(traceback=users_traceback(error))


def _is_lost_peer(error: BaseException) -> bool:
    from_torch = type(error).__module__.startswith("torch.distributed")
    said = isinstance(error, RuntimeError) and LOST_PEER.search(str(error))
    return isinstance(error, PeerLost) or from_torch or bool(said)
