"""One class for each kind of object that can change: how to copy, compare and refill it."""

import collections
import contextlib
import copy
import itertools
import operator
import random
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ray_ddp.callback import StateDict, Stateful
from ray_ddp.recipe import Batch
from ray_ddp.utils.checksum import checksum
from ray_ddp.utils.reachable import Generator
from ray_ddp.utils.snapshot import overwrite

ITEM_BYTES = 16  # that take as long to copy as an item of a container
LEAF_BYTES = 2000  # and as a value that `deepcopy` copies
HASHED_BYTES = 256 << 20  # of a larger array, only some values are compared
SAMPLED_VALUES = 4096
ABSENT = object()

Content: TypeAlias = Batch  # what a node's `take` returns, which differs by its class
Path: TypeAlias = tuple[str, ...]


class Node:
    """An object that the walk has found. This class is for those that cannot change."""

    def __init__(self, value: Batch) -> None:
        self.value = value
        self.path: Path = ()
        self.edges: dict[str, Node] = {}
        self.first: Content = None  # when it was found
        self.has_changed = False  # since then, as far as has been seen

    def take(self) -> Content:
        """Returns a shallow copy."""

    def mark(self) -> Content:
        """Returns something that `holds` accepts, and that may be smaller than a copy."""
        return self.take()

    def holds(self, content: Content) -> bool:
        return True

    def put(self, content: Content) -> None:
        pass

    def stamp(self) -> object:
        """Returns a cheap value that differs after any change, or None if there is none."""

    @property
    def cost(self) -> int:
        """Of a copy, in bytes."""
        return 0


class Table(Node):
    """A dict, or the attributes of an object. `table` is where they are kept."""

    def __init__(self, value: object, table: dict) -> None:
        super().__init__(value)
        self.table = table

    def take(self) -> dict:
        return self.table.copy() if type(self.table) is dict else dict(self.table.items())

    def holds(self, content: dict) -> bool:
        now = self.table if type(self) is Table else self.take()
        return _are_identical(now.values(), content.values()) and list(now) == list(content)

    def put(self, content: dict) -> None:
        self.table.clear()
        for key, value in content.items():  # a Counter's update would add them up
            self.table[key] = value

    def get(self, key: object) -> object:
        return (self.table if type(self) is Table else self.take()).get(key, ABSENT)

    def set(self, key: object, value: object) -> None:
        if value is ABSENT:
            self.table.pop(key, None)
        else:
            self.table[key] = value

    @property
    def cost(self) -> int:
        return ITEM_BYTES * len(self.table)


class Variables(Table):
    """Some names of a module, a class, a cell or an object with `__slots__`."""

    def __init__(self, value: object, names: Iterable[str] = ()) -> None:
        super().__init__(value, dict.fromkeys(names))

    def take(self) -> dict:
        if isinstance(self.value, dict | type):
            held = self.value if isinstance(self.value, dict) else vars(self.value)
            return {name: held[name] for name in self.table if name in held}
        content = {}
        for name in self.table:
            try:  # noqa: SIM105
                content[name] = getattr(self.value, self._attribute(name))
            except (AttributeError, ValueError):  # it has no value yet
                pass
        return content

    def put(self, content: dict) -> None:
        now = self.take()
        for name in self.table:
            if now.get(name, ABSENT) is not content.get(name, ABSENT):
                self.set(name, content.get(name, ABSENT))

    def set(self, key: object, value: object) -> None:
        if key not in self.table:  # a checkpoint cannot set what the recipe's code does not name
            return
        if isinstance(self.value, dict):
            Table(self.value, self.value).set(key, value)
        elif value is ABSENT:
            with contextlib.suppress(AttributeError, ValueError):
                delattr(self.value, self._attribute(str(key)))
        else:
            setter = type.__setattr__ if isinstance(self.value, type) else object.__setattr__
            setter(self.value, self._attribute(str(key)), value)

    def include(self, other: object) -> bool:
        """Takes on the names of another view of the same globals. Tells whether any are new."""
        count = len(self.table)
        self.table |= other.table if isinstance(other, Variables) else {}
        return len(self.table) > count

    def _attribute(self, name: str) -> str:
        return "cell_contents" if isinstance(self.value, types.CellType) else name


class Items(Node):
    """A list, a deque or a set."""

    value: list | collections.deque | set

    def take(self) -> list:
        return list(self.value)

    def holds(self, content: list) -> bool:
        return _are_identical(self.value, content)

    def put(self, content: list) -> None:
        self.value.clear()
        (self.value.update if isinstance(self.value, set) else self.value.extend)(content)

    @property
    def cost(self) -> int:
        return ITEM_BYTES * len(self.value)


