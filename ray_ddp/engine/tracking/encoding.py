"""Writes changed variables as tensors and plain values.

A value is a scalar, or a tuple that begins with its kind. An object that was there at the start is
named by its path, and a newer one by its place in a list.
"""

from collections.abc import Callable, Container, Mapping
from pathlib import PurePath

import numpy as np
import torch
from torch import Tensor, nn

from ray_ddp.callback import StateDict
from ray_ddp.engine.tracking.aliases import Aliases
from ray_ddp.engine.tracking.decoding import CONTAINERS, class_name, known_class
from ray_ddp.engine.tracking.graph import MODULE_HOOKS, SCALARS, Graph, is_plain_array, is_tool
from ray_ddp.engine.tracking.nodes import Array, Content, Delegate, Draws, Items, Node, Table
from ray_ddp.utils.redaction import redactor, secrets_under

MAX_BYTES = 256 << 20  # of changed tensors, arrays and text, but for the weights of modules
MAX_VALUES = 200_000
MAX_DEPTH = 50  # of tuples within each other
LEFT_OUT = ("left out",)  # it is no state, and whatever a later launch has in its place stays
REMADE = ("remade",)  # it cannot be saved, but `on_start` makes it


class Unsaveable(Exception):
    """`is_large` tells a value beyond the limits from one of a kind that cannot be saved."""

    def __init__(self, text: str, is_large: bool = False, value: object = None) -> None:
        super().__init__(text)
        self.is_large, self.value = is_large, value


