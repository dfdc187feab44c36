"""Watches the ranks, shows what they report, and decides between going on, retrying and ending.

It lives in the driver under Ray, and beside rank 0 under the other launchers.
"""

import signal
import threading
import time
from dataclasses import dataclass

from ray_ddp.engine.link import HAND_OVER
from ray_ddp.engine.training import Ending
from ray_ddp.errors import InputError, RayDDPError, RunStopped, TrainingError
from ray_ddp.launch.attempt import Attempt, Member
from ray_ddp.launch.hub import Hub, Message
from ray_ddp.report.terminal import Terminal, count

WATCH_SECONDS = 0.05


def error_for(exit_code: int, text: str) -> RayDDPError:
    if exit_code > 128:
        return RunStopped(text, exit_code - 128)
    return (InputError if exit_code == InputError.exit_code else TrainingError)(text)


class Supervisor:
    def __init__(
        self, terminal: Terminal, host: str, timeout: float | None, max_failures: int | None
    ) -> None:
        """`max_failures` is None when the launcher cannot restart ranks."""
        self.terminal, self.timeout, self.max_failures = terminal, timeout, max_failures
        self.attempt = Attempt(0, 0, 0.0, ended="not started")
        self.ending: Ending | None = None
        self.error: RayDDPError | None = None
        self.signal = 0
        self.resume_hint = ""  # shown with the plan
        self.name_hosts = False  # in errors, when ranks may run on other machines
        self._failures = 0
        self._interruption: str | None = None  # told to the user when training goes on
        self._clock, self._closed, self._lock = 0.0, False, threading.RLock()
        self.hub = Hub(host, self._greet)
        threading.Thread(target=self._watch, name="supervisor", daemon=True).start()

    @property
    def over(self) -> bool:
        return self.ending is not None or self.error is not None

    def close(self) -> None:
        self.fail(TrainingError("the launcher has left."))
        self._closed = True
        self.hub.close()

    def outcome(self) -> Ending:
        if self.ending is None:
            raise self.error or TrainingError("the workers ended without a result.")
        return self.ending

    def begin(self, size: int) -> None:
        with self._lock:
            self.attempt = Attempt(self.attempt.number + 1, size, self._clock)

    def request_stop(self, number: int) -> bool:
        """Called in a signal handler, so it takes no lock."""
        self.signal = number
        return True

    def hand_over(self, reason: str) -> None:
        """Asks the ranks to save and end, so that another set of workers can go on."""
        with self._lock:
            attempt = self.attempt
            attempt.handing_over = attempt.handing_over or reason
            if not attempt.training:
                self._end(attempt, self._interruption or reason)

    def fail(self, error: RayDDPError) -> None:
        with self._lock:
            if not self.over:
                self.error = error

    def lose(self, fallback: str) -> None:
        """The launcher has seen the attempt fail. What the ranks showed names the cause better."""
        with self._lock:
            if self.attempt.ended is None:
                self._lost(self.attempt.fault(self._clock, None) or fallback)

    def count_failure(self, reason: str) -> None:
        with self._lock:
            self._failures += 1
            self._interruption = reason
            if self.max_failures is None:
                self.fail(TrainingError(f"{reason}."))
            elif 0 <= self.max_failures < self._failures:
                limit = f"more than --max-failures {self.max_failures}"
                self.fail(TrainingError(f"{reason}: {count(self._failures, 'failure')}, {limit}."))

    def _lost(self, reason: str) -> None:
        self._end(self.attempt, reason)
        if not self.signal:
            self.count_failure(reason)

    def _end(self, attempt: Attempt, reason: str) -> None:
        if attempt.ended is None:
            attempt.ended = self._interruption = reason

    def _watch(self) -> None:
        announced, before = False, time.monotonic()
        while not (self._closed or self.over):
            time.sleep(WATCH_SECONDS)
            with self._lock:
                # Time in which this process was itself suspended counts against nobody.
                now = time.monotonic()
                self._clock, before = self._clock + min(now - before, 1.0), now
                attempt = self.attempt
                if attempt.ended is None and (fault := attempt.fault(self._clock, self.timeout)):
                    self._lost(fault)
                if self.signal and (attempt.ended or not attempt.training):
                    when = "between saves" if self.terminal.has_plan else "before training began"
                    self.fail(RunStopped(f"stopped {when}.", self.signal))
                elif self.signal and not announced:
                    announced, again = True, self.signal == signal.SIGINT
                    self.terminal.note("Saving." + " Press Ctrl-C again to leave at once." * again)

    def _greet(self, greeting: Message) -> "_Session":
        with self._lock:
            member = Member(greeting["rank"], greeting["host"], greeting["pid"], self._clock)
            self.attempt.members[member.rank] = member
            return _Session(self, self.attempt, member)

    def answer(self, attempt: Attempt, member: Member, message: Message) -> Message:
        with self._lock:
            if message["ticks"] != member.ticks:
                attempt.moved_at = self._clock
            member.heard_at, member.ticks = self._clock, message["ticks"]
            member.arrivals, member.grace = message["arrivals"], message["grace"]
            if attempt.ended is None:
                for event in message["events"]:
                    self._show(attempt, member, event)
                if "outcome" in message:
                    self._conclude(attempt, member, message["outcome"])
            verdict = None
            if self.error or (attempt.ended and not self.ending):
                exit_code = self.error.exit_code if self.error else 1
                verdict = {"exit_code": exit_code, "text": str(self.error or attempt.ended)}
            return {
                "attempt": attempt.number,
                "stop": self.signal or (HAND_OVER if attempt.handing_over else 0),
                "values": attempt.post(member.rank, *message["post"])
                if "post" in message
                else None,
                "verdict": verdict,
            }

    def _show(self, attempt: Attempt, member: Member, event: Message) -> None:
        terminal, kind = self.terminal, event["kind"]
        if kind == "plan":
            workers, step = count(attempt.size, "worker"), event["step"]
            first = not terminal.has_plan
            if self._interruption:
                terminal.note(f"{self._interruption}; resuming at step {step} with {workers}")
            terminal.plan(event)
            if step and not self._interruption:
                terminal.say(f"Resuming at step {step} from {event['checkpoint']}")
            if self.resume_hint and first:
                terminal.say(self.resume_hint, "dim")
            attempt.training = True
            self._interruption = None
        elif kind == "output":
            terminal.say(f"[rank {member.rank}] " * (member.rank > 0) + event["text"])
        elif kind == "note":
            terminal.note(event["text"])
        else:
            {"progress": terminal.progress, "epoch": terminal.epoch}[kind](event)

    def _conclude(self, attempt: Attempt, member: Member, outcome: Message) -> None:
        member.left = True
        if "ending" in outcome:
            ending = Ending(*outcome["ending"])
            if member.rank != 0 or self.over:
                return  # rank 0's events come first, and it has the last word
            if ending.stop == HAND_OVER and not self.signal:
                self._end(attempt, str(attempt.handing_over))
            else:
                self.ending = ending._replace(stop=ending.stop and (self.signal or ending.stop))
        elif "error" in outcome:
            # Bad settings and missing files may be one host's; a divergence is the whole run's.
            local = self.name_hosts and outcome["exit_code"] == InputError.exit_code
            prefix = (
                f"on host {member.host}: " if local and member.host not in outcome["error"] else ""
            )
            error = error_for(outcome["exit_code"], prefix + outcome["error"])
            error.resumable = outcome["resumable"]
            self.fail(error)
        elif "traceback" in outcome:
            self.fail(TrainingError(f"{member} failed:\n{outcome['traceback']}"))
        else:
            suspicion = self._clock, f"{member} lost contact ({outcome['suspect']})"
            attempt.suspicion = attempt.suspicion or suspicion


@dataclass
class _Session:
    supervisor: Supervisor
    attempt: Attempt
    member: Member

    def answer(self, message: Message) -> Message:
        return self.supervisor.answer(self.attempt, self.member, message)

    def hung_up(self) -> None:
        self.member.gone = True
