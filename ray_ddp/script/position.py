"""Where a script stands in its loops, and how a resume gets back there.

A resume runs the script from its top. Loops that were finished give nothing, and the code between
the loops that were open runs again, with the variables and generators that it had. Once the script
arrives, all state is restored.
"""

import collections
import contextlib
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint.serialization import copy_to_cpu
from ray_ddp.data.streams.digest import Digest
from ray_ddp.engine.tracking.initial import refuse_overwritten
from ray_ddp.errors import InputError, refuse_inexact
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.script import frames
from ray_ddp.script.bytecode import flow_of
from ray_ddp.script.files import without_effect
from ray_ddp.script.generators import Generators
from ray_ddp.script.records import Records
from ray_ddp.script.registry import Registry
from ray_ddp.script.scattered import gathered
from ray_ddp.script.shared_loader import start_loaders, started_loaders
from ray_ddp.script.sources import Key, Source, describe_data, is_bar, is_same_data
from ray_ddp.script.variables import STATE, Contents, Entry, Values, Variables
from ray_ddp.utils.wording import some_of

PART, NOW = "position", "now"
FIX = (
    "Keep only its tensors and numbers, or give ray_ddp.start an object whose state_dict holds it. "
    "For an iterator, write `for ... in run.batches(loader)` in place of next()."
)
ELSEWHERE = "Undo the change, or choose another --name (--init-from carries the weights over)."


class Kind(enum.StrEnum):
    SCRIPT = enum.auto()  # which holds the outermost loops
    EPOCHS = enum.auto()
    STEPS = enum.auto()
    BATCHES = enum.auto()


class Mark(NamedTuple):
    """What a stretch of code between two loops begins with."""

    generators: StateDict
    variables: Values
    weights: StateDict | None = None  # if that code may make data with the model


@dataclass(eq=False)
class Loop:
    """A loop that is open."""

    kind: Kind
    name: str = ""  # which tells it from the others in the same item of the outer loop
    source: Source = field(default_factory=lambda: Source(()))
    consumers: Sequence[FrameType] = ()  # as `frames.consumers` gave them
    head: int = 0  # the offset at which the last of those takes an item
    entry: Entry = field(default_factory=lambda: Entry.of({}))
    opening: StateDict = field(default_factory=dict)  # the generators and the source, at the entry
    key: Key = ()
    held: Contents = ()  # by the source, at the entry
    hooks: set[int] | None = None  # at the entry; None once an epoch has begun with others
    index: int = 0  # items finished
    trains: bool = False  # whether its items count
    is_saveable: bool = True
    counts: bool = False  # whether an `enumerate` is around it
    # Of the item under way, and the loops in that:
    seen: collections.Counter[str] = field(default_factory=collections.Counter)
    finished: list[str] = field(default_factory=list)  # those that trained
    start: Mark | None = None
    latest: Mark | None = None  # after the last of those

    def name_for(self, description: str) -> str:
        self.seen[description] += 1
        return f"{description} #{self.seen[description]}"

    def is_running(self, stack: Sequence[FrameType]) -> bool:
        """Is false once a `break` has left it, though a variable still holds its iterator."""
        frame = self.consumers[-1]
        flow = flow_of(frame.f_code)
        return (
            frame in stack and flow.is_loop(self.head) and flow.is_within(self.head, frame.f_lasti)
        )


