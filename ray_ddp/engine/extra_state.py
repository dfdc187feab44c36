"""All that has changed among the objects that a recipe holds, as a part of the state."""

import contextlib
import inspect
import types
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from ray_ddp.callback import Callback, StateDict
from ray_ddp.engine.tracking.decoding import Decoder, Missing
from ray_ddp.engine.tracking.encoding import Encoder, Unsaveable
from ray_ddp.engine.tracking.graph import SCALARS, Graph, is_table, names_in_state_dict, shown
from ray_ddp.engine.tracking.initial import CLOCKS, InitialNumbers
from ray_ddp.engine.tracking.nodes import (
    ABSENT,
    Content,
    Delegate,
    Node,
    Opaque,
    Path,
    Table,
    Variables,
)
from ray_ddp.engine.tracking.undo import Watch
from ray_ddp.engine.tracking.usage import usage_in
from ray_ddp.utils.reachable import is_users_class

MAX_KEYS = 100


class ExtraState:
    """The values, tensors and generators that no other part holds. They are alike on all ranks.

    Build it before the state is restored, and call the callbacks' `on_start` within `starting`.
    `Graph` explains the arguments.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        sets: Sequence[object],
        saved: Sequence[object],
        device: torch.device,
        running: Sequence[types.CodeType] = (),
    ) -> None:
        self.graph, self._device = Graph(roots, sets, saved, running), device
        self.watch, self.initial = Watch(self.graph), InitialNumbers(self.graph)
        self.overwritten = ""  # a new initial value that the checkpoint has replaced
        self.lost: dict[str, str] = {}  # what the last `state_dict` could not hold, and why
        self.missing: list[str] = []  # what the checkpoint could not give back
        self._started: dict[int, Content] = {}
        self._held: list[Node] = []  # so that the ids of `_started` stay taken
        self._clocks = _Times()
        self._stored: StateDict | None = None
        self._restored: set[tuple[Node, object]] = set()
        callbacks = [each for each in roots.values() if isinstance(each, Callback)]
        saving = [each for each in callbacks if names_in_state_dict(each)]
        starts = usage_in(inspect.unwrap(type(each).on_start) for each in saving)
        self._handled = starts.written.union(*map(names_in_state_dict, saving)) - {"model"}
        self._saving = set(map(id, saving))

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Notes what the block makes, and afterwards gives that its restored values."""
        began = [clock() for clock in CLOCKS]
        with self.initial.including():
            yield
        self._clocks.spans = [(at, clock()) for at, clock in zip(began, CLOCKS, strict=True)]
        self.watch.refresh()
        self._held = [*self.watch.own, *self.watch.later.values()]
        self._started = {
            id(node.value): node.take() if isinstance(node, Table) else None for node in self._held
        }
        if stored := self._stored:
            self.overwritten = self.initial.overwritten_by(stored.get("derived", []))
            self._stored, self.missing = None, self._load(stored, has_started=True)
            self.missing += [shown(path) for path in stored["lost"] if not self._is_handled(path)]
            self.watch.refresh()

    def state_dict(self) -> StateDict:
        state = self.encode(Encoder(self.graph, self._started, self._clocks))
        return state and state | {"derived": self.initial.derived({})}

    def encode(self, encoder: Encoder) -> StateDict:
        """Is `state_dict`, with an encoder that may hold other values too."""
        self.watch.refresh()
        changes: list[StateDict] = []
        lost: dict[Path, str] = {}
        for node in self.watch.own:
            if isinstance(node, Table) and node.has_changed and not self._is_saved_whole(node):
                changes += self._variables(node, encoder, lost)
            elif node.has_changed or isinstance(node, Delegate):
                try:
                    holes, content = encoder.holes, encoder.content(node)
                except Unsaveable as error:
                    if not self._is_harmless(self.graph.find(node.path[:-1]), node.path, error):
                        lost[node.path] = str(error)
                else:
                    late = holes != encoder.holes
                    changes.append({"path": node.path, "content": content, "late": late})
        for key, node in self.watch.later.items():  # which `on_start` would make as at first
            is_hidden = isinstance(node, Opaque) or isinstance(node.value, types.CellType)
            is_lost = is_hidden and node.has_changed and key in self._started
            if is_lost and not self._is_handled(node.path):
                lost[node.path] = "an iterator or a closure"
        self.lost = {shown(path): why for path, why in lost.items()}
        if not (changes or lost):
            return {}
        return {"changes": changes, "objects": encoder.objects, "lost": list(lost)}

    def load_state_dict(self, state: StateDict) -> None:
        self._stored = state
        self._load(state, has_started=False)

    def _is_saved_whole(self, node: Table) -> bool:
        """Tells a dict that is long or in another order, whose keys are not saved one by one."""
        if isinstance(node, Variables) or not isinstance(node.value, dict):
            return False
        keys = list(map(id, node.value))
        is_in_order = keys[: len(node.first)] == list(map(id, node.first))
        return len(keys) > MAX_KEYS or not is_in_order or (node, ABSENT) in self._restored

    def _variables(self, node: Table, encoder: Encoder, lost: dict[Path, str]) -> list[StateDict]:
        """Returns a change for each variable of the table that differs from its first value."""
        now, first, changes, has_cache = node.take(), node.first, [], False
        for key in (*(key for key in first if key not in now), *now):
            value, before = now.get(key, ABSENT), first.get(key, ABSENT)
            if _is_same(value, before) and (node, key) not in self._restored:
                continue
            if not self.graph.is_state(node, key, value):
                continue
            path, holes = (*node.path, str(key)), encoder.holes
            try:
                change = {"path": node.path, "key": encoder.variable(None, key)}
                change |= {} if value is ABSENT else {"value": encoder.variable(key, value)}
            except Unsaveable as error:
                is_activation = isinstance(value, Tensor) and value.grad_fn is not None
                if not (is_activation or self._is_harmless(node, path, error)):
                    lost[path] = str(error)
                has_cache = True
                continue
            late = holes != encoder.holes
            has_cache |= late and (self._started.get(id(node.value)) or {}).get(key) is not value
            per_launch = encoder.is_per_launch(node, key, value)
            changes.append(change | {"late": late, "per_launch": per_launch})
        if has_cache:  # a flag or a private value may describe what is left out
            changes = [each for each in changes if not _may_describe_cache(each)]
        return changes

    def _is_harmless(self, holder: Node | None, path: Path, error: Unsaveable) -> bool:
        """Tells whether what cannot be saved is a cache, or is left to a callback's state."""
        if "cache" in path[-1].lower() or self._is_handled(path):
            return True
        if holder is None or id(holder.value) in self._saving:
            return holder is not None and not error.is_large
        if is_table(error.value):  # a log, unless samples come from it
            return not self.graph.is_read_by_data(holder.value)
        kind = type(holder.value)
        is_users = (
            isinstance(holder, Variables) or is_users_class(kind) or kind.__module__ == "types"
        )
        is_users |= isinstance(holder.value, dict | list) and not _is_private(path[-2:][0])
        if error.is_large or (callable(error.value) and is_users):
            return False
        return _is_private(path[-1]) or not (is_users or isinstance(holder.value, nn.Module))

    def _is_handled(self, path: Sequence[str]) -> bool:
        return not self._handled.isdisjoint(shown(tuple(path)).split("."))

    def _load(self, state: StateDict, has_started: bool) -> list[str]:
        decoder = Decoder(self.graph, state["objects"], self._device, has_started)
        return self.decode(state, decoder, has_started)

    def decode(self, state: StateDict, decoder: Decoder, has_started: bool) -> list[str]:
        """Gives the objects their stored values. Returns the names of what it could not restore."""
        missing = []
        for change in state["changes"]:
            path = tuple(change["path"])
            if path[0] not in self.graph.root.edges or (change.get("late") and not has_started):
                continue
            try:
                self._apply(self.graph.find(path), change, decoder, has_started)
            except Missing:
                missing.append(shown((*path, str(change.get("key", "__")))))
        return missing

    def _apply(
        self, node: Node | None, change: StateDict, decoder: Decoder, has_started: bool
    ) -> None:
        if node is None or not (isinstance(node, Table) or "content" in change):
            raise Missing
        node.has_changed = True
        if "content" in change:
            self._restored.add((node, ABSENT))
            # An object's load_state_dict may need what `on_start` makes.
            with contextlib.suppress(*() if has_started else (AttributeError,)):
                decoder.content(node, change["content"])
        elif (
            isinstance(node, Table)
            and (key := decoder.variable(change["key"], ABSENT)) is not ABSENT
        ):
            self._restored.add((node, key))
            if "value" not in change:
                node.set(key, ABSENT)
            elif not (has_started and change.get("per_launch")):
                node.set(key, decoder.variable(change["value"], node.get(key)))


class _Times:
    """The readings that the clocks gave during `on_start`."""

    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []

    def __contains__(self, value: object) -> bool:
        return isinstance(value, float) and any(low <= value <= high for low, high in self.spans)


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in SCALARS and one == other)


def _is_private(name: object) -> bool:
    return isinstance(name, str) and name.startswith("_") and name != "_modules"


def _may_describe_cache(change: StateDict) -> bool:
    is_scalar = type(change.get("value")) in SCALARS
    return is_scalar and (_is_private(change["key"]) or type(change.get("value")) is bool)
