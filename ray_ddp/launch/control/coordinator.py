"""The state machine of a launch: go on, save and stop, start new workers, or end.

It lives in the driver under Ray, and beside rank 0 under the other launchers. It has no thread,
socket or clock of its own, and never waits.
"""

import dataclasses
import enum
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ray_ddp.errors import DataUnavailable, InputError, RayDDPError, RunStopped, TrainingError
from ray_ddp.events import Event, Notice, Printed, RunOutcome, RunStarted, StopReason
from ray_ddp.launch.control.detector import Fault, WorkerStatus, detect_fault
from ray_ddp.launch.control.messages import (
    Bug,
    Failure,
    Heartbeat,
    Join,
    LostContact,
    Reply,
    Report,
    Request,
    Verdict,
    WorkersEnding,
    WorkersFailed,
    WorkersStarted,
)
from ray_ddp.launch.control.rescue import FALLBACK, Rescue, saved_line
from ray_ddp.utils.wording import count

logger = logging.getLogger(__name__)
RESIZED = "the cluster now has room for"  # and the number, which the next attempt shows


class State(enum.Enum):
    WAITING = "waiting"  # for workers: the first ones, or those of a restart
    STARTING = "starting"  # the ranks are setting up, and have nothing to save
    TRAINING = "training"
    PREEMPTING = "preempting"  # they are saving, and other workers will go on
    STOPPING = "stopping"  # they are saving, and the launch will end
    RESCUING = "rescuing"  # the attempt has failed, and a survivor is to save
    ENDED = "ended"  # with an outcome
    FAILED = "failed"  # with an error


WORKING = (State.STARTING, State.TRAINING, State.PREEMPTING, State.STOPPING)
ACTIVE = (*WORKING, State.RESCUING)


@dataclass(frozen=True)
class Policy:
    timeout: float | None  # None: a rank may pause for as long as it likes
    max_failures: int | None  # None: the launcher cannot restart ranks; -1: no limit
    name_hosts: bool = False  # in errors, when ranks may run on other machines
    resume_hint: str = ""  # shown with the first plan


@dataclass
class _Attempt:
    number: int
    size: int
    workers: dict[int, WorkerStatus] = field(default_factory=dict)
    posts: dict[str, dict[int, object]] = field(default_factory=dict)


