"""The flags, numbers and hooks that some code can read, and that may change what it does."""

import itertools
import types
from collections.abc import Container, Hashable, Iterable, Sequence

from torch import Tensor, nn

from ray_ddp.engine.rows import PLAIN
from ray_ddp.engine.tracking.graph import CODE, is_tool
from ray_ddp.utils.reachable import children, global_names, walk

MAX_KEYS = 200  # of a dict, beyond which it is data


class Switches:
    """Follows the attributes, globals and closures that the roots reach, but for the `skipped`."""

    def __init__(self, roots: Sequence[object], skipped: Container[int]) -> None:
        self._roots, self._skipped = roots, skipped
        self._find()
        self._last, self._key = self._read(), self._as_key()

    def key(self) -> Hashable:
        """Returns each word as it is, and of each flag or number whether it is 0."""
        if (now := self._read()) != self._last:
            if now[0] != self._last[0]:  # something has been added
                self._find()
            self._last, self._key = self._read(), self._as_key()
        return self._key

    def numbers(self) -> list[object]:
        """Returns the values whose change the key may not show."""
        return [each for each in self._read()[1] if type(each) in (int, float)]

    def _read(self) -> tuple[list[int], list[object]]:
        values = itertools.chain(
            map(dict.get, self._tables, self._names), *map(children, self._cells)
        )
        return list(map(len, self._sized)), [
            each if type(each) in PLAIN else ... for each in values
        ]

    def _as_key(self) -> Hashable:
        return tuple(map(len, self._hooks)), tuple(map(switch, self._read()[1]))

    def _find(self) -> None:
        places: list[tuple[dict, object]] = []
        self._cells, self._hooks, self._sized = list[object](), list[dict](), list[dict]()
        for each in walk(self._roots, into_libraries=False, skipped=self._skipped):
            table = each if isinstance(each, dict) else getattr(each, "__dict__", None)
            if isinstance(each, types.CellType):
                self._cells.append(each)
            elif isinstance(each, types.FunctionType):
                places += _plain(each.__globals__, global_names(each))
            elif isinstance(each, nn.Module):
                self._hooks += [each._forward_hooks, each._forward_pre_hooks, each._backward_hooks]
                self._sized.append(vars(each))
            elif isinstance(table, dict) and len(table) <= MAX_KEYS:
                is_code = isinstance(each, (*CODE, Tensor)) or is_tool(each)
                places += [] if is_code else _plain(table, table)
        self._sized += self._hooks
        self._tables, self._names = [table for table, _ in places], [name for _, name in places]


def switch(value: object) -> Hashable:
    return value if isinstance(value, str) and value.isidentifier() else not value


def _plain(table: dict, names: Iterable[object]) -> list[tuple[dict, object]]:
    return [(table, name) for name in names if type(table[name]) in PLAIN]
