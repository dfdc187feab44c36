"""Digests of a recipe's code and captured values, which tell one recipe from another.

Pickles cannot do that: the same recipe never pickles the same twice. Secrets play no part.
"""

import collections
import contextlib
import dis
import functools
import hashlib
import json
import os
import random
import re
import time
import types
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from ray_ddp.packaging.literals import secrets_of
from ray_ddp.recipe import FUNCTIONS, Recipe
from ray_ddp.utils.reachable import is_data, is_users_class, is_users_file
from ray_ddp.utils.redaction import (
    REDACTED,
    add_secret,
    is_secret,
    redacted,
    redactor,
    secrets_under,
)

# What decides a result, and is not compared as a setting is.
FIELDS = (
    *(name for name in FUNCTIONS if name != "read_file"),
    "metrics", "callbacks", "schedule", "whole_batch_loss",
)  # fmt: skip
MAX_ITEMS = 2000  # of a container, which is sampled evenly beyond that
MAX_ARRAY_BYTES = 64 << 20  # likewise
MAX_OBJECTS, MAX_DEPTH = 200_000, 60  # beyond which a value counts only by its type
RECENT_SECONDS = 30 * 86400  # a number so near the clock is a START = time.time(), and no setting
LAUNCH_VARIABLES = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|(SLURM|MASTER|RAY|CUDA)_.*")
# They differ from process to process, and do not steer training.
IGNORED_LIBRARIES = frozenset(
    [
        "_io",
        "_thread",
        "asyncio",
        "io",
        "logging",
        "multiprocessing",
        "os",
        "queue",
        "ray",
        "socket",
        "threading",
        "weakref",
    ]
)

_as_begun: dict[tuple[str, str], str] = {}  # (name, digest after a launch) -> digest before it


def digests_of(recipe: Recipe) -> dict[str, str]:
    """Returns a digest for each field, and for each variable that the recipe's functions name."""
    found = _Walk().digests(recipe)
    return {name: _as_begun.get((name, digest), digest) for name, digest in found.items()}


def discount_changes(recipe: Recipe, before: Mapping[str, str]) -> None:
    """Has what a launch did to the recipe, such as filling a callback's list, count as no edit."""
    for name, digest in _Walk().digests(recipe).items():
        if before.get(name, digest) != digest:
            _as_begun[name, digest] = before[name]


