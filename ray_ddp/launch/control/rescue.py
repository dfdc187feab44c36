"""Decides which survivor saves the last finished step. It reads no clock itself."""

from collections.abc import Collection
from dataclasses import dataclass

from ray_ddp.errors import RayDDPError
from ray_ddp.launch.control.detector import QUIET_SECONDS, Fault, WorkerStatus

OFFER_SECONDS = 30.0  # for a rank to get from its work to an offer
SAVE_SECONDS = 1800.0
FALLBACK = "from the newest checkpoint, as no worker could save a later step"


def saved_line(step: int | None) -> str:
    """Returns what an error says of the rescue that came before it."""
    if step is None:
        return "A resume goes on from the newest checkpoint."
    return f"The last finished step, {step}, is saved."


@dataclass
class Rescue:
    """One rescue, from its cause until a rank has saved, or none can and none is writing."""

    cause: Fault | RayDDPError
    since: float  # when it began, or when the rescuer was chosen
    timeout: float | None
    rescuer: WorkerStatus | None = None

    @property
    def saved_step(self) -> int | None:
        return self.rescuer.offer if self.rescuer and self.rescuer.saved else None

    def may_be_writing(self, worker: WorkerStatus, now: float) -> bool:
        """A rank says so as soon as it hears of the rescue."""
        is_alive = worker.connected and now - worker.heard_at <= QUIET_SECONDS
        return is_alive and (worker.is_writing or worker.heard_at < self.since)

    def is_over(self, workers: Collection[WorkerStatus], now: float) -> bool:
        """Also chooses the rescuer, and another if that one fails."""
        if self.saved_step is not None:
            return True
        silence = self.timeout or SAVE_SECONDS
        culprit = self.cause.rank if isinstance(self.cause, Fault) else None
        able = [
            worker
            for worker in workers
            if worker.connected
            and worker.joined.rank != culprit
            and worker.saved is None
            and now - worker.heard_at <= silence
        ]
        if self.rescuer in able:
            return now - self.since > SAVE_SECONDS
        offers = [worker for worker in able if worker.offer is not None]
        awaited = [worker for worker in able if worker.can_rescue and not worker.reported]
        # Rank 0 is worth the wait: it may be in the middle of a save, and has all of the log.
        if now - self.since <= min(OFFER_SECONDS, silence) and any(
            worker.joined.rank == 0 or not offers for worker in awaited
        ):
            return False
        is_late = now - self.since > SAVE_SECONDS
        if not (is_late or any(worker.joined.rank == 0 for worker in offers)) and any(
            worker.saved is None and self.may_be_writing(worker, now) for worker in workers
        ):
            return False  # a checkpoint under way is finished first
        if offers:
            self.since = now
            self.rescuer = max(offers, key=lambda w: (w.joined.rank == 0, w.offer, -w.joined.rank))
        return not offers
