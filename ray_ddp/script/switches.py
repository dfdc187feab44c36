"""The flags, numbers and hooks that some code can read, and that may change what it does."""

import itertools
import types
from collections.abc import Callable, Container, Hashable, Iterable, Sequence, Sized
from typing import Generic, TypeVar

from torch import Tensor, nn

from ray_ddp.engine.rows import PLAIN
from ray_ddp.engine.state import Progress
from ray_ddp.engine.tracking.graph import CODE, is_tool
from ray_ddp.engine.tracking.usage import usage_of
from ray_ddp.utils.reachable import children, global_names, is_users_file, walk

Found = TypeVar("Found")
MAX_KINDS = 64  # of one module's calls, since each costs a check
MAX_KEYS = 200  # of a dict, beyond which it is data
# Numbers that are new so many times within so many steps would need a check at each step.
CHANGING_TIMES, CHANGING_STEPS = 3, 8


class Switches:
    """Follows the attributes, globals and closures that the roots reach, but for the `skipped`.

    The user's own code may compare a number with any other, so there its value counts. In a
    library's, it counts only whether that is 0.
    """

    def __init__(self, roots: Sequence[object], skipped: Container[int]) -> None:
        self._roots, self._skipped = roots, skipped
        self._find()
        self._last: object = None

    def read(self) -> tuple[Hashable, Hashable]:
        """Returns the flags, and the numbers."""
        if (now := self._values()) != self._last:
            if now[0] != self._sizes:  # something has been added
                self._find()
            self._last = _, values, self._numbers = self._values()
            self._flags = tuple(map(len, self._hooks)), tuple(map(switch, values))
        return self._flags, self._numbers

    def _values(self) -> tuple[list[int], list[object], tuple[Hashable, ...]]:
        flags = [each if type(each) in PLAIN else ... for each in map(dict.get, *self._plain)]
        read = itertools.chain(map(dict.get, *self._read), *map(children, self._cells))
        return list(map(len, self._sized)), flags, tuple(map(number, read))

    def _find(self) -> None:
        found = list(walk(self._roots, into_libraries=False, skipped=self._skipped))
        functions, names = _called(found, self._roots)
        self.has_users_code = bool(functions)
        self._cells = [cell for each in functions for cell in each.__closure__ or ()]
        layers = [each for each in found if isinstance(each, nn.Module)]
        self._hooks: list[Sized] = [
            hooks
            for layer in layers
            for hooks in (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks)
        ]
        self._sized: list[Sized] = [*self._hooks, *map(vars, layers)]
        self._sizes = list(map(len, self._sized))
        held = (each for each in found if not (isinstance(each, (*CODE, Tensor)) or is_tool(each)))
        tables = (
            each if isinstance(each, dict) else getattr(each, "__dict__", None) for each in held
        )
        small = {id(t): t for t in tables if isinstance(t, dict) and len(t) <= MAX_KEYS}.values()
        read = [(table, key) for table in small for key in table if key in names]
        read += [(each.__globals__, name) for each in functions for name in global_names(each)]
        self._read = _columns((table, key) for table, key in read if _is_small(table[key]))
        settings = [vars(layer) for layer in layers]
        self._plain = _columns((t, key) for t in settings for key in t if type(t[key]) in PLAIN)


class ChangingNumbers:
    """Tells, by their names, the code whose numbers keep changing. It is a part of the state."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._steps: dict[str, list[int]] = {}

    def __contains__(self, name: str) -> bool:
        steps = self._steps.get(name, [])
        return len(steps) == CHANGING_TIMES and steps[-1] - steps[0] <= CHANGING_STEPS

    def note(self, name: str) -> None:
        """Call when the code's numbers are new."""
        if name not in self:
            self._steps[name] = [*self._steps.get(name, ()), self._progress.step][-CHANGING_TIMES:]

    def state_dict(self) -> dict[str, list[int]]:
        return self._steps

    def load_state_dict(self, state: dict[str, list[int]]) -> None:
        self._steps = dict(state)


class Findings(Generic[Found]):
    """What checks have found of some code, by the kind of call and by the numbers that it read."""

    def __init__(self, name: str, changing: ChangingNumbers) -> None:
        self._name, self._changing = name, changing
        self._kinds: dict[Hashable, dict[Hashable, Found]] = {}

    def get(self, kind: Hashable, numbers: Hashable, check: Callable[[], Found]) -> Found | None:
        """Returns None for code that changes too often to be checked."""
        if kind not in self._kinds and len(self._kinds) == MAX_KINDS:
            return None
        known = self._kinds.setdefault(kind, {})
        if known and numbers not in known:
            self._changing.note(self._name)
        if self._name in self._changing:
            return None
        if numbers not in known:
            if len(known) == MAX_KINDS:
                del known[next(iter(known))]
            known[numbers] = check()
        return known[numbers]


def switch(value: object) -> Hashable:
    """Returns a word as it is, and of a flag or a number whether it is 0."""
    return value if isinstance(value, str) and value.isidentifier() else not value


def number(value: object) -> Hashable:
    """Returns a plain value, or that of a tensor that is one number and no weight."""
    if isinstance(value, Tensor):
        return repr(value.item()) if _is_small(value) else ...
    return (repr(value) if value != value else value) if type(value) in PLAIN else ...


def _is_small(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not (isinstance(value, nn.Parameter) or value.requires_grad)
    return type(value) in PLAIN


def _columns(places: Iterable[tuple[dict, object]]) -> tuple[list[dict], list[object]]:
    pairs = list(places)
    return [table for table, _ in pairs], [key for _, key in pairs]


def _called(
    found: Sequence[object], roots: Sequence[object]
) -> tuple[list[types.FunctionType], set[str]]:
    """Returns the user's functions that a call may run, and the names that they read."""
    own = [f for f in found if isinstance(f, types.FunctionType)]
    waiting = [each for each in own if is_users_file(each.__code__.co_filename)]
    methods = {id(m) for each in found if isinstance(each, type) for m in children(each)}
    methods -= {id(getattr(root, "__func__", root)) for root in roots}
    called, names = list[types.FunctionType](), {"forward", "__call__"}
    while new := [f for f in waiting if id(f) not in methods or f.__name__ in names]:
        called, waiting = called + new, [each for each in waiting if each not in new]
        names = names.union(*(usage_of(each.__code__).read for each in new))
    return called, names
