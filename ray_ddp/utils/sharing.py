"""Tells whether one piece of a user's code can change what another reads."""

import dis
import enum
import functools
import types
from collections.abc import Iterable

import numpy as np
import torch

from ray_ddp.utils.reachable import children, global_names, is_users_class, is_users_file, walk

CONSTANT = (tuple, types.FunctionType, types.MethodType, types.BuiltinFunctionType, enum.Enum)
# Everyone holds these packages' objects, such as a tokenizer, and nobody passes samples by them.
TOOLS = ("logging", "transformers", "tokenizers", "typing", "_abc", "ray_ddp")


def can_change(writers: Iterable[object], reader: object) -> bool:
    """Tells whether both reach one object that can change, or one global that a writer sets."""
    read = set(_reach([reader], into_libraries=True, sets=False))
    return not read.isdisjoint(_reach(writers, into_libraries=False, sets=True))


def _reach(roots: Iterable[object], into_libraries: bool, sets: bool) -> Iterable[object]:
    for each in walk(roots, into_libraries):
        if isinstance(each, types.FunctionType):
            assigned = _assigned(each.__code__) if sets else None
            names = (n for n in global_names(each) if assigned is None or n in assigned[0])
            yield from ((id(each.__globals__), name) for name in names)
            cells = zip(each.__code__.co_freevars, each.__closure__ or (), strict=True)
            yield from (id(cell) for name, cell in cells if assigned is None or name in assigned[1])
        yield from (id(value) for value in (each, *children(each)) if _is_mutable(value))


@functools.lru_cache(1024)
def _assigned(code: types.CodeType) -> tuple[set[str], set[str]]:
    """Returns the globals and the closure's variables that the code assigns."""
    steps = list(dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    cells = {step.argval for step in steps if step.opname == "STORE_DEREF"}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names, cells = names | _assigned(inner)[0], cells | _assigned(inner)[1]
    return names, cells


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
