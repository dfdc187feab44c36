"""Reads what `Encoder` wrote, into the objects that are in place where it can.

It imports nothing and calls no constructor of the user's. A new object is of a class that the
recipe already holds or names, or is a layer, an optimizer, a scheduler or a model's output.
"""

import collections
import dataclasses
import pathlib
import random
import sys
import types
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ray_ddp.callback import StateDict
from ray_ddp.engine.tracking.aliases import Aliases
from ray_ddp.engine.tracking.graph import Graph
from ray_ddp.engine.tracking.nodes import ABSENT, Array, Delegate, Draws, Items, Node, Table
from ray_ddp.recipe import Batch
from ray_ddp.utils.reachable import is_users_class

CONTAINERS = (
    list, dict, set, tuple, int, float, torch.Size, types.SimpleNamespace, collections.deque,
    collections.OrderedDict, collections.defaultdict, collections.Counter,
)  # fmt: skip
BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class Missing(Exception):
    """A value can be neither found nor made."""


def class_name(kind: type) -> str:
    """Leaves out a user's module, whose name depends on how the run was launched."""
    return f"{'' if is_users_class(kind) else kind.__module__}:{kind.__qualname__}"


def known_class(name: str, graph: Graph) -> type | None:
    """Returns the class of that name, if a checkpoint may make its instances."""
    if not graph.classes:
        found = (node.value for node in graph.nodes.values() if isinstance(node.value, type))
        plain = (kind for kind in found if kind.__new__ is object.__new__ or _is_record(kind))
        graph.classes = {class_name(kind): kind for kind in (*reversed(list(plain)), *CONTAINERS)}
    module, _, own = name.partition(":")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(own)
    is_torchs = isinstance(kind, type) and issubclass(kind, nn.Module | Optimizer | LRScheduler)
    return kind if is_torchs or _is_model_output(kind) else graph.classes.get(name)


def _is_model_output(kind: object) -> bool:
    """Tells a dict with named fields, as the models of transformers return."""
    is_dict = isinstance(kind, type) and issubclass(kind, collections.OrderedDict)
    return is_dict and dataclasses.is_dataclass(kind)


