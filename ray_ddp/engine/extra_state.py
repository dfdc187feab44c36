"""Plain attributes of layers that change during a run, such as a dropout rate that is annealed."""

import copy
import enum
import inspect
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ray_ddp.callback import StateDict
from ray_ddp.parallel.checksum import checksum
from ray_ddp.utils.logs import warn_once
from ray_ddp.utils.snapshot import overwrite

MAX_TENSOR_BYTES = 1 << 20
MAX_ITEMS = 1000  # of a list, tuple or dict, at all depths together. A dict's entry is three
IN_PLACE = "[:]"  # after the name of an attribute whose content was changed
PLAIN = (bool, int, float, str, type(None))
TORCHS_OWN = frozenset(vars(nn.Module()))

Mutable: TypeAlias = list | dict | np.ndarray | Tensor
Contents: TypeAlias = list[tuple[Mutable, Mutable]]  # each value, and a copy of it


class Attributes:
    """Numbers, small tensors and short lists that no `state_dict` has, as a part of the state.

    A layer that has also changed an attribute of another kind is left out. That is a cache, which
    the numbers describe.
    """

    def __init__(self, trained: nn.Module) -> None:
        self._trained = trained
        self._at_start = {name: dict(vars(layer)) for name, layer in trained.named_modules()}
        stored = {_memory_of(tensor) for tensor in (*trained.parameters(), *trained.buffers())}
        self._mutable = [
            value
            for attributes in self._at_start.values()
            for key, value in attributes.items()
            if key not in TORCHS_OWN and isinstance(value, Mutable) and _can_be_saved(value)
            # A view of a weight, and a tensor that is trained, are other parts' to save.
            if _memory_of(value) not in stored and not getattr(value, "requires_grad", False)
        ]
        self._first_contents = {id(value): content for value, content in self.contents()}

    def state_dict(self) -> StateDict:
        state = {}
        for name, layer in self._trained.named_modules():
            before, changed, edited = self._at_start.get(name, {}), {}, {}
            for key, value in vars(layer).items():
                if key != "training" and not (key in before and _is_same(before[key], value)):
                    changed[key] = value
                elif not _equals(self._first_contents.get(id(value), value), value):
                    edited[key + IN_PLACE] = value
            if lost := [
                key for key, value in changed.items() if key[0] != "_" and _is_setting(value)
            ]:
                warn_once(
                    f"Warning: no checkpoint holds {name}.{lost[0]}, which changed during the run. "
                    "Keep it as a number or text, or set it again in a callback's on_start."
                )
            if all(map(_can_be_saved, edited.values())):
                changed |= edited
            if changed and all(map(_can_be_saved, changed.values())):
                state[name] = {
                    key: value.detach() if isinstance(value, Tensor) else value
                    for key, value in changed.items()
                }
        return state

    def load_state_dict(self, state: StateDict) -> None:
        device = next(self._trained.parameters()).device
        for name, attributes in state.items():
            own = vars(self._trained.get_submodule(name))
            for marked, value in attributes.items():
                key = marked.removesuffix(IN_PLACE)
                # In place, since other layers or a callback may hold the same object.
                if not (key != marked and _fill(own.get(key), value)):
                    own[key] = value.to(device) if isinstance(value, Tensor) else value

    def contents(self) -> Contents:
        """Returns what `put_back` needs to undo changes that are made in place."""
        return [(value, _copy(value)) for value in self._mutable if _can_be_saved(value)]

    def put_back(self, contents: Contents) -> None:
        for value, content in contents:
            if not _equals(content, value):
                _fill(value, content)


def _memory_of(value: Mutable) -> int:
    held = value.base if isinstance(value, np.ndarray) else value
    is_plain = type(held) in (Tensor, nn.Parameter)
    if is_plain and isinstance(held, Tensor) and held.layout is torch.strided:
        return held.untyped_storage().data_ptr()
    return id(value)


def _copy(value: Mutable) -> Mutable:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _fill(target: object, content: Mutable) -> bool:
    """Gives the target that content, and tells whether it could."""
    if isinstance(target, list) and isinstance(content, list):
        target[:] = content
    elif isinstance(target, dict) and isinstance(content, dict):
        target.clear()
        target.update(content)
    elif isinstance(target, Tensor) and isinstance(content, Tensor):
        if target.shape == content.shape:
            overwrite(target.data, content.to(target.device))
        return target.shape == content.shape
    elif isinstance(target, np.ndarray) and target.shape == getattr(content, "shape", None):
        target[...] = content
    else:
        return False
    return True


def _is_setting(value: object) -> bool:
    """Tells whether a value that cannot be saved is surely no cache."""
    return isinstance(value, enum.Enum) or inspect.isroutine(value)


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in (int, float) and one == other)


def _equals(first: object, now: object) -> bool:
    if first is now:
        return True
    if isinstance(first, Tensor) and isinstance(now, Tensor):
        return first.shape == now.shape and checksum([first]) == checksum([now])
    if isinstance(first, np.ndarray) and isinstance(now, np.ndarray):
        return first.tobytes() == now.tobytes()
    return _can_be_saved(now) and first == now


def _can_be_saved(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_sparse or value.is_meta) and value.nbytes <= MAX_TENSOR_BYTES
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf" and value.nbytes <= MAX_TENSOR_BYTES
    items = [value]
    for item in items:  # which grows
        if type(item) in (list, tuple, dict) and isinstance(item, list | tuple | dict):
            if len(items) + len(item) > MAX_ITEMS:
                return False
            items += item.items() if isinstance(item, dict) else item
        elif not (type(item) in PLAIN or isinstance(item, np.floating | np.integer | np.bool_)):
            return False
    return True
