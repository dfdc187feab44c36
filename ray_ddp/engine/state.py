"""All state of a run, as named parts."""

import contextlib
import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ray_ddp.callback import StateDict, Stateful
from ray_ddp.checkpoint import fork
from ray_ddp.checkpoint.fork import Hyperparameters
from ray_ddp.checkpoint.formats import v3
from ray_ddp.checkpoint.formats.v1 import States
from ray_ddp.checkpoint.partial import (
    LazyTensor,
    ShareSource,
    fetched,
    lazy_tensors_in,
    readable,
    replaced,
)
from ray_ddp.checkpoint.serialization import check_loadable, copy_to_cpu, detached, tensors_in
from ray_ddp.engine.metrics import Sums
from ray_ddp.errors import InputError
from ray_ddp.events import Notice
from ray_ddp.parallel.dtensors import is_dtensor
from ray_ddp.parallel.world import World

SENT_ALONE_BYTES = 1 << 16  # a tensor that is larger is not pickled on its way to the other ranks


@dataclass
class Progress:
    """Where a run stands."""

    step: int = 0  # steps finished
    total_steps: int = 0  # that the schedule spans
    first_total_steps: int = 0  # that it spanned when the run began
    evaluated_step: int = 0
    scores: dict[str, float] = field(default_factory=dict)  # of that evaluation
    since_log: Sums = field(default_factory=dict)
    since_epoch: Sums = field(default_factory=dict)  # since the last regular evaluation
    stopped_under: int = 0  # the last step that was planned when a user's callback ended the run
    epoch_ends: list[int] = field(default_factory=list)  # of a stream; the cadence shares the list
    resizes: list[list[int]] = field(default_factory=list)  # of a map-style set; shared likewise
    is_prepared: bool = False  # whether `before_step` has been called for the next step

    def state_dict(self) -> StateDict:
        ends = [end for end in self.epoch_ends if end <= self.step]
        resizes = [each for each in self.resizes if each[0] < self.step]
        rare = {"epoch_ends": ends, "resizes": resizes, "is_prepared": self.is_prepared}
        return {name: value for name, value in rare.items() if value} | {
            "step": self.step,
            "horizon": self.total_steps,
            "first_horizon": self.first_total_steps or self.total_steps,
            "evaluated_step": self.evaluated_step,
            "scores": self.scores,
            "since_log": self.since_log,
            "since_epoch": self.since_epoch,
            "stopped_under": self.stopped_under,
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.step = state["step"]
        self.first_total_steps = state.get("first_horizon") or state["horizon"]
        self.evaluated_step = state["evaluated_step"]
        self.scores = state["scores"]
        self.since_log = state["since_log"]
        self.since_epoch = state["since_epoch"]
        self.stopped_under = state.get("stopped_under", 0)
        self.epoch_ends[:] = state.get("epoch_ends", [])
        self.resizes[:] = state.get("resizes", [])
        self.is_prepared = state.get("is_prepared", False)


class NextRow(dict[str, float]):
    """Values that wait to be logged. A stop may come between a step and its row's scores."""

    def state_dict(self) -> StateDict:
        return dict(self)

    def load_state_dict(self, state: StateDict) -> None:
        self.update(state)


class Ranks(enum.Enum):
    """Whose state of a part is kept, and what becomes of it on another number of workers."""

    FIRST = enum.auto()  # it is the same on all ranks
    SPLIT = enum.auto()  # it may give `LocalShard`s, and fetches its tensors when it is loaded
    EACH_OR_NONE = enum.auto()  # each rank's own, which starts afresh on other workers


class TrainState:
    """What a checkpoint holds. Every rank adds the same parts and makes the same calls."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._parts: dict[str, Stateful] = {}
        self._per_rank: set[str] = set()
        self._split: set[str] = set()

    def add(self, name: str, part: Stateful, ranks: Ranks = Ranks.FIRST) -> None:
        """Adds a part under the name by which it is stored. Parts are restored in this order."""
        if name in self._parts:
            raise ValueError(f"the state already has a part named {name!r}")
        self._parts[name] = part
        if ranks is Ranks.SPLIT:
            self._split.add(name)
        elif ranks is not Ranks.FIRST:
            self._per_rank.add(name)

    def snapshot(
        self, only: str | None = None, live: bool = False, everywhere: bool = False
    ) -> States:
        """Returns, on rank 0, a copy on the CPU of each part's state that is not empty.

        With `live` the tensors are not copied, and hold this state only until training goes on.
        With `everywhere` the other ranks get their own state of the `SPLIT` parts.
        """
        states: States = {}
        for name in [only] if only else self._parts:
            state = self._parts[name].state_dict()
            if everywhere:
                _refuse_split_tensors(name, state)
            if name in self._per_rank:
                if any(each := self._world.gather(copy_to_cpu(state))):
                    states[name] = each
            elif state and (self._world.rank == 0 or (everywhere and name in self._split)):
                states[name] = detached(state) if live else copy_to_cpu(state)
        return states if self._world.rank == 0 or everywhere else {}

    def restore(self, states: States, shares: ShareSource | None = None) -> None:
        """Moves rank 0's `states` into every rank. A part that they lack stays as it is.

        Each rank reads from `shares` what it needs of any `StoredTensor`.
        """
        world = self._world
        for name, part in self._parts.items():
            stored = states.pop(name, None)
            if name not in self._per_rank:
                state = self._broadcast(stored)
                if name not in self._split:
                    state = fetched(state)
                elif shares:
                    state = readable(state, shares)
            else:
                stored = fetched(stored)
                if stored and len(stored) != world.size:
                    world.monitor.emit(Notice(f"Note: on other workers, {name} starts afresh."))
                    stored = None
                state = world.scatter(stored or [None] * world.size)
            if state:
                part.load_state_dict(state)

    def hyperparameters(self) -> Hyperparameters:
        """Returns what a fork needs to know of this run. Call it before `restore`."""
        states: States = {}
        for name in (name for name in self._parts if name.startswith(fork.PARTS)):
            with contextlib.suppress(Exception):  # a user's object may have none before a step
                states[name] = self._parts[name].state_dict()
        return fork.hyperparameters_in(states)

    def check(self) -> None:
        """Raises InputError if a part's state could be saved but not loaded again."""
        for name, part in self._parts.items():
            _refuse_split_tensors(name, state := part.state_dict())
            check_loadable(name, v3.split(state)[0] if name in self._split else state)

    def _broadcast(self, state: StateDict | None) -> StateDict | None:
        """Returns rank 0's state, whose large tensors each rank receives when it fetches them."""
        world = self._world
        if world.size == 1:
            return state
        large: list[Tensor | LazyTensor] = [
            *filter(_is_large, tensors_in(state)),
            *lazy_tensors_in(state),
        ]
        likes = [each.like if isinstance(each, LazyTensor) else each for each in large]
        shapes = [torch.empty_like(like, device="meta") for like in likes]
        outline = replaced(state, dict(zip(map(id, large), shapes, strict=True)))
        outline, shapes = world.broadcast((outline, shapes))
        own: Sequence[Tensor | LazyTensor | None] = large or [None] * len(shapes)
        incoming = {
            id(shape): LazyTensor.of_whole(shape, functools.partial(self._receive, shape, each))
            for shape, each in zip(shapes, own, strict=True)
        }
        return replaced(outline, dict(incoming))

    def _receive(self, shape: Tensor, own: Tensor | LazyTensor | None) -> Tensor:
        tensor = torch.empty_like(shape, device="cpu") if own is None else fetched(own)
        assert isinstance(tensor, Tensor)
        sent = tensor.to(self._world.device)  # the user's process group may be NCCL alone
        self._world.broadcast_tensors([sent])
        return tensor.copy_(sent)


def _refuse_split_tensors(name: str, state: object) -> None:
    if any(map(is_dtensor, tensors_in(state))):
        raise InputError(
            f"the state of {name} holds a weight that --shard full has split. Keep a clone that "
            "one of its hooks has made, or use --shard optimizer."
        )


def _is_large(value: Tensor) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
        return False
    return value.nbytes > SENT_ALONE_BYTES
