"""The state machine of a launch: go on, save and stop, start new ranks, or end.

It lives in the driver under Ray, and beside rank 0 under the other launchers. It has no thread,
socket or clock of its own, and never waits.
"""

import dataclasses
import enum
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ray_ddp.errors import (
    DataUnavailable,
    GpuFailure,
    InputError,
    OutOfMemory,
    RayDDPError,
    RunStopped,
    TrainingError,
)
from ray_ddp.events import Event, Notice, Printed, RunOutcome, RunStarted, StopReason
from ray_ddp.launch.control.detector import Fault, WorkerStatus, detect_fault
from ray_ddp.launch.control.gathers import Gathers
from ray_ddp.launch.control.group import Group
from ray_ddp.launch.control.messages import (
    Agent,
    Bug,
    Failure,
    Heartbeat,
    Idle,
    Join,
    Listener,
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
from ray_ddp.launch.steering import Steering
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
    least_workers: int | None = None  # with which an elastic run goes on
    steering: Steering | None = None


@dataclass
class _Attempt:
    number: int
    size: int
    workers: dict[int, WorkerStatus] = field(default_factory=dict)
    gathers: Gathers = field(default_factory=Gathers)


class Coordinator:
    """Any thread may call any method. `emit` must not block."""

    def __init__(self, emit: Callable[[Event], None], policy: Policy) -> None:
        self._emit, self._policy = emit, policy
        self.state = State.WAITING
        self.has_trained = False  # some attempt has begun to train
        self._attempt, self._group = _Attempt(0, 0), Group(0, 0, None, set())
        self._result: RunOutcome | RayDDPError | None = None
        self._signal: StopReason | None = None
        self._interruption: str | None = None  # why training paused, to be told when it goes on
        self._rescue: Rescue | None = None
        self._steps_are_lost = False  # since the newest checkpoint, through that interruption
        self._failures = self._allowed_step = 0
        self._crashes: list[str] = []  # that the user has not yet been told of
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

    @property
    def is_deserted(self) -> bool:
        """Whether all ranks of the latest attempt, and all agents, have left."""
        with self._lock:
            return not (self._group.has_agents or any(each.connected for each in self.workers))

    @property
    def news(self) -> object:
        """Changes whenever `reply_to` may have something new for a listener."""
        rescuer = self._rescue and self._rescue.rescuer
        ranks = self.state, self._signal, rescuer and rescuer.joined, self._attempt.gathers.ended
        return self._attempt.number, self._group.is_assigned, self._allowed_step, ranks

    def lost_nodes(self) -> set[str]:
        """Returns those of the workers without which the ranks are training."""
        with self._lock:
            return self._group.lost_nodes() if self.state is State.TRAINING else set()

    def grow(self, nodes: set[str]) -> None:
        """Has Ray start new workers, unless all of these nodes, which answer, are faulty."""
        with self._lock:
            if nodes - self._group.faulty_nodes:
                self._group.note_answers(nodes)
                self.preempt(RESIZED)

    def outcome(self) -> RunOutcome:
        """Returns how the launch ended, or raises its error. Call it once `is_over`."""
        with self._lock:
            if isinstance(self._result, RunOutcome):
                return self._result
            error = self._result or TrainingError("the workers ended without a result.")
            error.args, self._crashes = ("\n".join([str(error), *self._crashes]),), []
            raise error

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
        """Ends the attempt and its group, if there are any, and counts a failure."""
        with self._lock:
            if self._rescue:
                self._end_rescue(self._rescue)
            elif not self.is_over:
                self._end_attempt(Fault(reason))
            if not self.is_over:
                self._enter(State.WAITING)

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
            if steering := self._policy.steering:
                self._allowed_step = steering.allowed_step
                self._signal = self._signal or (StopReason.SIGTERM if steering.stops else None)
            if self.state in WORKING and (fault := self._detect(self._policy.timeout)):
                self._on_failure(fault)
            self._follow_rescue()
            if self.state is State.STARTING:
                self._assign_ranks()
            if self._signal and self.state in (State.WAITING, State.STARTING):
                when = "between saves" if self._steps_are_lost else "with its last step saved"
                when = when if self.has_trained else "before training began"
                self.fail(RunStopped(f"stopped {when}.", self._signal.signal_number))
            elif self._signal and self.state in (State.TRAINING, State.PREEMPTING):
                self._enter(State.STOPPING)
                again = " Press Ctrl-C again to leave at once."
                self._emit(Notice("Saving." + (again if self._signal is StopReason.SIGINT else "")))

    def handle(self, request: Request) -> Reply:
        """Takes the same time for any number of ranks, but for those of rank 0 and a rescuer."""
        with self._lock:
            match request:
                case Heartbeat() if self._is_current(request.attempt):
                    self._on_heartbeat(request)
                case Heartbeat() if request.attempt >= self._group.number:
                    for event in request.events:  # what it printed last may explain its end
                        if not isinstance(event, RunStarted):
                            self._on_event(request.rank, event)
                case Join() if request.attempt == self._attempt.number:
                    self._attempt.workers[request.rank] = WorkerStatus(
                        request, self._now, self._now
                    )
                case Idle():
                    self._on_idle(request)
                    return self.reply_to(request.agent)
                case WorkersStarted():
                    self._begin_group(request.size)
                    return self._reply_to_group(self._group.number)
                case WorkersFailed() | WorkersEnding():
                    if self._is_current_group(request.group):
                        self._on_launchers_request(request)
                    return self._reply_to_group(request.group)
            return self._reply_to_rank(request.attempt, request.rank)

    def reply_to(self, listener: Listener) -> Reply:
        with self._lock:
            if isinstance(listener, Join):
                return self._reply_to_rank(listener.attempt, listener.rank)
            if not self._is_current_group(listener.group):
                return Reply(self._attempt.number, verdict=self._verdict())
            return Reply(self._attempt.number, assignment=self._group.assignment(listener.worker))

    def disconnected(self, listener: Listener, is_silent: bool = False) -> None:
        with self._lock:
            if isinstance(listener, Agent):
                if listener.group == self._group.number:
                    self._lose_agent(listener.worker, is_silent)
            elif (worker := self._attempt.workers.get(listener.rank)) and worker.joined == listener:
                worker.connected = False

    def _enter(self, state: State) -> None:
        logger.debug("attempt %d: %s -> %s", self._attempt.number, self.state.value, state.value)
        self.state = state

    def _is_current(self, attempt: int) -> bool:
        return attempt == self._attempt.number and self.state in ACTIVE

    def _is_current_group(self, group: int) -> bool:
        return group == self._group.number and self.state in ACTIVE

    def _verdict(self) -> Verdict:
        error = self.error
        return Verdict(failure=Failure.of(error)) if error else Verdict(retry=not self.is_over)

    def _reply_to_group(self, group: int) -> Reply:
        if self._is_current_group(group):
            return Reply(group)
        return Reply(group, verdict=self._verdict(), vanished=self._group.vanished(self._now))

    def _reply_to_rank(self, attempt: int, rank: int) -> Reply:
        if not self._is_current(attempt):
            return Reply(attempt, verdict=self._verdict())
        gathered = self._attempt.gathers.take(rank)
        if self._rescue:
            rescuer = self._rescue.rescuer.joined.rank if self._rescue.rescuer else None
            return Reply(attempt, None, gathered, rescuing=True, rescuer=rescuer)
        preempted = StopReason.PREEMPTED if self.state is State.PREEMPTING else None
        allowed = 0 if rank else self._allowed_step
        return Reply(attempt, self._signal or preempted, gathered, allowed_step=allowed)

    def _begin_group(self, size: int) -> None:
        if self.state in ACTIVE:
            self.lose_workers("a worker was lost while it started")
        if self.state is State.WAITING:
            least, faulty = self._policy.least_workers, self._group.faulty_nodes
            self._group = Group(self._attempt.number + 1, size, least, faulty)
            self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._attempt = _Attempt(self._attempt.number + 1, self._group.size)
        self._enter(State.STARTING)

    def _assign_ranks(self) -> None:
        """Begins the attempt's work once the agents are idle, or leaves it to new workers."""
        group = self._group
        if group.is_assigned or not group.is_ready(self._now):
            return
        if not group.assign(self._now):
            self._enter(State.WAITING)
            return
        self._attempt.size = group.assigned
        while self._crashes:
            self._emit(Notice(self._crashes.pop(0)))

    def _detect(self, timeout: float | None) -> Fault | None:
        return detect_fault(self.workers, self._now, timeout, self.state is not State.STARTING)

    def _on_failure(self, cause: Fault | RayDDPError) -> None:
        """Only an attempt's first failure counts. The others are its effects."""
        if self._rescue:
            return
        logger.debug("attempt %d: %s", self._attempt.number, cause)
        if self.state is not State.STARTING or any(each.can_rescue for each in self.workers):
            self._rescue = Rescue(cause, self._now, self._policy.timeout)
            self._enter(State.RESCUING)
        else:
            self._end_attempt(cause)

    def _follow_rescue(self) -> None:
        if rescue := self._rescue:
            workers = self.workers
            writing = {w.joined.rank for w in workers if rescue.may_be_writing(w, self._now)}
            self._attempt.gathers.give_up_unless(writing, self._attempt.size)
            if rescue.is_over(workers, self._now):
                self._end_rescue(rescue)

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
        has_group = self.state in ACTIVE and self._group.is_assigned
        self._enter(State.WAITING)
        if self._signal:
            return  # the next tick ends the launch as stopped
        self._failures += 1
        if limit is None:
            self.fail(TrainingError(f"{cause.reason}.{saved}"))
        elif 0 <= limit < self._failures:
            failures = f"{count(self._failures, 'failure')}, more than --max-failures {limit}"
            self.fail(TrainingError(f"{cause.reason}: {failures}.{saved}"))
        elif has_group:
            self._regroup()

    def _regroup(self) -> None:
        self._group.release(self._now)
        self._begin_attempt()

    def _on_launchers_request(self, request: WorkersFailed | WorkersEnding) -> None:
        if isinstance(request, WorkersEnding):
            self.preempt(RESIZED)
        elif request.failure and not self._rescue:
            self.fail(request.failure.to_error())
        else:
            for worker in request.workers:
                self._lose_agent(worker)

    def _lose_agent(self, worker: int, is_silent: bool = False) -> None:
        """Its rank goes with it."""
        group = self._group
        group.note_gone(worker)
        if self.state not in ACTIVE or not group.lose(worker, self._now, is_silent):
            return
        if assigned := group.assignment(worker):
            self._crashes.append(
                f"Ray's worker {worker} ended, with its node or for want of memory."
            )
            self._lose_rank(assigned.rank, group.host_of(worker))
        elif not group.is_assigned and group.number == self._attempt.number:
            self.lose_workers("a worker was lost while it started")

    def _on_idle(self, idle: Idle) -> None:
        agent, group = idle.agent, self._group
        if idle.crash:
            logger.debug("%s", idle.crash)
            self._crashes.append(idle.crash)
        if agent.group == group.number:
            group.note_idle(agent, idle.after, self._attempt.number)
            if self._is_current(idle.after) and (assigned := group.assignment(agent.worker)):
                self._lose_rank(assigned.rank, agent.host)

    def _lose_rank(self, rank: int, host: str) -> None:
        """Its process may have ended before it could join."""
        worker = self._attempt.workers.get(rank)
        if worker:
            worker.connected = False
        else:
            self._on_failure(Fault(f"rank {rank} on host {host} was lost"))

    def _on_heartbeat(self, beat: Heartbeat) -> None:
        attempt = self._attempt
        worker = attempt.workers[beat.rank]
        if beat.progress != worker.progress:
            worker.advanced_at = self._now
        worker.heard_at, worker.progress = self._now, beat.progress
        worker.collectives, worker.extra_seconds = beat.collectives, beat.extra_seconds
        worker.can_rescue, worker.offer, worker.saved = beat.can_rescue, beat.offer, beat.saved
        worker.is_writing = beat.is_writing
        for event in beat.events:
            self._on_event(beat.rank, event)
        if beat.report:
            self._on_report(worker, beat.report)
        if beat.post and attempt is self._attempt:
            attempt.gathers.add(worker.joined, beat.post, attempt.size)
        if self._rescue and (beat.rank == 0 or worker is self._rescue.rescuer):
            self._follow_rescue()  # for the other ranks the next tick is soon enough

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
            case Failure() | Bug() if self._blames_kept_process(report):
                logger.debug("attempt %d: %s", self._attempt.number, report)
                self._regroup()  # on new processes, which meet the error again if it is real
            case Failure():
                error, host = report.to_error(), worker.joined.host
                # Bad settings and missing files may be one host's; a divergence is the whole run's.
                if self._policy.name_hosts and type(error) is InputError and host not in str(error):
                    error.args = (f"on host {host}: {error}",)
                is_faulty = isinstance(error, GpuFailure) and self.has_trained
                if is_faulty and self._group.leave_out(worker.joined.node):
                    self._crashes.append(f"Host {host} is left out, since {error}")
                    self._on_failure(Fault(f"host {host} has failed its GPU check"))
                elif isinstance(error, InputError | DataUnavailable | OutOfMemory):
                    self._on_failure(error)
                else:  # the state or the storage is at fault, or the user will not wait
                    self.fail(error)
            case Bug():
                self._on_failure(TrainingError(f"{worker} failed:\n{report.traceback}"))
            case LostContact():
                worker.lost_contact = self._now, report.detail

    def _blames_kept_process(self, report: Failure | Bug) -> bool:
        """Some code works only once in a process, such as `torch.set_num_interop_threads`."""
        is_gpus = isinstance(report, Failure) and report.kind == GpuFailure.__name__
        is_starting = self.state is State.STARTING and not is_gpus
        return is_starting and any(worker.joined.is_kept for worker in self.workers)

    def _on_outcome(self, outcome: RunOutcome) -> None:
        self._rescue = None  # all is saved
        stop = (self._signal or outcome.stop) if outcome.stop else None
        if stop is StopReason.PREEMPTED:
            self._enter(State.WAITING)
        else:
            self._result = dataclasses.replace(outcome, stop=stop)
            self._enter(State.ENDED)
