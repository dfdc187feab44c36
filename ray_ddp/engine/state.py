"""All state of a run, as named parts."""

import copy
import enum
import pickle
import re
from dataclasses import dataclass, field

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ray_ddp.checkpoint.formats.v1 import States
from ray_ddp.checkpoint.manifest import from_bytes, to_bytes
from ray_ddp.distributed.communicator import Communicator
from ray_ddp.engine.metrics import Sums
from ray_ddp.errors import InputError
from ray_ddp.events import Notice
from ray_ddp.hooks import StateDict, Stateful


@dataclass
class Progress:
    """Where a run stands."""

    step: int = 0  # steps finished
    total_steps: int = 0  # that the schedule spans
    evaluated_step: int = 0
    scores: dict[str, float] = field(default_factory=dict)  # of that evaluation
    since_log: Sums = field(default_factory=dict)
    since_epoch: Sums = field(default_factory=dict)  # since the last regular evaluation
    stopped_under: int = 0  # the last step that was planned when a user's callback ended the run

    def state_dict(self) -> StateDict:
        return {
            "step": self.step,
            "horizon": self.total_steps,
            "evaluated_step": self.evaluated_step,
            "scores": self.scores,
            "since_log": self.since_log,
            "since_epoch": self.since_epoch,
            "stopped_under": self.stopped_under,
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.step = state["step"]
        self.total_steps = max(self.total_steps, state["horizon"])
        self.evaluated_step = state["evaluated_step"]
        self.scores = state["scores"]
        self.since_log = state["since_log"]
        self.since_epoch = state["since_epoch"]
        self.stopped_under = state.get("stopped_under", 0)


class NextRow(dict[str, float]):
    """Values that wait to be logged. A stop may come between a step and its row's scores."""

    def state_dict(self) -> StateDict:
        return dict(self)

    def load_state_dict(self, state: StateDict) -> None:
        self.update(state)


class Ranks(enum.Enum):
    """Whose state of a part is kept, and what becomes of it on another number of workers."""

    FIRST = enum.auto()  # it is the same on all ranks
    EACH_OR_NONE = enum.auto()
    EACH_OR_FIRST = enum.auto()


class TrainState:
    """What a checkpoint holds. Every rank adds the same parts and makes the same calls."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._parts: dict[str, Stateful] = {}
        self._per_rank: dict[str, Ranks] = {}

    def add(self, name: str, part: Stateful, ranks: Ranks = Ranks.FIRST) -> None:
        """Adds a part under the name by which it is stored. Parts are restored in this order."""
        if name in self._parts:
            raise ValueError(f"the state already has a part named {name!r}")
        self._parts[name] = part
        if ranks is not Ranks.FIRST:
            self._per_rank[name] = ranks

    def snapshot(self, only: str | None = None) -> States:
        """Returns, on rank 0, a copy on the CPU of each part's state that is not empty."""
        states: States = {}
        for name in [only] if only else self._parts:
            state = self._parts[name].state_dict()
            if name in self._per_rank:
                if any(each := self._communicator.gather(copy_to_cpu(state))):
                    states[name] = each
            elif state and self._communicator.rank == 0:
                states[name] = copy_to_cpu(state)
        return states if self._communicator.rank == 0 else {}

    def restore(self, states: States) -> None:
        """Loads rank 0's `states` on every rank. A part that they lack stays as it is."""
        communicator = self._communicator
        for name, part in self._parts.items():
            stored = states.get(name)
            if name not in self._per_rank:
                state = communicator.broadcast(stored)
            else:
                if stored and len(stored) != communicator.size:
                    if self._per_rank[name] is Ranks.EACH_OR_FIRST:
                        stored = stored[:1] * communicator.size
                    else:
                        note = f"Note: on other workers, {name} starts afresh."
                        communicator.monitor.emit(Notice(note))
                        stored = None
                state = communicator.scatter(stored or [None] * communicator.size)
            if state:
                part.load_state_dict(state)

    def check(self) -> None:
        """Raises InputError if a part's state could be saved but not loaded again."""
        for name, part in self._parts.items():
            state = part.state_dict()
            # Tensors always load, and may be large.
            stand_ins = {id(leaf): None for leaf in tree_leaves(state) if isinstance(leaf, Tensor)}
            try:
                from_bytes(to_bytes(copy.deepcopy(state, stand_ins)))
            except (pickle.PickleError, TypeError, AttributeError) as error:
                found = re.search(r"GLOBAL (\S+)", str(error))
                held = f"a {found[1]}" if found else f"an object ({error})"
                raise InputError(
                    f"the state of {name} holds {held}, which a checkpoint cannot. Keep it to "
                    "tensors, arrays, numbers and text, in plain lists and dicts."
                ) from None


def copy_to_cpu(state: StateDict) -> StateDict:
    """Copies all that training could change. A tensor that appears twice stays one tensor."""
    tensors = {id(leaf): leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)}
    copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
    return copy.deepcopy(state, copies)