class Array(Node):
    """A tensor or a numpy array. Of a module's weight, the version and some values are compared."""

    value: Tensor | np.ndarray

    def __init__(self, value: Tensor | np.ndarray, is_weight: bool = False) -> None:
        super().__init__(value)
        self.is_weight = is_weight
        self.is_versioned = isinstance(value, Tensor) and not value.is_inference()

    def take(self) -> Tensor | np.ndarray:
        return self.value.detach().clone() if isinstance(self.value, Tensor) else self.value.copy()

    def mark(self) -> tuple[object, ...]:
        is_sampled = self.is_weight or self.cost > HASHED_BYTES
        version = self.value._version if is_sampled and self.is_versioned else 0  # type: ignore[union-attr]
        return self.value.shape, version, _checksum(self.value, is_sampled)

    def holds(self, content: Content) -> bool:
        if isinstance(content, tuple):
            return content == self.mark()
        return content.shape == self.value.shape and _checksum(content) == _checksum(self.value)

    def put(self, content: Tensor | np.ndarray) -> None:
        if isinstance(self.value, np.ndarray):
            self.value[...] = content
        elif isinstance(content, Tensor) and content.shape == self.value.shape:
            with torch.inference_mode(self.value.is_inference()):
                overwrite(self.value.data, content)
        else:
            self.value.data = torch.as_tensor(content).to(self.value.device, copy=True)

    def stamp(self) -> object:
        if isinstance(self.value, Tensor) and self.is_versioned:
            return self.value._version, self.value.data_ptr()
        return None

    @property
    def cost(self) -> int:
        return self.value.nbytes


class Draws(Node):
    """A random generator."""

    value: Generator

    def take(self) -> Content:
        if isinstance(self.value, np.random.Generator):
            return self.value.bit_generator.state
        if isinstance(self.value, random.Random):
            return self.value.getstate()
        return self.value.get_state()

    def holds(self, content: Content) -> bool:
        return summary(self.take()) == summary(content)

    def put(self, content: Content) -> None:
        if isinstance(self.value, np.random.Generator):
            self.value.bit_generator.state = content
        elif isinstance(self.value, random.Random):
            self.value.setstate(content)
        else:
            self.value.set_state(content)


class Delegate(Node):
    """An object with a `state_dict`, which speaks for all that it holds."""

    value: Stateful

    def __init__(self, value: Stateful) -> None:
        super().__init__(value)
        self._cost = 0

    def state(self) -> StateDict:
        try:
            state = self.value.state_dict()
        except (AttributeError, NotImplementedError):  # until `on_start` has set it up
            return {}
        self._cost = cost_of(state)
        return state

    def take(self) -> StateDict:
        return cloned(self.state())

    def mark(self) -> tuple[object, ...]:
        return summary(self.state())

    def holds(self, content: Content) -> bool:
        return self.mark() == (content if isinstance(content, tuple) else summary(content))

    def put(self, content: StateDict) -> None:
        self.value.load_state_dict(content)

    @property
    def cost(self) -> int:
        return self._cost


class Opaque(Node):
    """An iterator, whose progress can be seen but not saved."""

    value: Iterator[object]

    def take(self) -> Content:
        frame = getattr(self.value, "gi_frame", None)
        held = frame.f_locals if frame else getattr(self.value, "__dict__", {})
        numbers = [each for each in held.values() if type(each) is int]
        count = repr(self.value) if isinstance(self.value, itertools.count) else ""
        return frame and frame.f_lasti, numbers, count, operator.length_hint(self.value)

    def holds(self, content: Content) -> bool:
        return self.take() == content


def summary(state: object) -> tuple[object, ...]:
    """Returns a small value that differs if the nested state does."""
    return tuple(
        _checksum(leaf) if isinstance(leaf, Tensor | np.ndarray) else repr(leaf)
        for leaf in tree_leaves(state)
    )


def cost_of(state: Mapping[str, object]) -> int:
    """Returns the bytes that would take as long to copy as the nested state."""
    return sum(getattr(leaf, "nbytes", 0) + LEAF_BYTES for leaf in tree_leaves(state))


def cloned(state: StateDict) -> StateDict:
    """Is `deepcopy`, which by itself refuses a tensor that has a gradient function."""
    tensors = (leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor))
    return copy.deepcopy(state, {id(tensor): tensor.detach().clone() for tensor in tensors})


def _are_identical(now: Batch, before: Batch) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _checksum(array: Tensor | np.ndarray, is_sampled: bool = False) -> int:
    if is_sampled:
        each = round(SAMPLED_VALUES ** (1 / max(1, array.ndim)))
        array = array[tuple(slice(None, None, 1 + size // each) for size in array.shape)]
    return checksum([array]) if isinstance(array, Tensor) else hash(array.tobytes())