def named_values(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """Yields a function's closure and defaults by their names."""
    code, defaults = function.__code__, function.__defaults__ or ()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            yield name, cell.cell_contents
    yield from zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields the code and that of the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


class _Walk:
    def __init__(self) -> None:
        self._named: dict[str, set[str]] = collections.defaultdict(set)
        self._known: dict[int, tuple[object, str]] = {}  # holds them, so that no id is used twice
        self._secrets: set[str] = set()
        self._capitals: set[str] = set()  # the texts in the code that may name a variable
        self._reads_environment = False
        self._depth, self._redacted = 0, redactor()

    def digests(self, recipe: Recipe) -> dict[str, str]:
        for name in FIELDS:
            value = getattr(recipe, name)
            is_unset = isinstance(value, str) or (
                isinstance(value, list | tuple | dict) and not value
            )
            self._variable(name, None if is_unset else value)
        if self._reads_environment:
            self._environment()
        if any(self._redacted(each) != redacted(each) for each in self._secrets):
            return _Walk().digests(recipe)  # other text may hold a secret that was only now found
        return {name: _digest(sorted(each)) for name, each in self._named.items()}

    def _variable(self, name: str, value: object) -> None:
        self._named[name].add(self._under(name, value))

    def _under(self, name: object, value: object) -> str:
        if found := secrets_under(name, value):
            self._hide(found)
            return REDACTED
        return self._of(value)

    def _hide(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            add_secret(secret)
            self._secrets.add(secret)

    def _environment(self) -> None:
        """Adds the variables that a text in the code names, or begins as "EXP_" does."""
        counted = [
            (name, value)
            for name, value in sorted(os.environ.items())
            if not (LAUNCH_VARIABLES.fullmatch(name) or is_secret(name, value))
        ]
        for text in self._capitals:
            self._variable(f"${text}", {n: v for n, v in counted if _names(text, n)})

    def _of(self, value: object) -> str:
        if isinstance(value, str | bytes):
            return ascii(self._redacted(os.fsdecode(value)))
        if isinstance(value, float) and 0 <= time.time() - value < RECENT_SECONDS:
            return "a time"
        if value is None or isinstance(value, int | float | complex):
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, type(value).__name__  # which a cycle gets
            if self._depth < MAX_DEPTH and len(self._known) < MAX_OBJECTS:
                self._depth += 1
                with contextlib.suppress(Exception):  # an object may do anything when looked at
                    self._known[id(value)] = value, _digest(self._parts(value))
                self._depth -= 1
        return self._known[id(value)][1]

    def _parts(self, value: object) -> Iterator[str]:
        kind = type(value)
        if isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, types.CodeType):
            yield from (value.co_code.hex(), *value.co_names, *map(self._of, value.co_consts))
        elif isinstance(value, types.MethodType):
            yield from map(self._of, (value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            yield from map(self._of, (value.func, value.args, value.keywords))
        elif isinstance(value, property | staticmethod | classmethod):
            yield self._of(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, type):
            yield from self._class(value)
        elif isinstance(value, types.ModuleType):
            yield value.__name__
        elif isinstance(value, torch.Tensor | np.ndarray) or hasattr(kind, "iloc"):
            yield from self._array(value)
        elif kind.__module__.partition(".")[0] in IGNORED_LIBRARIES:
            yield kind.__name__
        else:
            yield self._of(kind)
            yield from self._contents(value)

    def _function(self, function: types.FunctionType) -> Iterator[str]:
        if not is_users_file(function.__code__.co_filename):
            yield function.__qualname__
            yield from (self._under(*pair) for pair in named_values(function))
            return
        self._hide(secrets_of(function.__code__))
        yield self._of(function.__code__)
        codes = list(codes_in(function.__code__))
        names = {name for code in codes for name in code.co_names}
        variables = dict(named_values(function))
        variables |= {
            n: function.__globals__[n]
            for n in _globals(function.__code__)
            if n in function.__globals__
        }
        for name, value in variables.items():
            self._variable(name, value)
            yield name
            if isinstance(value, types.ModuleType) and is_users_file(
                vars(value).get("__file__") or "<frozen"
            ):
                for attribute in sorted(names & vars(value).keys()):
                    self._variable(f"{name}.{attribute}", vars(value)[attribute])
            elif isinstance(value, int | float):  # two closures may swap theirs
                yield self._of(value) if name in function.__code__.co_freevars else ""
        self._reads_environment |= bool(names & {"environ", "getenv"})
        constants = (each for code in codes for each in code.co_consts)
        self._capitals.update(
            each for each in constants if isinstance(each, str) and each.isupper()
        )

    def _class(self, kind: type) -> Iterator[str]:
        yield kind.__name__
        if is_users_class(kind):
            yield from map(self._of, kind.__bases__)
            for name, member in vars(kind).items():
                # Python and pickle add the others, some of them late.
                if not name.startswith(("__", "_abc_")) or isinstance(member, types.FunctionType):
                    yield name + self._under(name, member)

    def _array(self, value: object) -> Iterator[str]:
        if isinstance(value, torch.Tensor):
            yield f"{value.dtype} {value.requires_grad}"
            array = torch.atleast_1d(value.detach())
            array = array[:: 1 + array.nbytes // MAX_ARRAY_BYTES].cpu().contiguous()
            array = array.view(torch.uint8).numpy()
        else:
            array = np.atleast_1d(np.asarray(value))
            array = array[:: 1 + array.nbytes // MAX_ARRAY_BYTES]
        yield f"{getattr(value, 'shape', '')} {array.dtype}"
        if array.dtype.hasobject:
            yield from map(self._of, _sampled(array.ravel()))
        else:
            yield hashlib.sha256(array.tobytes()).hexdigest()

    def _contents(self, value: object) -> Iterator[str]:
        if isinstance(value, dict | list | tuple | collections.deque):
            yield str(len(value))
        if type(value) is list and is_data(value):
            with contextlib.suppress(TypeError, ValueError):  # plain rows need no walk
                yield json.dumps(_sampled(value))
                return
        if isinstance(value, dict):
            # A Module files its hooks under a counter of the process.
            keyed = not (
                isinstance(value, collections.OrderedDict) and all(map(callable, value.values()))
            )
            for key, item in _sampled(list(value.items())):
                yield (self._of(key) if keyed else "") + self._under(key, item)
        elif isinstance(value, list | tuple | collections.deque):
            yield from map(self._of, _sampled(list(value)))
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self._of, value))
        elif isinstance(value, torch.Generator):
            yield str(value.initial_seed())
        elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            return  # it may be unseeded, and a data set's is seeded by the run
        elif hasattr(type(value), "__slots__") and is_users_class(type(value)):
            yield from (self._under(n, getattr(value, n, None)) for n in type(value).__slots__)  # type: ignore[attr-defined]
        elif not hasattr(value, "__dict__"):
            yield self._redacted(re.sub(r"0x[0-9a-fA-F]+", "", repr(value)))
        if attributes := getattr(value, "__dict__", None):
            yield self._of(dict(attributes))


def _names(text: str, variable: str) -> bool:
    return variable.startswith(text) if text.endswith("_") else variable == text


@functools.lru_cache(4096)
def _globals(code: types.CodeType) -> list[str]:
    steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
    return sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})


def _sampled(items: list | np.ndarray) -> list | np.ndarray:
    return items[:: 1 + len(items) // MAX_ITEMS]


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:12]
