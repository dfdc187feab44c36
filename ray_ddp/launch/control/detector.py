"""Decides whether an attempt has failed, and through which rank. It reads no clock itself."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ray_ddp.launch.control.messages import Join

SUSPICION_SECONDS = 1.0  # for a dead rank's connection to close, after a peer has missed it
QUIET_SECONDS = 5.0  # of silence that make a rank the cause of another's lost contact
SETUP_SILENCE = 30.0  # is always allowed in set-up, where an import can hold the GIL


@dataclass
class WorkerStatus:
    """What the coordinator knows of a rank. Times are by its own clock."""

    joined: Join
    heard_at: float
    advanced_at: float
    progress: int = 0
    collectives: int = 0
    extra_seconds: float = math.inf
    reported: bool = False  # it has said how it ended
    connected: bool = True
    can_rescue: bool = False
    is_writing: bool = False
    offer: int | None = None
    saved: bool | None = None
    lost_contact: tuple[float, str] | None = None  # when, and what torch said

    def __str__(self) -> str:
        return f"rank {self.joined.rank} on host {self.joined.host}"


class Fault(NamedTuple):
    reason: str
    rank: int | None = None  # that is to blame, and so cannot save


def detect_fault(
    workers: Collection[WorkerStatus], now: float, timeout: float | None, training: bool
) -> Fault | None:
    """Returns what has gone wrong by `now`, if anything has.

    Without a `timeout`, silence and a standstill are no faults in themselves.
    """
    running = [worker for worker in workers if not worker.reported]
    if dead := [worker for worker in running if not worker.connected]:
        return Fault(f"{dead[0]} was lost")
    quietest = min(running, key=lambda worker: worker.heard_at, default=None)
    silence = now - quietest.heard_at if quietest else 0.0
    if suspicions := [(*w.lost_contact, str(w)) for w in workers if w.lost_contact]:
        since, detail, who = min(suspicions)
        if now - since > SUSPICION_SECONDS:
            if quietest and silence > QUIET_SECONDS:
                return Fault(f"{quietest} was lost", rank=quietest.joined.rank)
            return Fault(f"{who} lost contact ({detail})")
    if timeout is None or quietest is None:
        return None
    if silence > (timeout if training else max(timeout, SETUP_SILENCE)):
        return Fault(f"{quietest} has not responded for {silence:.0f} s", rank=quietest.joined.rank)
    # A frozen rank stalls the others too. It is named above once its silence is long enough.
    stalled = now - max(worker.advanced_at for worker in workers)
    if stalled <= timeout + max(w.extra_seconds for w in running) or silence > timeout / 2:
        return None
    behind = min(running, key=lambda worker: worker.collectives)
    if len(running) > 1 and all(worker.collectives == behind.collectives for worker in running):
        return Fault(f"all ranks have been stuck for {stalled:.0f} s")
    return Fault(f"{behind} has been stuck for {stalled:.0f} s", rank=behind.joined.rank)