class Position:
    """The open loops. As a part of the state it also has the variables and generators."""

    def __init__(
        self,
        registry: Registry,
        records: Records,
        world: World,
        state: StateDict,
        package: str,
        allow_inexact: bool,
    ) -> None:
        self._registry, self._records, self._world = registry, records, world
        self._state, self._package, self._allow_inexact = state, package, allow_inexact
        self.loops, self.generators = [Loop(Kind.SCRIPT)], Generators(world.device)
        self._variables: Variables | None = None
        self._stored: StateDict | None = None  # until the script has arrived
        self._sets: dict[str, Values] = {}
        self._muted = contextlib.ExitStack()
        self._is_muted = False
        self.has_ended = False  # by `run.stop`

    @property
    def has_arrived(self) -> bool:
        return self._stored is None

    @property
    def variables(self) -> Variables:
        assert self._variables
        return self._variables

    def users_frames(self) -> list[FrameType]:
        return list(frames.users_frames(self._package))

    def live(self) -> dict[str, Batch]:
        """Returns the variables that the script may yet read. A loop stands for its loader."""
        found = frames.live_variables(self.users_frames())
        return {name: getattr(v, "wrapped", v) if _is_ours(v) else v for name, v in found.items()}

    def mark(self) -> Mark:
        return Mark(self.generators.state_dict(), self.live())

    def meet_first_loop(self, items: object) -> None:
        """Notes the script's objects, unless it has. A resume gives them their saved values."""
        if self._variables:
            return
        world, running = self._world, [frame.f_code for frame in self.users_frames()]
        first = self.live()
        first |= {} if any(each is items for each in first.values()) else {"the loader": items}
        given = running, self._registry, world.device, self._records.hyperparameters
        variables = Variables(first | {STATE: self._state}, *given)
        self._variables, self.generators.own = variables, variables.generators
        for rank, data in enumerate(world.all_gather(variables.data)):
            if names := variables.other_data(data):
                raise InputError(
                    f"{some_of(names)} has other data on rank {rank} than on rank {world.rank}. "
                    "Put the same files on every host, and let no order follow a set or the rank."
                )
        if self._stored:
            if names := variables.changed_data(self._stored["variables"]):
                raise InputError(
                    f"{some_of(names)} has other data or batches than when the run was saved. "
                    f"{ELSEWHERE} Data that the model makes must be made before ray_ddp.start."
                )
            if self._records.is_forking:
                overwritten = world.broadcast(variables.overwritten_by(self._stored["variables"]))
                refuse_overwritten(self._allow_inexact, overwritten)
            self._sets = variables.decode(self._stored["variables"], {})[0]

    def skips(self, loop: Loop) -> bool:
        """Tells whether a loop that is about to open was finished when the run was saved."""
        outer, depth = self.loops[-1], len(self.loops) - 1
        level = self._level(depth)
        if not (level and loop.name in level["finished"]):
            return False
        if not self._is_muted:
            self._is_muted = True
            self._muted.enter_context(without_effect())
        outer.finished.append(loop.name)
        outer.latest = self._go_to(level["latest"], f"latest {depth}")._replace(
            weights=level["weights"]
        )
        if level["weights"]:
            self._registry.trained.model.load_state_dict(level["weights"])
        return True

    def open(self, loop: Loop, key: Key) -> Iterator[Batch]:
        """Opens the loop, and returns its items from where the run stood."""
        self.loops.append(loop)
        loop.entry, loop.hooks, source = Entry.of(self.live()), self._registry.hooks(), loop.source
        if (level := self._level(len(self.loops) - 1)) is None:
            loop.opening = {
                "generators": self.generators.state_dict(),
                "source": source.state_dict(),
            }
            loop.key, loop.held = key, self.variables.contents(source.deciders())
            self._keep_weights_for(loop)
            return source.open(0, key)
        assert self._stored
        loop.index, loop.opening, loop.key = level["index"], level["opening"], tuple(level["key"])
        loop.trains, is_last = True, level is self._stored["loops"][-1]
        if level["counts"]:
            counters = (w for w in frames.wrappers_of(loop.consumers) if type(w) is enumerate)
            for counter, count in zip(counters, level["counts"], strict=False):
                frames.set_count(counter, count - (not is_last))
        return self._arrive(loop, level) if is_last else source.open(loop.index, loop.key)

    def begin_epoch(self, loop: Loop) -> None:
        loop.seen.clear()
        loop.finished, loop.latest, depth = [], None, len(self.loops) - 1
        if loop.hooks != self._registry.hooks():
            loop.hooks = None
        level = self._level(depth)
        loop.start = self._go_to(level["start"], f"start {depth}") if level else self.mark()

    def close(self, loop: Loop) -> None:
        self.loops.remove(loop)
        if loop.trains:
            outer, mark = self.loops[-1], self.mark()
            outer.finished.append(loop.name)
            earlier = outer.latest.variables if outer.latest else {}
            outer.latest = mark._replace(variables={**earlier, **mark.variables})

    def require_arrival(self) -> None:
        """Raises InputError if the script has gone past the saved step's place."""
        self._muted.close()
        if self._stored:
            place = " in ".join(level["name"] for level in self._stored["loops"][:0:-1])
            raise InputError(
                f"the script has not come back to where step {self._records.progress.step:,} was "
                f"saved ({place}), so its loops have changed. {ELSEWHERE}"
            )

    def refuse_loss(self) -> None:
        """Raises InputError if the last `state_dict` has left something out. It is a collective."""
        has_hooks = [each.hooks for each in self.loops[1:]].count(None) == 0
        has_hooks = has_hooks and self.loops[-1].hooks == self._registry.hooks()
        lost, has_hooks = self._world.all_gather_small((self.variables.lost, has_hooks))[0]
        if not has_hooks:
            refuse_inexact(
                self._allow_inexact,
                "the loop has added or removed a hook, as pruning does too, and a resume would not "
                "do that again. Do it between two loops, or add the hook before the loop and let "
                "it go by a variable.",
            )
        if lost:
            name, why = next(iter(lost.items()))
            refuse_inexact(
                self._allow_inexact,
                f"{name} changes in the loop, and a checkpoint cannot hold it: it is {why}. {FIX}",
            )

    def state_dict(self) -> StateDict:
        """Call it between two items of the innermost loop."""
        last = self.loops[-1]
        now = {
            name: value if self.variables.was_there(value) else gathered(value)
            for name, value in self.live().items()
        }
        sets: dict[str, tuple[Values, Entry | None]] = {NOW: (now, last.entry)}
        for depth, loop in enumerate(self.loops[:-1]):
            if loop.start:
                sets[f"start {depth}"] = loop.start.variables, loop.entry
            if loop.latest:
                sets[f"latest {depth}"] = loop.latest.variables, None
        is_new = not self.variables.was_there(last.source.items)
        return {
            "loops": list(map(self._describe, self.loops)),
            "variables": self.variables.encode(sets),
            "held": self.variables.encode_earlier(last.held),
            "generators": self.generators.state_dict(),
            "data": describe_data(last.source.items) if is_new else None,
            "loaders": started_loaders(now),
            "last": tuple(last.source.last()),
            "epoch": self._records.epoch,
            "has_ended": self.has_ended,
            "bars": {name: each.n for name, each in now.items() if is_bar(each)},
            "row_is_due": self._records.row_is_due,
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._stored, self._records.epoch = state, state["epoch"]

    def _keep_weights_for(self, loop: Loop) -> None:
        """The model may have made the data of a later phase, as it does pseudo-labels."""
        script, held = self.loops[0], loop.entry.values.values()
        if len(self.loops) == 2 and script.latest and self.has_arrived and torch.is_grad_enabled():
            data: list[object] = [each for each in held if isinstance(each, DataLoader | Dataset)]
            data += [loop.source.items] if loop.kind is Kind.BATCHES else []
            if not all(map(self.variables.was_there, data)):
                weights = copy_to_cpu(self._registry.trained.model.state_dict())
                script.latest = script.latest._replace(weights=weights)

    def _describe(self, loop: Loop) -> StateDict:
        wrappers = frames.wrappers_of(loop.consumers) if loop.counts else ()
        return {
            "name": loop.name,
            "index": loop.index,
            "opening": loop.opening,
            "key": loop.key,
            "counts": [frames.count_of(each) for each in wrappers if type(each) is enumerate],
            "finished": loop.finished,
            "start": loop.start and loop.start.generators,
            "latest": loop.latest and loop.latest.generators,
            "weights": loop.latest and loop.latest.weights,
        }

    def _level(self, depth: int) -> StateDict | None:
        """Returns what was saved of the open loop at that depth, if it leads to the saved step."""
        levels = self._stored["loops"][: depth + 1] if self._stored else []
        is_on_the_way = [level["name"] for level in levels] == [each.name for each in self.loops]
        return levels[depth] if is_on_the_way else None

    def _go_to(self, generators: StateDict, title: str) -> Mark:
        self.generators.load_state_dict(generators)
        self._assign(self._sets[title])
        return Mark(generators, self._sets[title])

    def _assign(self, values: Values) -> None:
        now = self.live()
        changed = {n: value for n, value in values.items() if n not in now or now[n] is not value}
        frames.assign(self.users_frames(), changed)

    def _arrive(self, loop: Loop, level: StateDict) -> Iterator[Batch]:
        stored, source, step = self._stored, loop.source, self._records.progress.step
        assert stored
        self._muted.close()
        self._records.restore_again(without=(PART, STATE))
        self.variables.decode(stored["variables"], {})  # for the order, which may follow an object
        self.variables.decode_earlier(stored["held"])
        loop.held = self.variables.contents(source.deciders())
        source.load_state_dict(loop.opening["source"])
        self.generators.load_state_dict(loop.opening["generators"])
        with self._world.monitor.extend_timeout():
            items = source.open(loop.index, loop.key)
        is_same = stored["data"] is None or is_same_data(
            stored["data"], describe_data(source.items)
        )
        if not (is_same and source.last().matches(Digest(*stored["last"]))):
            refuse_inexact(
                self._allow_inexact,
                f"the loop at {frames.line_of(loop.consumers[-1])} gives other batches than it did "
                f"up to step {step:,}. {ELSEWHERE}",
            )
        start_loaders(self.live(), stored.get("loaders", {}))
        sets, missing = self.variables.decode(stored["variables"], self.live(), NOW)
        if missing := self._world.all_gather_small(missing)[0]:  # the state is rank 0's
            message = f"{some_of(missing)} had changed by step {step:,}, and cannot be restored."
            refuse_inexact(self._allow_inexact, f"{message} {FIX}")
        self._assign(sets[NOW])
        self.has_ended, live = stored["has_ended"], self.live()
        for name, count in stored["bars"].items():  # by which a script may tell where it is
            if is_bar(bar := live.get(name)):
                bar.update(count - bar.n)
        self.generators.load_state_dict(stored["generators"])
        self._stored, self._sets = None, {}
        self._records.epoch, self._records.row_is_due = stored["epoch"], stored["row_is_due"]
        return items


def _is_ours(value: object) -> bool:
    return type(value).__module__ == "ray_ddp.script.loops"
