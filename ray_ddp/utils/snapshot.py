"""Undoes what a trial does to a user's objects."""

import collections
import contextlib
import functools
import random
import types
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ray_ddp.utils import paging
from ray_ddp.utils.reachable import MAX_ITEMS, MAX_LOOSE_BYTES, children, global_names, walk

Undo: TypeAlias = Callable[[], object]


@contextlib.contextmanager
def unchanged(*roots: object, tensors: bool = True) -> Iterator[None]:
    """Undoes what the block does to the roots' attributes, closures, globals and generators.

    It follows Modules, Datasets, containers, and the user's own classes and functions. With
    `tensors` it also puts their values back, from a copy on the CPU.
    """
    found = list(walk(roots, into_libraries=False))
    undo = [step for each in found for step in _undoers(each)]
    if tensors:
        modules = (each for each in found if isinstance(each, nn.Module))
        owned = {id(t) for m in modules for t in (*m.parameters(False), *m.buffers(False))}
        undo += [
            _tensor_undoer(each)
            for each in found
            if isinstance(each, Tensor)
            and each.layout == torch.strided
            and not each.is_meta
            and (id(each) in owned or each.nbytes <= MAX_LOOSE_BYTES)
        ]
    try:
        yield
    finally:
        for step in undo:
            step()


@torch.no_grad()
def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Is `copy_`, and also takes an expanded tensor, whose elements share memory."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor, values = tensor.narrow(axis, 0, 1), values.narrow(axis, 0, 1)
    tensor.copy_(values)


def _undoers(value: object) -> Iterator[Undo]:
    if isinstance(value, dict | list | set | collections.deque) and len(value) <= MAX_ITEMS:
        yield functools.partial(_refill, value, _items(value))
    elif isinstance(value, types.FunctionType):
        before = {name: value.__globals__[name] for name in global_names(value)}
        yield functools.partial(value.__globals__.update, before)
    elif isinstance(value, types.CellType):
        for content in children(value):
            yield functools.partial(setattr, value, "cell_contents", content)
    elif isinstance(value, np.random.Generator):
        yield functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, np.random.RandomState | torch.Generator):
        yield functools.partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield functools.partial(value.setstate, value.getstate())


def _items(container: dict | list | set | collections.deque) -> list[object]:
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return list(container)


def _refill(container: dict | list | set | collections.deque, items: list[object]) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _tensor_undoer(tensor: Tensor) -> Undo:
    memory, values = tensor.detach(), paging.copy_of(tensor, "cpu")
    trainable, gradient = tensor.requires_grad, tensor.grad if tensor.is_leaf else None

    def undo() -> None:
        if not tensor.is_leaf:
            return
        if (tensor.data_ptr(), tensor.shape) != (memory.data_ptr(), memory.shape):
            tensor.data = memory
        if not torch.equal(tensor.detach().cpu(), values):
            overwrite(tensor, values)
        if tensor.requires_grad != trainable:
            tensor.requires_grad_(trainable)
        tensor.grad = gradient

    return undo
