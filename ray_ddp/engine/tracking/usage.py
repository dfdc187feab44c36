"""Which names a recipe's code reads, and which it only writes to."""

import dis
import functools
import types
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch.utils.data import Dataset

from ray_ddp.utils.reachable import is_users_file, walk

LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR", "DELETE_GLOBAL")
RECORDING = ("append", "appendleft", "extend", "add")
READING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__init__")


@dataclass
class Usage:
    """Names of attributes, globals and closures' variables. Text counts too, for `getattr`."""

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)

    @property
    def named(self) -> set[str]:
        return self.read | self.written

    def add(self, other: "Usage") -> None:
        self.read |= other.read
        self.written |= other.written


def usage_in(objects: Iterable[object]) -> Usage:
    """Returns that of the user's functions among the objects."""
    usage = Usage()
    for each in objects:
        if isinstance(each, types.FunctionType) and is_users_file(each.__code__.co_filename):
            usage.add(usage_of(each.__code__))
    return usage


def names_used(roots: Sequence[object], sets: Sequence[object]) -> set[str]:
    """Returns what the roots' code names, and the data sets' methods that it calls.

    The rest of a data set changes only as samples are read, as a cache does.
    """
    sets = [*sets, *(each for each in walk(roots, True) if isinstance(each, Dataset))]
    kinds = {kind for each in sets for kind in type(each).__mro__}
    found = list(walk(roots, True, skipped={*map(id, sets), *map(id, kinds)}))
    named = usage_in(found).named
    tables = (each for each in found if isinstance(each, dict) and len(each) < 100)
    named |= {text for each in tables for text in each.values() if type(text) is str}
    waiting = [pair for kind in kinds for pair in vars(kind).items()]
    while called := [member for name, member in waiting if is_called(name, named)]:
        waiting = [pair for pair in waiting if not is_called(pair[0], named)]
        for each in walk(called, False, skipped=set(map(id, kinds))):
            if isinstance(each, types.FunctionType):
                named |= usage_of(each.__code__).named
    return named


def is_called(method: str, named: set[str]) -> bool:
    """Tells whether a member of a data set may be used other than to read samples."""
    return method not in READING and (method in named or method.startswith(("__set", "__iadd")))


@functools.lru_cache(4096)
def usage_of(code: types.CodeType) -> Usage:
    usage = Usage()
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for number, step in enumerate(steps):
        if step.opname in LOADS:
            is_written = _only_writes(steps[number + 1 : number + 20])
            (usage.written if is_written else usage.read).add(step.argval)
        elif step.opname in STORES:
            usage.written.add(step.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            usage.add(usage_of(constant))
        for text in constant if isinstance(constant, tuple) else [constant]:
            if isinstance(text, str) and text.isidentifier():
                usage.read.add(text)
    return usage


def _only_writes(following: Sequence[dis.Instruction]) -> bool:
    """Tells `x.append(...)`, `x[a].append(...)` and `x[a] = ...` by what follows the load of x."""
    depth = 1  # of the stack, from x up
    for step in following:
        if depth == 1 and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            return step.argval in RECORDING
        if depth == 2 and step.opname == "STORE_SUBSCR":
            return True
        is_item = depth == 2 and step.opname == "BINARY_SUBSCR"
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if depth < 2 and not is_item:
            return False
    return False
