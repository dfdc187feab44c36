"""Stores numpy's values as tensors and Python's own, and gives them back as they were."""

import collections
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch.optim import Optimizer

from ray_ddp.callback import StateDict

# An attribute of the outermost OrderedDict, like torch's `_metadata`, so readers see no new key.
TABLE = "_numpy"
Kind: TypeAlias = tuple[str, str, tuple[int, ...]]  # "scalar", "array" or "dtype"; dtype; shape


def without_numpy(state: object) -> object:
    """Returns a dict with numpy's numbers, text and arrays of them replaced, or else the state."""
    table: dict[str, Kind] = {}

    def replace(value: object, path: str) -> object:
        if isinstance(value, np.dtype) and _is_simple(value):
            table[path] = "dtype", value.str, ()
        elif isinstance(value, np.generic) and _is_simple(value.dtype):
            table[path] = "scalar", value.dtype.str, ()
        elif type(value) is np.ndarray and _is_simple(value.dtype):
            table[path] = "array", value.dtype.str, value.shape
        else:
            return value
        return _plain(value)

    plain = _mapped(state, replace)
    if not table or not isinstance(plain, dict):
        return state
    marked = plain if isinstance(plain, collections.OrderedDict) else collections.OrderedDict(plain)
    setattr(marked, TABLE, table)
    return marked


def with_numpy(state: object) -> object:
    """Is the inverse of `without_numpy`."""
    table: dict[str, Kind] = getattr(state, "__dict__", {}).pop(TABLE, {})

    def restore(value: object, path: str) -> object:
        if path not in table:
            return value
        kind, dtype, shape = table[path]
        if kind == "dtype":
            return np.dtype(dtype)
        array = np.asarray(value.numpy() if isinstance(value, torch.Tensor) else value, dtype)
        return array[()] if kind == "scalar" else array.reshape(shape)

    return _mapped(state, restore) if table else state


@dataclass
class _Hidden:
    array: np.ndarray


def load_optimizer(optimizer: Optimizer, state: StateDict) -> None:
    """Is `load_state_dict`, which by itself takes a parameter's array for a list, and fails.

    The state also takes its parameter's memory layout, which a fused optimizer counts on.
    """
    own = state.get("state")
    hidden = _mapped(own, lambda v, _: _Hidden(v) if isinstance(v, np.ndarray) else v)
    optimizer.load_state_dict(state if hidden is own else state | {"state": hidden})
    for key, held in optimizer.state.items():
        optimizer.state[key] = _mapped(held, functools.partial(_restored, key))


def _restored(parameter: object, value: object, _path: str) -> object:
    if isinstance(value, _Hidden):
        return value.array
    if isinstance(value, torch.Tensor) and isinstance(parameter, torch.Tensor):
        is_image = value.ndim == 4 and value.layout is parameter.layout is torch.strided
        if is_image and value.shape == parameter.shape and value.stride() != parameter.stride():
            return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
    return value


def _is_simple(dtype: np.dtype) -> bool:
    return dtype.kind in "biufcU" and dtype.char not in "gG"  # torch has no long double


def _plain(value: object) -> object:
    if isinstance(value, np.dtype):
        return value.str
    if isinstance(value, np.ndarray) and value.dtype.kind != "U":
        return torch.from_numpy(np.array(value, f"={value.dtype.kind}{value.itemsize}"))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _mapped(value: object, change: Callable[[object, str], object], path: str = "") -> object:
    """Changes keys and values at any depth, and copies only containers in which one has changed."""
    if (changed := change(value, path)) is not value:
        return changed
    if isinstance(value, dict):
        pairs = [
            (_mapped(key, change, f"{place}:"), _mapped(item, change, place))
            for key, item in value.items()
            for place in [f"{path}[{_mapped(key, lambda each, _: _plain(each))!r}]"]
        ]
        if all(k is key and v is value[key] for (k, v), key in zip(pairs, value, strict=True)):
            return value
        rebuilt = copy.copy(value)
        rebuilt.clear()
        for key, item in pairs:  # a Counter's update would count the pairs
            rebuilt[key] = item
        return rebuilt
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        items = [_mapped(item, change, f"{path}[{number}]") for number, item in enumerate(value)]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(items)
    return value