class Encoder:
    """Serves for one checkpoint. `started` has the content of each node after `on_start`."""

    def __init__(
        self,
        graph: Graph,
        started: Mapping[int, Content],
        clocks: Container[float],
        aliases: Aliases | None = None,
    ) -> None:
        self._aliases = aliases
        self._graph, self._started, self._clocks = graph, started, clocks
        self._redacted = redactor()
        self.objects: list[StateDict] = []
        self.holes = 0  # values that were left out
        self._nodes: list[Node] = []
        self._places: dict[int, int] = {}
        self._bytes = self._values = 0
        self._is_limited = True

    def variable(self, key: object, value: object) -> object:
        """Returns a value, and adds all that it holds. Raises Unsaveable, and then adds nothing."""
        return self._whole(lambda: self._value(value, key))

    def content(self, node: Node) -> object:
        """Is `variable` for what a node other than a table holds."""
        return self._whole(lambda: self._content(node))

    def is_per_launch(self, node: Node, key: object, value: object) -> bool:
        """Tells a rank, a flag, a name or a time that is as `on_start` left it."""
        started = self._started.get(id(node.value))
        if not (isinstance(started, dict) and started.get(key, started) is value):
            return False
        return type(value) in (bool, int, str) or (type(value) is float and value in self._clocks)

    def _whole(self, encode: Callable[[], object]) -> object:
        count, spent = len(self.objects), (self._bytes, self._values)
        try:
            self._is_limited, encoded = True, encode()
            for place, node in enumerate(self._nodes):  # which grows
                if place >= count:
                    self._is_limited = self.objects[place].pop("is_limited")
                    self.objects[place] |= self._content(node)
        except Unsaveable:
            for node in self._nodes[count:]:
                del self._places[id(node.value)]
            del self._nodes[count:], self.objects[count:]
            self._bytes, self._values = spent
            raise
        return encoded

    def _value(self, value: object, key: object = None, depth: int = 0) -> object:
        self._spend(values=1)
        if isinstance(value, str | bytes):
            self._spend(size=len(value))
            if secrets_under(key, value) or (type(value) is str and self._redacted(value) != value):
                return self._hole(LEFT_OUT)
        if type(value) is bytes:
            return "bytes", value.decode("latin-1")
        if type(value) in SCALARS or isinstance(value, np.number | np.bool_ | np.str_):
            return value
        if isinstance(value, range):
            return "range", value.start, value.stop, value.step
        if isinstance(value, torch.dtype | PurePath):
            return "dtype" if isinstance(value, torch.dtype) else "path", self._value(str(value))
        if node := self._graph.nodes.get(id(value)):
            return "found", list(node.path)
        if self._aliases and (alias := self._aliases.name(value)):
            return alias
        if id(value) in self._places:
            return "new", self._places[id(value)]
        if is_tool(value) or secrets_under(key, value):
            return self._hole(LEFT_OUT)
        try:
            if isinstance(value, tuple) and depth < MAX_DEPTH:
                items = [self._value(item, None, depth + 1) for item in value]
                return "tuple", items, self._class_of(value)
            return self._new(value, key)
        except Unsaveable as error:
            if error.is_large or id(value) not in self._started:
                raise
            return self._hole(REMADE)

    def _new(self, value: object, key: object) -> object:
        node = self._graph.node_of(value)
        if isinstance(value, Tensor | np.ndarray) and is_plain_array(value):
            node = Array(value)  # also a view of a weight
        is_remade = id(value) in self._started
        if isinstance(node, Delegate) and not is_remade and hasattr(value, "__dict__"):
            node = Table(value, vars(value))
        if type(node) not in (Table, Items, Array, Draws, Delegate):
            raise Unsaveable(f"a {type(value).__name__}", value=value)
        if isinstance(value, nn.Module) and not is_remade and _has_hooks(value):
            raise Unsaveable(f"a {type(value).__name__} with hooks")
        kind = "" if isinstance(node, Array | Draws) else self._class_of(value, is_remade)
        is_limited = self._is_limited and not isinstance(value, nn.Module)
        self._places[id(value)] = len(self.objects)
        self._nodes.append(node)
        self.objects.append({"class": kind, "is_limited": is_limited})
        return "new", len(self.objects) - 1

    def _class_of(self, value: object, is_remade: bool = False) -> str:
        name = class_name(type(value))
        if not is_remade and known_class(name, self._graph) is not type(value):
            raise Unsaveable(f"a {type(value).__name__}", value=value)
        return name

    def _content(self, node: Node) -> StateDict:
        value = node.value
        if isinstance(node, Array):
            self._spend(size=0 if node.is_weight else node.cost)
            if isinstance(value, np.ndarray):
                return {"array": np.asarray(value)}
            flags = type(value) is nn.Parameter, value.is_leaf and value.requires_grad, value.is_cpu
            return {"tensor": value.detach(), "flags": flags}
        if isinstance(node, Draws):
            return {"draws": node.take(), "generator": _generator_kind(value)}
        if isinstance(node, Delegate):
            self._is_limited = False
            return {"state": self._value(node.state())}
        if isinstance(node, Items):
            if (order := self._order(node)) is not None:
                return {"order": order}
            return self._items(node.take()) | {"maxlen": getattr(value, "maxlen", None)}
        if not isinstance(node, Table):
            raise Unsaveable("an iterator")
        is_state = self._graph.is_state
        pairs = [(key, each) for key, each in node.take().items() if is_state(node, key, each)]
        factory = getattr(value, "default_factory", None) if isinstance(value, dict) else None
        records = [key for key in node.table.keys() - dict(pairs).keys() if key not in MODULE_HOOKS]
        return {
            "keys": [self._value(key) for key, _ in pairs],
            "values": [self._value(each, key) for key, each in pairs],
            "per_launch": [key for key, each in pairs if self.is_per_launch(node, key, each)],
            "empty": {
                key: class_name(type(node.table[key]))
                for key in sorted(records)
                if type(node.table[key]) in CONTAINERS
            },
            "factory": class_name(factory) if factory in CONTAINERS else self._value(factory),
        }

    def _order(self, node: Items) -> np.ndarray | None:
        """Returns where each item was at first, if a list has only been shuffled."""
        is_own = self._graph.nodes.get(id(node.value)) is node and type(node.value) is list
        if not (is_own and node.first and len(node.first) == len(node.value)):
            return None
        places = {id(item): number for number, item in enumerate(node.first)}
        order = np.array([places.get(id(item), -1) for item in node.value])
        if order.min() < 0 or self._graph.is_edited_within(node):
            return None
        return order

    def _items(self, items: list[object]) -> StateDict:
        if len(items) > 100 and set(map(type, items)) in ({int}, {float}):
            numbers = np.array(items)
            if numbers.dtype.kind == np.array(items[0]).dtype.kind != "O":
                self._spend(size=numbers.nbytes)
                return {"numbers": numbers}
        self._spend(ahead=len(items))
        return {"items": [self._value(item) for item in items]}

    def _hole(self, hole: tuple[str]) -> tuple[str]:
        self.holes += 1
        return hole

    def _spend(self, size: int = 0, values: int = 0, ahead: int = 0) -> None:
        if not self._is_limited:
            return
        self._bytes, self._values = self._bytes + size, self._values + values
        if self._bytes > MAX_BYTES or self._values + ahead > MAX_VALUES:
            limits = f"{MAX_BYTES >> 20} MB or {MAX_VALUES:,} values"
            raise Unsaveable(f"beyond the {limits} that are saved unasked", is_large=True)


def _has_hooks(module: nn.Module) -> bool:
    return any(isinstance(held := vars(module).get(name), dict) and held for name in MODULE_HOOKS)


def _generator_kind(generator: object) -> str:
    if isinstance(generator, torch.Generator):
        return "torch" if generator.device.type == "cpu" else "device"
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator).__name__
    return "RandomState" if isinstance(generator, np.random.RandomState) else "Random"