def _is_record(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


class Decoder:
    """Serves for one pass over a checkpoint. After `on_start`, it keeps that hook's own values."""

    def __init__(
        self,
        graph: Graph,
        objects: Sequence[StateDict],
        device: torch.device,
        has_started: bool,
        aliases: Aliases | None = None,
    ) -> None:
        self._aliases = aliases
        self._graph, self._objects, self._device = graph, objects, device
        self._has_started = has_started
        self._made: dict[int, object] = {}
        self._used: set[int] = set()
        self._waiting: collections.deque[tuple[Node, StateDict]] = collections.deque()

    def variable(self, encoded: Batch, present: object) -> object:
        """Returns the value, or ABSENT if it was left out. Raises Missing."""
        value = self._value(encoded, present)
        self._finish()
        return value

    def content(self, node: Node, stored: StateDict) -> None:
        """Gives a node other than a table its stored content. Raises Missing."""
        self._waiting.append((node, stored))
        self._finish()

    def _finish(self) -> None:
        states = []
        try:
            while self._waiting:
                node, stored = self._waiting.popleft()
                if isinstance(node, Delegate) and "state" in stored:
                    states.append((node, self._value(stored["state"], ABSENT)))
                else:
                    self._fill(node, stored)
        finally:
            self._waiting.clear()
        for node, state in reversed(states):  # which are whole only now
            node.put(state)

    def _value(self, encoded: Batch, present: object) -> Batch:
        match encoded:
            case ("left out",):
                return present
            case ("remade",) if present is not ABSENT:
                return present
            case ("bytes", text):
                return text.encode("latin-1")
            case ("range", *bounds):
                return range(*bounds)
            case ("path", text):
                return pathlib.Path(text) if isinstance(text, str) else present
            case ("dtype", name) if isinstance(found := vars(torch).get(name[6:]), torch.dtype):
                return found
            case ("found", path) if node := self._graph.find(path):
                return node.value
            case ("alias", *where) if self._aliases:
                try:
                    return self._aliases.find(*where)
                except LookupError:
                    raise Missing from None
            case ("tuple", items, name) if kind := known_class(name, self._graph):
                values: Batch = [None if v is ABSENT else v for v in self._values(items, present)]
                return torch.Size(values) if kind is torch.Size else tuple.__new__(kind, values)
            case ("new", place):
                if place not in self._made:
                    self._made[place] = self._object(self._objects[place], present)
                    self._used.add(id(self._made[place]))
                return self._made[place]
            case tuple():
                raise Missing
        return encoded

    def _values(self, encoded: Sequence[object], present: object) -> list[Batch]:
        held = list(present) if isinstance(present, list | tuple | collections.deque) else []
        held += [ABSENT] * (len(encoded) - len(held))
        return list(map(self._value, encoded, held))

    def _object(self, stored: StateDict, present: object) -> object:
        is_free = id(present) not in self._graph.nodes and id(present) not in self._used
        if "tensor" in stored or "array" in stored:
            return self._array(stored, present if is_free else None)
        if "draws" in stored:
            value = self._generator(stored["generator"])
            value = present if is_free and type(present) is type(value) else value
        elif is_free and class_name(type(present)) == stored["class"]:
            value = present
        elif "state" in stored or not (kind := known_class(stored["class"], self._graph)):
            raise Missing
        elif kind is collections.deque:
            value = collections.deque(maxlen=stored["maxlen"])
        else:
            base = collections.OrderedDict if _is_model_output(kind) else object
            value = kind() if kind in CONTAINERS else base.__new__(kind)
            if isinstance(value, nn.Module):
                nn.Module.__init__(value)
        node = self._graph.node_of(value)
        if "keys" in stored and isinstance(node, Delegate):
            node = Table(value, vars(value))
        self._waiting.append((node, stored))
        return value

    def _array(self, stored: StateDict, present: object) -> object:
        values = stored["tensor" if "tensor" in stored else "array"]
        is_alike = isinstance(present, Tensor | np.ndarray) and present.dtype == values.dtype
        node = self._graph.node_of(present) if is_alike else None
        if isinstance(node, Array) and node.value.shape == values.shape:
            node.put(values)
            return present
        if isinstance(values, np.ndarray):
            return values.copy()
        is_parameter, is_trained, is_cpu = stored["flags"]
        values = values.to("cpu" if is_cpu else self._device, copy=True)
        return (
            nn.Parameter(values, is_trained) if is_parameter else values.requires_grad_(is_trained)
        )

    def _generator(self, kind: str) -> object:
        if kind in BIT_GENERATORS:
            return np.random.Generator(getattr(np.random, kind)(0))
        if kind in ("torch", "device"):
            return torch.Generator("cpu" if kind == "torch" else self._device)
        return np.random.RandomState(0) if kind == "RandomState" else random.Random(0)

    def _fill(self, node: Node, stored: StateDict) -> None:
        if (
            isinstance(node, Array)
            and (values := stored.get("tensor", stored.get("array"))) is not None
        ):
            node.put(values)
        elif isinstance(node, Draws) and "draws" in stored:
            node.put(stored["draws"])
        elif isinstance(node, Items) and len(stored.get("order", ())) == len(node.first or ()) > 0:
            node.put([node.first[place] for place in stored["order"]])
        elif isinstance(node, Items) and "numbers" in stored:
            node.put(stored["numbers"].tolist())
        elif isinstance(node, Items) and "items" in stored:
            node.put([v for v in self._values(stored["items"], node.take()) if v is not ABSENT])
        elif isinstance(node, Table) and "keys" in stored:
            self._fill_table(node, stored)
        else:
            raise Missing

    def _fill_table(self, node: Table, stored: StateDict) -> None:
        present, content = node.take(), {}
        for key, encoded in zip(self._values(stored["keys"], None), stored["values"], strict=True):
            is_kept = self._has_started and key in present and key in stored.get("per_launch", ())
            held = present.get(key, ABSENT)
            if key is not ABSENT:
                content[key] = held if is_kept else self._value(encoded, held)
        for key, name in stored.get("empty", {}).items():
            if (kind := known_class(name, self._graph)) in CONTAINERS and kind:
                content[key] = present.get(key, kind())
        content = content if isinstance(node.value, dict) else present | content
        node.put({key: value for key, value in content.items() if value is not ABSENT})
        if isinstance(node.value, collections.defaultdict) and not node.value.default_factory:
            made = stored["factory"]
            is_class = isinstance(made, str)
            factory = known_class(made, self._graph) if is_class else self._value(made, None)
            node.value.default_factory = factory
        if isinstance(node.value, Optimizer) and "_optimizer_step_pre_hooks" not in node.table:
            Optimizer.__setstate__(node.value, {"defaults": node.value.defaults})
