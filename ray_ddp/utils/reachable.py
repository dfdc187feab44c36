"""Finds the state that a user's objects and functions can reach."""

import collections
import contextlib
import functools
import io
import os
import random
import sys
import types
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ray_ddp.errors import PACKAGE

MAX_ITEMS = 10_000  # at all depths; a larger container is data, and is not looked into
MIN_DATA_ITEMS, OBJECT_ITEMS, PROBED_DEPTH = 16, 10, 4
MAX_OBJECTS = 300_000
MAX_LIBRARY_DEPTH = 6
MAX_LOOSE_BYTES = 16 << 20  # a larger tensor outside a Module is data too
CONTAINERS = (dict, list, tuple, set, collections.deque)
PLAIN = (str, bytes, int, float, type(None), types.ModuleType, np.ndarray, np.generic)

Generator: TypeAlias = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
Key: TypeAlias = tuple[int, object]  # the id of what holds a variable, and its place in that
Kind = TypeVar("Kind")


def generators_of(*roots: object) -> list[Generator]:
    """Returns the random generators that the objects keep, in libraries' objects too."""
    found = (each for each in walk(roots, into_libraries=True) if isinstance(each, Generator))
    return [
        each
        for each in found
        if each is not torch.default_generator and not isinstance(each, random.SystemRandom)
    ]


def instances_of(kinds: tuple[type[Kind], ...], *roots: object) -> list[Kind]:
    """Returns what the objects keep of these kinds, in libraries' objects too, nearest first."""
    return [each for each in walk(roots, into_libraries=True) if isinstance(each, kinds)]


def array_sizes(root: object) -> set[int]:
    """Returns the number of elements of each tensor and numpy array that the object keeps."""
    held = (child for each in walk([root], into_libraries=True) for child in children(each))
    arrays = (each for each in held if isinstance(each, Tensor | np.ndarray))
    return {each.numel() if isinstance(each, Tensor) else each.size for each in arrays}


def variables(
    roots: Iterable[object], skipped: Iterable[object]
) -> Iterator[tuple[Key, str, float | Tensor]]:
    """Yields the numbers and tensors that the roots can reach, but not through the skipped.

    Each has the name of the nearest attribute or variable, or that of the Module which owns it.
    """
    known = {id(each) for each in walk(skipped, into_libraries=False, into_code=False)}
    for key, name, value in _named(roots, known):
        is_tensor = isinstance(value, Tensor) and id(value) not in known
        if isinstance(value, int | float) or (is_tensor and _is_plain_tensor(value)):
            yield key, name, value


def sequences(roots: Iterable[object]) -> Iterator[tuple[str, Sequence[object]]]:
    """Yields the lists, ranges and arrays that the roots can reach, named as in `variables`."""
    for _, name, value in _named(roots, ()):
        is_array = isinstance(value, Tensor | np.ndarray) and value.ndim > 0
        if is_array or isinstance(value, list | tuple | range):
            yield name, value


def _named(roots: Iterable[object], known: Container[int]) -> Iterator[tuple[Key, str, Any]]:
    names: dict[int, str] = {}
    registries: set[int] = set()  # of Modules, whose members go by the Module's name
    for holder in walk(roots, into_libraries=False, skipped=known):
        inherited = names.get(id(holder), "")
        if isinstance(holder, nn.Module):
            for registry in (holder._modules, holder._parameters, holder._buffers):
                registries.add(id(registry))
                names[id(registry)] = inherited
        for place, value in _places(holder):
            name = place if isinstance(place, str) and id(holder) not in registries else inherited
            names.setdefault(id(value), name)
            yield (id(holder), place), name or "a variable", value


