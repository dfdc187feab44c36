"""The numbers with which the user's variables begin, so that a fork cannot lose a new one.

A restore gives the parent's value to a variable that training sets. Nothing tells how the fork's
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
MAX_KEYS, MAX_ITEMS = 1000, 8  # a longer dict or list holds data, which no checkpoint may get
ROUNDING = 1e-5

# A variable, the initial number that it comes from, that number's value, and the present value.
Derived: TypeAlias = list[tuple[str, str, float, float]]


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

    def add_settings(self, settings: Mapping[str, object]) -> None:
        """Adds numbers that lie outside the graph, and of which a variable may take a copy."""
        self._first |= {n: value for n, value in settings.items() if isinstance(value, float)}

    def derived(self, roots: Mapping[str, object]) -> Derived:
        """Returns those that have changed. `roots` are the present values of the graph's roots."""
        changed = [node for node in self._graph.nodes.values() if node.has_changed]
        tables = [Table(roots, dict(roots)), *(n for n in changed if isinstance(n, Table))]
        first, held = self._first, self._numbers(tables)
        now = self._numbers(node for node in changed if not isinstance(node, Table)) | held
        found = [(n, n, first[n], v) for n, v in now.items() if first.get(n, v) != v]
        # A list of rates is a log, and 0 and 1 are no sign of a copy.
        late = {
            v: n
            for n, v in held.items()
            if n not in first and isinstance(v, float) and v not in (0, 1)
        }
        floats = ((n, v) for n, v in first.items() if isinstance(v, float))
        return found + [(late[v], n, v, v) for n, v in floats if v in late]

    def overwritten_by(self, parents: Derived) -> str:
        """Describes a new initial value that the parent's state would replace, if there is one."""
        for name, source, first, now in parents:
            own = self._first.get(source, first)
            # It is the present value if the code has taken it from something already restored.
            if not any(math.isclose(own, each, rel_tol=ROUNDING) for each in (first, now)):
                use = "updated it" if name == source else f"kept it in {escaped(name)}"
                return (
                    f"{escaped(source)} begins at {own:g} in the fork, and began at {first:g} in "
                    f"its parent, whose training has {use}"
                )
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
            f"{description}. The fork would go on with the parent's value. Compute a setting from "
            "the step or the epoch alone, as in lr = args.lr * 0.9**epoch, and assign it nowhere "
            "else. Begin any other number with a constant.",
        )


def _entries(node: Node) -> Iterable[tuple[object, object]]:
    if isinstance(node, Table) and len(node.table) <= MAX_KEYS:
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
