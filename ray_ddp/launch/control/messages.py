"""What ranks and launchers tell the coordinator, what it answers, and their form as JSON.

An attempt is one set of ranks, from their start until they end. Each message names its attempt,
so that a rank left over from an earlier one has no effect.
"""

import dataclasses
import json
import math
import typing
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ray_ddp.errors import (
    DataUnavailable,
    Diverged,
    InputError,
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
        TrainingError,
        Diverged,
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

    @classmethod
    def of(cls, error: RayDDPError) -> "Failure":
        kind = next(base for base in type(error).__mro__ if base in ERRORS.values())
        return cls(kind.__name__, str(error), error.exit_code)

    def to_error(self) -> RayDDPError:
        error = ERRORS[self.kind](self.text)
        error.exit_code = self.exit_code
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
    """A rank's first message. `node` and `stderr` say where to look should it crash."""

    attempt: int
    rank: int
    host: str
    pid: int
    node: str = ""
    stderr: str = ""


@dataclass(frozen=True)
class Post:
    """A rank's part of an all-gather through the coordinator."""

    name: str
    value: Any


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
    offer: int | None = None  # the finished step that it could save
    saved: bool | None = None  # how its rescue ended


@dataclass(frozen=True)
class WorkersStarted:
    """The launcher has `size` new workers. The reply has their attempt's number."""

    size: int


@dataclass(frozen=True)
class WorkersFailed:
    """The launcher saw these ranks fail. `failure` is set if one of them knew why."""

    attempt: int
    ranks: list[int]
    failure: Failure | None = None


@dataclass(frozen=True)
class WorkersEnding:
    """The launcher is about to end the workers, and asks again until it gets a verdict."""

    attempt: int


Request: TypeAlias = Join | Heartbeat | WorkersStarted | WorkersFailed | WorkersEnding


@dataclass(frozen=True)
class Verdict:
    """The attempt is over. With neither field set, the launch has ended well."""

    retry: bool = False  # new workers are to go on
    failure: Failure | None = None


@dataclass(frozen=True)
class Reply:
    attempt: int
    stop: StopReason | None = None
    gathered: list[Any] | None = None  # every rank's value, once all have posted
    verdict: Verdict | None = None
    vanished: list[Join] = field(default_factory=list)  # ranks whose hosts no longer answer
    rescuing: bool = False  # the attempt has failed, and the ranks are to make their offers
    rescuer: int | None = None  # the rank that is to save, and the only one that may write


_TYPE = "__type__"
_CLASSES = {
    kind.__name__: kind
    for kind in (
        *typing.get_args(Request),
        *typing.get_args(Report),
        *typing.get_args(Event),
        *(Placement, Post, Reply, StopReason, Verdict),
    )
}


def encode(message: Request | Reply) -> bytes:
    """Returns the message as one line."""
    return json.dumps(message, default=_to_object).encode() + b"\n"


def decode(line: bytes) -> object:
    """Is the inverse of `encode`, with lists for tuples. Raises ValueError for anything else."""
    try:
        return json.loads(line, object_hook=_from_object)
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"not a message: {error!r}") from None


def _to_object(value: Any) -> dict[str, object]:
    names = (
        ["value"] if isinstance(value, StopReason) else [f.name for f in dataclasses.fields(value)]
    )
    return {_TYPE: type(value).__name__} | {name: getattr(value, name) for name in names}


def _from_object(fields: dict[str, Any]) -> object:
    return _CLASSES[fields.pop(_TYPE)](**fields) if isinstance(fields.get(_TYPE), str) else fields
