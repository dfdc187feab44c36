"""What ranks and launchers tell the coordinator, what it answers, and their form as JSON.

An attempt is one set of ranks, from their start until they end. A group is one set of Ray's
workers, whose agents start the ranks of one attempt after another, and has the number of its first.
Each message names its attempt or group, so that what is left of an earlier one has no effect.
"""

import json
import math
import typing
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ray_ddp.errors import (
    DataUnavailable,
    Diverged,
    GpuFailure,
    InputError,
    OutOfMemory,
    RayDDPError,
    RunStopped,
    StorageError,
    TrainingError,
)
from ray_ddp.events import Event, Placement, RunOutcome, StopReason

ERRORS: dict[str, type[RayDDPError]] = {
    kind.__name__: kind
    for kind in (
        RayDDPError,
        InputError,
        GpuFailure,
        TrainingError,
        Diverged,
        OutOfMemory,
        StorageError,
        DataUnavailable,
        RunStopped,
    )
}


@dataclass(frozen=True)
class Failure:
    """A RayDDPError on its way to another process."""

    kind: str
    text: str
    exit_code: int
    smaller: int = 0  # of an OutOfMemory

    @classmethod
    def of(cls, error: RayDDPError) -> "Failure":
        kind = next(base for base in type(error).__mro__ if base in ERRORS.values())
        return cls(kind.__name__, str(error), error.exit_code, getattr(error, "smaller", 0))

    def to_error(self) -> RayDDPError:
        error = ERRORS[self.kind](self.text)
        error.exit_code = self.exit_code
        if isinstance(error, OutOfMemory):
            error.smaller = self.smaller
        return error


@dataclass(frozen=True)
class Bug:
    """The user's code raised."""

    traceback: str


@dataclass(frozen=True)
class LostContact:
    """A collective failed, so some other rank is probably gone."""

    detail: str


Report: TypeAlias = RunOutcome | Failure | Bug | LostContact  # how a rank ended


@dataclass(frozen=True)
class Join:
    """A rank's first message."""

    attempt: int
    rank: int
    host: str
    pid: int
    node: str = ""  # Ray's
    is_kept: bool = False  # its process has served an earlier attempt


@dataclass(frozen=True)
class Post:
    """A rank's part of a gather, and whose parts it wants. None stands for those of its host."""

    name: str
    value: Any
    sources: list[int] | None


@dataclass(frozen=True)
class Heartbeat:
    attempt: int
    rank: int
    progress: int = 0  # rises while the rank gets work done
    collectives: int = 0  # entered so far
    extra_seconds: float = math.inf  # without progress that are fine now, besides --timeout
    events: list[Event] = field(default_factory=list)
    post: Post | None = None
    report: Report | None = None
    can_rescue: bool = False  # it may make an offer after a failure
    is_writing: bool = False  # to the run folder
    offer: int | None = None  # the finished step that it could save
    saved: bool | None = None  # how its rescue ended


@dataclass(frozen=True)
class Agent:
    """The part of ray_ddp that runs in one of Ray's workers, and starts ranks there."""

    group: int
    worker: int  # its number in the group
    host: str
    node: str


@dataclass(frozen=True)
class Idle:
    """The agent has no rank at work. Its last one was of the attempt `after`."""

    agent: Agent
    after: int = 0
    crash: str | None = None  # how that rank's process ended, if it was suddenly


@dataclass(frozen=True)
class WorkersStarted:
    """The launcher has `size` new workers. The reply has their group's number."""

    size: int


@dataclass(frozen=True)
class WorkersFailed:
    """The launcher saw these workers fail. `failure` is set if one of them knew why."""

    group: int
    workers: list[int]
    failure: Failure | None = None


@dataclass(frozen=True)
class WorkersEnding:
    """The launcher is about to end the workers, and asks again until it gets a verdict."""

    group: int


Request: TypeAlias = Join | Heartbeat | Idle | WorkersStarted | WorkersFailed | WorkersEnding
Listener: TypeAlias = Join | Agent  # who is told of each change without asking


@dataclass(frozen=True)
class Assignment:
    """The rank that an agent is to start."""

    rank: int
    size: int
    local_rank: int
    local_size: int


@dataclass(frozen=True)
class Verdict:
    """The attempt, or the group, is over. With neither field set, the launch has ended well."""

    retry: bool = False  # others are to go on
    failure: Failure | None = None


@dataclass(frozen=True)
class Reply:
    attempt: int
    stop: StopReason | None = None
    # The values of each gather that has ended, or None for one that never can.
    gathered: dict[str, list[Any] | None] = field(default_factory=dict)
    verdict: Verdict | None = None
    assignment: Assignment | None = None
    vanished: list[Agent] = field(default_factory=list)  # whose hosts may no longer answer
    rescuing: bool = False  # the attempt has failed, and the ranks are to make their offers
    rescuer: int | None = None  # the rank that is to save, and the only one that may write
    allowed_step: int = 0  # for rank 0 of a steered run: the last evaluation that it may pass
    is_news: bool = False  # it answers no request


_TYPE = "__type__"
_CLASSES = {
    kind.__name__: kind
    for kind in (
        *typing.get_args(Request),
        *typing.get_args(Report),
        *typing.get_args(Event),
        *(Agent, Assignment, Placement, Post, Reply, StopReason, Verdict),
    )
}


def encode(message: Request | Reply) -> bytes:
    """Returns the message as one line."""
    return _ENCODER.encode(message).encode() + b"\n"


def decode(line: bytes) -> object:
    """Is the inverse of `encode`, with lists for tuples. Raises ValueError for anything else."""
    try:
        return _DECODER.decode(line.decode())
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"not a message: {error!r}") from None


def _to_object(value: Any) -> dict[str, object]:
    fields = {"value": value.value} if isinstance(value, StopReason) else vars(value)
    return {_TYPE: type(value).__name__} | fields


def _from_object(fields: dict[str, Any]) -> object:
    return _CLASSES[fields.pop(_TYPE)](**fields) if isinstance(fields.get(_TYPE), str) else fields


_ENCODER = json.JSONEncoder(default=_to_object, separators=(",", ":"))
_DECODER = json.JSONDecoder(object_hook=_from_object)
