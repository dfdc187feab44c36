"""Tells whether one piece of a user's code can change what another reads."""

import argparse
import dataclasses
import dis
import enum
import functools
import types
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from ray_ddp.utils.reachable import children, global_names, is_users_class, is_users_file, walk

CONSTANT = (tuple, types.FunctionType, types.MethodType, types.BuiltinFunctionType, enum.Enum)
STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
ANY_NAME = frozenset(["setattr", "__setattr__", "vars", "__dict__"])
# Everyone holds these packages' objects, such as a tokenizer, and nobody passes samples by them.
TOOLS = ("logging", "transformers", "tokenizers", "typing", "_abc", "ray_ddp")


def can_change(writers: Iterable[object], reader: object) -> bool:
    """Tells whether both reach one object that can change, or one variable that a writer sets."""
    found = list(walk(writers, into_libraries=False))
    functions = [each for each in found if isinstance(each, types.FunctionType)]
    codes = (each.__code__ for each in functions if each.__name__ != "__init__")
    assigned = {name for code in codes for name in _assigned(code)}
    read = list(walk([reader], into_libraries=True))
    fixed = {
        id(part)
        for each in read
        if _is_settings(each) and not (ANY_NAME & assigned or assigned.intersection(dir(each)))
        for part in (each, getattr(each, "__dict__", each), type(each))
    }
    return bool((set(_places(found, assigned)) - fixed).intersection(_places(read, assigned)))


def _places(found: Iterable[object], assigned: set[str]) -> Iterator[object]:
    """Yields the objects that can change, and the functions' variables of the assigned names."""
    for each in found:
        if isinstance(each, types.FunctionType):
            yield from ((id(each.__globals__), n) for n in global_names(each) if n in assigned)
            cells = zip(each.__code__.co_freevars, each.__closure__ or (), strict=True)
            yield from (id(cell) for name, cell in cells if name in assigned)
        yield from (id(value) for value in (each, *children(each)) if _is_mutable(value))


@functools.lru_cache(1024)
def _assigned(code: types.CodeType) -> frozenset[str]:
    """Returns the attributes and variables that the code assigns, and its ways to assign any."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname in STORES}
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return ANY_NAME.intersection(code.co_names).union(names, *map(_assigned, inner))


def _is_settings(value: object) -> bool:
    """Tells an object that changes only if one of its attributes is assigned."""
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, types.SimpleNamespace | argparse.Namespace)


def _is_mutable(value: object) -> bool:
    if isinstance(value, type):
        return is_users_class(value)
    if isinstance(value, types.ModuleType):
        path = getattr(value, "__file__", None)
        return bool(path and is_users_file(path))
    if isinstance(value, np.ndarray | torch.Tensor | torch.nn.Module | types.SimpleNamespace):
        return True
    if isinstance(value, CONSTANT) or type(value).__module__.partition(".")[0] in TOOLS:
        return False
    is_container = isinstance(value, list | dict | set) or hasattr(value, "append")
    return is_container or hasattr(value, "__dict__") or hasattr(value, "put")