def _is_plain_tensor(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta:
        return False
    return isinstance(tensor, nn.Parameter) or tensor.nbytes <= MAX_LOOSE_BYTES


def _places(holder: object) -> Iterable[tuple[object, Any]]:
    if isinstance(holder, dict | list | tuple) and not is_data(holder):
        return list(holder.items() if isinstance(holder, dict) else enumerate(holder))
    if isinstance(holder, types.FunctionType) and is_users_file(holder.__code__.co_filename):
        cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        held = [(name, content) for name, cell in cells for content in children(cell)]
        return held + [(name, holder.__globals__[name]) for name in global_names(holder)]
    return ()


def walk(
    roots: Iterable[object],
    into_libraries: bool,
    into_code: bool = True,
    skipped: Container[int] = (),
) -> Iterator[object]:
    waiting = collections.deque((root, 0) for root in roots)
    seen: dict[int, object] = {}  # holds them, so that no id is used twice
    while waiting and len(seen) < MAX_OBJECTS:
        value, depth = waiting.popleft()
        if isinstance(value, PLAIN) or id(value) in seen or id(value) in skipped:
            continue
        if not into_code and isinstance(value, type | types.FunctionType):
            continue
        seen[id(value)] = value
        yield value
        waiting.extend((each, depth) for each in children(value) if not isinstance(each, PLAIN))
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict) and not isinstance(value, Tensor | Generator):
            if isinstance(value, nn.Module | Dataset) or is_users_class(type(value)):
                # An open file moves on, so the object's note of its position must too.
                if into_libraries or not any(isinstance(v, io.IOBase) for v in attributes.values()):
                    waiting.extend([(attributes, depth), (type(value), depth)])
            elif into_libraries and depth < MAX_LIBRARY_DEPTH:
                waiting.append((attributes, depth + 1))


def children(value: object) -> Iterable[object]:
    if isinstance(value, CONTAINERS):
        if is_data(value):
            return ()
        return list(dict.values(value) if isinstance(value, dict) else value)
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, types.FunctionType):
        held = [value.__globals__[name] for name in global_names(value)]
        return [*(value.__closure__ or ()), value.__defaults__, *held]
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # an empty cell
            return [value.cell_contents]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type) and is_users_class(value):
        members = [member for name, member in vars(value).items() if name != "__annotations__"]
        return [*members, *value.__bases__]
    return ()


def is_data(value: object) -> bool:
    """Tells a container that is too large to look into, from a few of its items at each depth."""
    if not isinstance(value, CONTAINERS) or len(value) < MIN_DATA_ITEMS:
        return False
    return len(value) > MAX_ITEMS or _items_in(value, PROBED_DEPTH) > MAX_ITEMS


def _items_in(value: object, depth: int) -> int:
    """Estimates them by the first and the last. An object counts as ten plain values."""
    if isinstance(value, PLAIN) or callable(value) or isinstance(value, Dataset | nn.Parameter):
        return 1
    members = value if isinstance(value, CONTAINERS) else getattr(value, "__dict__", None)
    if not (depth and isinstance(members, CONTAINERS) and len(members)):
        return OBJECT_ITEMS
    items = dict.values(members) if isinstance(members, dict) else members
    if len(members) < MIN_DATA_ITEMS and isinstance(members, dict | tuple):  # a record
        return OBJECT_ITEMS + sum(_items_in(each, depth - 1) for each in items)
    ends = next(iter(items)), next(iter(items) if isinstance(items, set) else reversed(items))
    return OBJECT_ITEMS + len(members) * min(_items_in(each, depth - 1) for each in ends)


def global_names(function: types.FunctionType) -> list[str]:
    """Returns the globals that a user's function names. A library's are its own affair."""
    if not is_users_file(function.__code__.co_filename):
        return []
    return [name for name in names_in(function.__code__) if name in function.__globals__]


def names_in(code: types.CodeType) -> list[str]:
    """Returns the globals and attributes that the code names, in its inner functions too."""
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in names_in(each))]


def is_users_class(kind: type) -> bool:
    """Is false for the classes of Python, of installed libraries and of this package."""
    home = str(kind.__module__)
    if home.partition(".")[0] in sys.stdlib_module_names:
        return False
    return is_users_file(getattr(sys.modules.get(home), "__file__", None) or "")


@functools.cache
def is_users_file(path: str) -> bool:
    """Is false for the files of Python, of installed libraries and of this package."""
    system = (f"{PACKAGE}{os.sep}", f"{os.path.dirname(os.__file__)}{os.sep}", "<frozen")
    is_installed = {"site-packages", "dist-packages"} & set(path.split(os.sep))
    return not (is_installed or path.startswith(system))