class Coordinator:
    """Any thread may call any method. `emit` must not block."""

    def __init__(self, emit: Callable[[Event], None], policy: Policy) -> None:
        self._emit, self._policy = emit, policy
        self.state = State.WAITING
        self.has_trained = False  # some attempt has begun to train
        self._attempt = _Attempt(0, 0)
        self._result: RunOutcome | RayDDPError | None = None
        self._signal: StopReason | None = None
        self._interruption: str | None = None  # why training paused, to be told when it goes on
        self._rescue: Rescue | None = None
        self._steps_are_lost = False  # since the newest checkpoint, through that interruption
        self._failures = 0
        self._crashed: list[Join] = []
        self._now = 0.0
        self._lock = threading.RLock()

    @property
    def is_over(self) -> bool:
        return self.state in (State.ENDED, State.FAILED)

    @property
    def workers(self) -> list[WorkerStatus]:
        """The ranks that have joined the latest attempt."""
        with self._lock:
            return list(self._attempt.workers.values())

    @property
    def error(self) -> RayDDPError | None:
        return self._result if isinstance(self._result, RayDDPError) else None

    def outcome(self) -> RunOutcome:
        """Returns how the launch ended, or raises its error. Call it once `is_over`."""
        if isinstance(self._result, RunOutcome):
            return self._result
        raise self._result or TrainingError("the workers ended without a result.")

    def take_crashed(self) -> list[Join]:
        """Returns the ranks whose sudden end has failed an attempt since the last call."""
        with self._lock:
            crashed, self._crashed = self._crashed, []
            return crashed

    def request_stop(self, reason: StopReason) -> None:
        """Has the ranks save and stop. It takes no lock, so a signal handler may call it."""
        self._signal = reason

    def preempt(self, why: str) -> None:
        """Has the ranks save and end, so that other workers can go on. It is no failure."""
        with self._lock:
            if self.state is State.TRAINING:
                self._interruption = why
                self._enter(State.PREEMPTING)
            elif self.state is State.STARTING:
                self._interruption = self._interruption or (why if self.has_trained else None)
                self._enter(State.WAITING)

    def lose_workers(self, reason: str) -> None:
        """Ends the attempt, if there is one, and counts a failure."""
        with self._lock:
            if self._rescue:
                self._end_rescue(self._rescue)
            elif not self.is_over:
                self._end_attempt(Fault(reason))

    def fail(self, error: RayDDPError) -> None:
        """Ends the launch with this error, unless it is over already."""
        with self._lock:
            if not self.is_over:
                self._result, self._rescue = error, None
                self._enter(State.FAILED)

    def tick(self, seconds: float) -> None:
        """Moves the clock on, and acts on faults and on a requested stop."""
        with self._lock:
            self._now += seconds
            if self.state in WORKING and (fault := self._detect(self._policy.timeout)):
                self._on_failure(fault)
            self._follow_rescue()
            if self._signal and self.state in (State.WAITING, State.STARTING):
                when = "between saves" if self._steps_are_lost else "with its last step saved"
                when = when if self.has_trained else "before training began"
                self.fail(RunStopped(f"stopped {when}.", self._signal.signal_number))
            elif self._signal and self.state in (State.TRAINING, State.PREEMPTING):
                self._enter(State.STOPPING)
                again = " Press Ctrl-C again to leave at once."
                self._emit(Notice("Saving." + (again if self._signal is StopReason.SIGINT else "")))

    def handle(self, request: Request) -> Reply:
        with self._lock:
            if isinstance(request, WorkersStarted):
                self._begin_attempt(request.size)
                return self._reply(self._attempt.number)
            gathered = None
            if self._is_current(request.attempt):
                match request:
                    case Join():
                        self._on_join(request)
                    case Heartbeat():
                        gathered = self._on_heartbeat(request)
                    case WorkersFailed():
                        self._on_workers_failed(request)
                    case WorkersEnding():
                        self.preempt(RESIZED)
                self._follow_rescue()
            elif request.attempt == self._attempt.number:
                self._on_late_request(request)
            return self._reply(request.attempt, gathered)

    def disconnected(self, joined: Join, vanished: bool = False) -> None:
        with self._lock:
            worker = self._attempt.workers.get(joined.rank)
            if worker and worker.joined == joined:
                worker.connected, worker.vanished = False, vanished

    def _enter(self, state: State) -> None:
        logger.debug("attempt %d: %s -> %s", self._attempt.number, self.state.value, state.value)
        self.state = state

    def _is_current(self, attempt: int) -> bool:
        return attempt == self._attempt.number and self.state in ACTIVE

    def _reply(self, attempt: int, gathered: list[object] | None = None) -> Reply:
        if self.error:
            return Reply(attempt, verdict=Verdict(failure=Failure.of(self.error)))
        if not self._is_current(attempt):
            vanished = [worker.joined for worker in self.workers if worker.vanished]
            return Reply(attempt, verdict=Verdict(retry=not self.is_over), vanished=vanished)
        if self._rescue:
            rescuer = self._rescue.rescuer
            return Reply(attempt, rescuing=True, rescuer=rescuer.joined.rank if rescuer else None)
        preempted = StopReason.PREEMPTED if self.state is State.PREEMPTING else None
        return Reply(attempt, self._signal or preempted, gathered)

    def _begin_attempt(self, size: int) -> None:
        if self.state in ACTIVE:
            self.lose_workers("a worker was lost while it started")
        if self.state is State.WAITING:
            self._attempt = _Attempt(self._attempt.number + 1, size)
            self._enter(State.STARTING)

    def _detect(self, timeout: float | None) -> Fault | None:
        return detect_fault(self.workers, self._now, timeout, self.state is not State.STARTING)

    def _on_failure(self, cause: Fault | RayDDPError) -> None:
        """Only an attempt's first failure counts. The others are its effects."""
        if self._rescue:
            return
        logger.debug("attempt %d: %s", self._attempt.number, cause)
        if any(worker.can_rescue for worker in self.workers):
            self._rescue = Rescue(cause, self._now, self._policy.timeout)
            self._enter(State.RESCUING)
        else:
            self._end_attempt(cause)

    def _follow_rescue(self) -> None:
        if self._rescue and self._rescue.is_over(self.workers, self._now):
            self._end_rescue(self._rescue)

    def _end_rescue(self, rescue: Rescue) -> None:
        self._rescue = None
        self._end_attempt(rescue.cause, rescue.saved_step)

    def _end_attempt(self, cause: Fault | RayDDPError, saved_step: int | None = None) -> None:
        saved = ""
        if self.state not in (State.WAITING, State.STARTING):
            self._steps_are_lost, saved = saved_step is None, f"\n{saved_line(saved_step)}"
        if isinstance(cause, RayDDPError):
            cause.args = (f"{cause}{saved}",)
            self.fail(cause)
            return
        self._interruption, limit = cause.reason, self._policy.max_failures
        if cause.crashed:
            self._crashed.append(cause.crashed)
        self._enter(State.WAITING)
        if self._signal:
            return  # the next tick ends the launch as stopped
        self._failures += 1
        if limit is None:
            self.fail(TrainingError(f"{cause.reason}.{saved}"))
        elif 0 <= limit < self._failures:
            failures = f"{count(self._failures, 'failure')}, more than --max-failures {limit}"
            self.fail(TrainingError(f"{cause.reason}: {failures}.{saved}"))

    def _on_workers_failed(self, request: WorkersFailed) -> None:
        if request.failure and not self._rescue:
            self.fail(request.failure.to_error())
            return
        worker = self._attempt.workers.get(request.ranks[0])
        seen = Fault(f"rank {request.ranks[0]} was lost")
        if worker:
            seen = Fault(f"{worker} was lost", worker.joined, worker.joined.rank)
        self._on_failure(self._detect(None) or seen)  # the ranks may have shown the first cause

    def _on_heartbeat(self, beat: Heartbeat) -> list[object] | None:
        worker = self._attempt.workers[beat.rank]
        if beat.progress != worker.progress:
            worker.advanced_at = self._now
        worker.heard_at, worker.progress = self._now, beat.progress
        worker.collectives, worker.extra_seconds = beat.collectives, beat.extra_seconds
        worker.can_rescue, worker.offer, worker.saved = beat.can_rescue, beat.offer, beat.saved
        for event in beat.events:
            self._on_event(beat.rank, event)
        if beat.report:
            self._on_report(worker, beat.report)
        if beat.post is None:
            return None
        posts = self._attempt.posts.setdefault(beat.post.name, {})
        posts[beat.rank] = beat.post.value
        return [posts[rank] for rank in sorted(posts)] if len(posts) == self._attempt.size else None

    def _on_late_request(self, request: Request) -> None:
        """The latest attempt has just ended. What its ranks printed last may explain why."""
        if isinstance(request, Join):
            self._on_join(request)
        elif isinstance(request, Heartbeat):
            for event in request.events:
                if not isinstance(event, RunStarted):
                    self._on_event(request.rank, event)

    def _on_join(self, join: Join) -> None:
        self._attempt.workers[join.rank] = WorkerStatus(join, self._now, self._now)

    def _on_event(self, rank: int, event: Event) -> None:
        if isinstance(event, RunStarted):
            self._on_run_started(event)
        elif isinstance(event, Printed) and rank > 0:
            self._emit(dataclasses.replace(event, text=f"[rank {rank}] {event.text}"))
        else:
            self._emit(event)

    def _on_run_started(self, event: RunStarted) -> None:
        if why := self._interruption:
            why = f"{why} {self._attempt.size}" if why == RESIZED else why
            workers = count(self._attempt.size, "worker")
            line = f"{why}; resuming at step {event.step} with {workers}"
            self._emit(Notice(f"{line}, {FALLBACK}" if self._steps_are_lost else line))
        self._emit(event)
        if event.step and not why:
            self._emit(Notice(f"Resuming at step {event.step} from {event.checkpoint}", None))
        if self._policy.resume_hint and not self.has_trained:
            self._emit(Notice(self._policy.resume_hint, "dim"))
        self.has_trained, self._interruption, self._steps_are_lost = True, None, False
        if not self._rescue:
            self._enter(State.TRAINING)

    def _on_report(self, worker: WorkerStatus, report: Report) -> None:
        worker.reported = True
        match report:
            case RunOutcome() if worker.joined.rank == 0:  # its events come first
                self._on_outcome(report)
            case Failure():
                error, host = report.to_error(), worker.joined.host
                # Bad settings and missing files may be one host's; a divergence is the whole run's.
                if self._policy.name_hosts and type(error) is InputError and host not in str(error):
                    error.args = (f"on host {host}: {error}",)
                if isinstance(error, InputError | DataUnavailable):
                    self._on_failure(error)
                else:  # the state or the storage is at fault, or the user will not wait
                    self.fail(error)
            case Bug():
                self._on_failure(TrainingError(f"{worker} failed:\n{report.traceback}"))
            case LostContact():
                worker.lost_contact = self._now, report.detail

    def _on_outcome(self, outcome: RunOutcome) -> None:
        self._rescue = None  # all is saved
        stop = (self._signal or outcome.stop) if outcome.stop else None
        if stop is StopReason.PREEMPTED:
            self._enter(State.WAITING)
        else:
            self._result = dataclasses.replace(outcome, stop=stop)
            self._enter(State.ENDED)
