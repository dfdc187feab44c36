"""The numbers with which the user's variables begin, so that a fork cannot lose a new one.

A restore gives a variable that training updates the parent's value. Nothing tells how the fork's
other initial value would have changed that, so such a fork is refused.
"""

import contextlib
import math
import numbers
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
import psutil
from torch import Tensor

from ray_ddp.engine.tracking.graph import Graph, is_plain_array, shown
from ray_ddp.engine.tracking.nodes import Array, Items, Node, Table
from ray_ddp.errors import refuse_inexact
from ray_ddp.utils.wording import escaped

CLOCKS = (time.time, time.monotonic, time.perf_counter)
MAX_ITEMS = 1000  # a longer list or dict holds data
ROUNDING = 1e-5

Updated: TypeAlias = dict[str, tuple[float, float]]  # the initial and the present value, by name


class InitialNumbers:
    """Make it before the objects are restored."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._first = _without_times(self._numbers([graph.root, *graph.nodes.values()]))

    @contextlib.contextmanager
    def including(self) -> Iterator[None]:
        """Takes the floats that the block sets as initial too. Its integers are steps and ranks."""
        before = self._numbers(self._graph.nodes.values())
        yield
        now = self._numbers(self._graph.nodes.values()).items()
        new = {name: v for name, v in now if isinstance(v, float) and v != before.get(name)}
        self._first |= _without_times(new)

    def updated(self, roots: Mapping[str, object]) -> Updated:
        """Returns those that have changed. `roots` are the present values of the graph's roots."""
        changed = (node for node in self._graph.nodes.values() if node.has_changed)
        now = self._numbers([Table(roots, dict(roots)), *changed])
        return {n: (self._first[n], v) for n, v in now.items() if self._first.get(n, v) != v}

    def overwritten_by(self, parents: Updated) -> str:
        """Describes a new initial value that the parent's state would replace, if there is one."""
        for name, (first, now) in parents.items():
            own = self._first.get(name, first)
            # It is the present value if the code has taken it from something already restored.
            if not any(math.isclose(own, each, rel_tol=ROUNDING) for each in (first, now)):
                return f"{escaped(name)} begins at {own:g} in the fork, and began at {first:g}"
        return ""

    def _numbers(self, nodes: Iterable[Node]) -> dict[str, float]:
        found: dict[str, float] = {}
        for node in nodes:
            if isinstance(node, Array) and (number := _number(node.value)) is not None:
                found[shown(node.path)] = number
            for key, value in _entries(node):
                if (number := _number(value)) is None:
                    continue
                if self._graph.is_state(node, key, value):
                    found[shown((*node.path, str(key)))] = number
        return found


def refuse_overwritten(allowed: bool, description: str) -> None:
    """Raises InputError unless the result of `overwritten_by` is empty."""
    if description:
        refuse_inexact(
            allowed,
            f"{description} in its parent, whose training has updated it since. The fork would "
            "go on with the parent's value. If it is a setting, compute it from the step or the "
            "epoch, as in lr = first_lr * 0.9**epoch. If it is not, begin it with a constant.",
        )


def _entries(node: Node) -> Iterable[tuple[object, object]]:
    if isinstance(node, Table) and len(node.table) <= MAX_ITEMS:
        return node.take().items()
    if isinstance(node, Items) and isinstance(node.value, list) and len(node.value) <= MAX_ITEMS:
        return enumerate(node.value)
    return ()


def _number(value: object) -> float | None:
    if isinstance(value, Tensor | np.ndarray) and is_plain_array(value):
        value = value.item() if math.prod(value.shape) == 1 else None
    if type(value) is int:
        return value if value.bit_length() < 64 else None
    is_float = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return float(value) if is_float and math.isfinite(value) else None  # type: ignore[arg-type]


def _without_times(found: Mapping[str, float]) -> dict[str, float]:
    """Leaves out what a clock has read since this process began."""
    age = time.time() - psutil.Process().create_time() + 2  # which is known to a second
    spans = [(clock() - age, clock()) for clock in CLOCKS]
    return {
        name: value
        for name, value in found.items()
        if not (value % 1 and any(low <= value <= high for low, high in spans))
    }
