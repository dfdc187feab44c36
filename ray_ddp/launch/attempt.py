"""One set of ranks, from their start until one is lost, and the verdict on who was."""

from dataclasses import dataclass, field
from typing import Any

from ray_ddp.launch.rank_link import BUSY_SILENCE

SUSPICION_SECONDS = 1.0  # for a dead rank's connection to close, after a peer has missed it
QUIET_SECONDS = 5.0


@dataclass
class Member:
    rank: int
    host: str
    pid: int
    heard_at: float
    ticks: int = 0
    arrivals: int = 0
    grace: float = float("inf")
    left: bool = False  # it said goodbye
    gone: bool = False  # its connection closed

    def __str__(self) -> str:
        return f"rank {self.rank} on host {self.host}"


@dataclass
class Attempt:
    number: int
    size: int
    moved_at: float  # when any rank last made progress
    members: dict[int, Member] = field(default_factory=dict)
    boards: dict[str, dict[int, Any]] = field(default_factory=dict)
    training: bool = False
    handing_over: str | None = None  # why it has been asked to save and make way
    ended: str | None = None  # why it is over
    suspicion: tuple[float, str] | None = None

    def post(self, rank: int, name: str, value: Any) -> list | None:
        board = self.boards.setdefault(name, {})
        board[rank] = value
        return [board[rank] for rank in range(self.size)] if len(board) == self.size else None

    def fault(self, now: float, timeout: float | None) -> str | None:
        """What has gone wrong, if anything has."""
        present = [member for member in self.members.values() if not member.left]
        alive = [member for member in present if not member.gone]
        quietest = min(alive, key=lambda member: member.heard_at, default=None)
        silence = now - quietest.heard_at if quietest else 0.0
        suspected = self.suspicion and now - self.suspicion[0] > SUSPICION_SECONDS
        if dead := [member for member in present if member.gone]:
            return f"{dead[0]} was lost"
        if self.suspicion and suspected:
            return f"{quietest} was lost" if silence > QUIET_SECONDS else self.suspicion[1]
        if timeout is None or quietest is None:
            return None
        if silence > max(timeout, 0 if self.training else BUSY_SILENCE):
            return f"{quietest} has not responded for {silence:.0f} s"
        # A frozen rank stalls the others too; it is named above once its silence is long enough.
        waited = now - self.moved_at
        if waited <= timeout + max(member.grace for member in alive) or silence > timeout / 2:
            return None
        behind = min(alive, key=lambda member: member.arrivals)
        if len(alive) > 1 and all(member.arrivals == behind.arrivals for member in alive):
            return f"all ranks have been stuck for {waited:.0f} s"
        return f"{behind} has been stuck for {waited:.0f} s"
