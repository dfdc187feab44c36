"""Tells what a block has changed in a user's objects, and undoes it."""

import bisect
import collections
import contextlib
import functools
import random
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ray_ddp.utils import paging
from ray_ddp.utils.reachable import MAX_ITEMS, MAX_LOOSE_BYTES, children, global_names, walk

EAGER_BYTES = 1 << 20  # a larger tensor is copied only before a write, where those are watched
MISSING = object()

Contents = dict[Hashable, object]


class Change(NamedTuple):
    name: str  # of the attribute or variable, if it has one
    value: object


class _Holder(NamedTuple):
    """An object that can change: how to read all that it holds, and how to put that back."""

    owner: object
    read: Callable[[], Contents]
    write: Callable[[Contents], object]


class _TensorState:
    def __init__(self, tensor: Tensor, copies: bool) -> None:
        self.tensor, self.memory, self.trainable = tensor, _local(tensor), tensor.requires_grad
        self.gradient = tensor.grad
        self.values: Tensor | None = None
        if copies:
            self.copy()

    def copy(self) -> None:
        if self.values is None:
            self.values = paging.copy_of(self.memory, "cpu")

    def has_moved(self) -> bool:
        now = _local(self.tensor)
        return (now.data_ptr(), now.shape) != (self.memory.data_ptr(), self.memory.shape)

    def is_overwritten(self) -> bool:
        if self.values is None:
            return False
        now = self.memory.cpu()
        return not (now.equal(self.values) or ((now == self.values) | now.isnan()).all())

    def restore(self) -> None:
        if self.has_moved():
            self.tensor.data = self.memory
        if self.values is not None and self.is_overwritten():
            overwrite(self.memory.data, self.values)
        if self.tensor.requires_grad != self.trainable:
            self.tensor.requires_grad_(self.trainable)
        self.tensor.grad = self.gradient


class Snapshot:
    """The attributes, closures, globals, generators, arrays and tensors that some objects reach.

    It follows Modules, Datasets, containers, and the user's own classes and functions. It copies
    weights and large tensors only when a block that it is `watching` is about to write to them.
    """

    def __init__(
        self, roots: Iterable[object], values: bool = True, without: Iterable[object] = ()
    ) -> None:
        """Without `values`, it leaves out what lies in tensors and arrays."""
        left_out = set(map(id, without))
        found = [each for each in walk(roots, into_libraries=False) if id(each) not in left_out]
        held = [child for each in found for child in children(each)] if values else []
        arrays = {id(each): each for each in held if _is_small_array(each)}
        holders = filter(None, map(_holder_of, [*found, *arrays.values()]))
        self._holders = [(each, each.read()) for each in holders]
        self._tensors = [
            _TensorState(each, each.nbytes <= EAGER_BYTES and not isinstance(each, nn.Parameter))
            for each in (found if values else ())
            if isinstance(each, Tensor) and each.is_leaf and _is_dense(each)
        ]

    def copy_weights(self) -> None:
        """Copies the weights now, for a block that is not watched."""
        for each in self._tensors:
            if isinstance(each.tensor, nn.Parameter) or each.tensor.nbytes <= MAX_LOOSE_BYTES:
                each.copy()

    def watching(self) -> contextlib.AbstractContextManager[object]:
        return _CopyOnWrite(self._tensors)

    def changes(self) -> dict[Hashable, Change]:
        """Returns what differs now. A tensor that changed in place goes by its id."""
        found: dict[Hashable, Change] = {}
        for holder, before in self._holders:
            now = holder.read()
            for key in [*now, *before.keys() - now.keys()]:
                if not _is_same(before.get(key, MISSING), value := now.get(key, MISSING)):
                    found[id(holder.owner), key] = Change(
                        key if isinstance(key, str) else "", value
                    )
        for each in self._tensors:
            if each.has_moved() or each.is_overwritten():
                found[id(each.tensor)] = Change("", _local(each.tensor).clone())
            if each.tensor.requires_grad != each.trainable:
                found[id(each.tensor), "frozen"] = Change("requires_grad", each.trainable)
        return found

    def written(self) -> set[Hashable]:
        """Returns the keys of `changes`, and of weights that were given their own values."""
        copied = (each.tensor for each in self._tensors if each.values is not None)
        return {*self.changes(), *(id(each) for each in copied if isinstance(each, nn.Parameter))}

    def restore(self) -> None:
        for holder, before in self._holders:
            now = holder.read()
            if [*now] != [*before] or not all(map(_is_same, now.values(), before.values())):
                holder.write(before)
        for each in self._tensors:
            each.restore()


@contextlib.contextmanager
def unchanged(*roots: object, tensors: bool = True) -> Iterator[None]:
    """Undoes what the block does to the roots. With `tensors`, it first copies their values."""
    snapshot = Snapshot(roots, tensors)
    snapshot.copy_weights()
    try:
        yield
    finally:
        snapshot.restore()


@torch.no_grad()
def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Is `copy_`, and also takes an expanded tensor, whose elements share memory."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor, values = tensor.narrow(axis, 0, 1), values.narrow(axis, 0, 1)
    tensor.copy_(values)


class _CopyOnWrite(TorchDispatchMode):
    """Sees writes through `data` and views too, which no version shows."""

    supports_higher_order_operators = True

    def __init__(self, states: Sequence[_TensorState]) -> None:
        super().__init__()
        waiting = (each for each in states if each.values is None)
        self._states = sorted(waiting, key=lambda each: each.memory.data_ptr())
        self._starts = [each.memory.data_ptr() for each in self._states]

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        for place, name in _written_arguments(func):
            given = args[place] if place < len(args) else kwargs.get(name)
            for each in given if isinstance(given, list | tuple) else [given]:
                if isinstance(each, Tensor) and _is_dense(each):
                    self._before_write(_local(each).data_ptr())
        return func(*args, **kwargs)

    def _before_write(self, address: int) -> None:
        if last := bisect.bisect_right(self._starts, address):
            first = bisect.bisect_left(self._starts, self._starts[last - 1])
            for each in self._states[first:last]:
                if address < each.memory.data_ptr() + each.memory.nbytes:
                    each.copy()


@functools.cache
def _written_arguments(func: object) -> list[tuple[int, str]]:
    arguments = enumerate(getattr(getattr(func, "_schema", None), "arguments", ()))
    return [(n, each.name) for n, each in arguments if each.alias_info and each.alias_info.is_write]


def _holder_of(value: object) -> _Holder | None:
    if isinstance(value, dict | list | set | collections.deque):
        if len(value) > MAX_ITEMS:
            return None
        return _Holder(value, functools.partial(_items, value), functools.partial(_refill, value))
    if isinstance(value, types.FunctionType) and (names := global_names(value)):
        space = value.__globals__
        return _Holder(
            space,
            lambda: {name: space.get(name) for name in names},
            lambda old: space.update({str(k): v for k, v in old.items()}),
        )
    if isinstance(value, types.CellType) and children(value):
        return _single(
            value, lambda: value.cell_contents, functools.partial(setattr, value, "cell_contents")
        )
    if isinstance(value, np.ndarray):
        return _single(value, value.copy, functools.partial(np.copyto, value))
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _single(value, lambda: bits.state, functools.partial(setattr, bits, "state"))
    if isinstance(value, np.random.RandomState | torch.Generator):
        return _single(value, value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _single(value, value.getstate, value.setstate)
    return None


def _single(owner: object, read: Callable[[], object], write: Callable[..., object]) -> _Holder:
    """Returns a holder of one value. A copy that equals the one before counts as the same."""
    last = [read()]

    def contents() -> Contents:
        now = read()
        if isinstance(owner, types.CellType) or not _equals(now, last[0]):
            return {0: now}
        return {0: last[0]}

    return _Holder(owner, contents, lambda before: write(before[0]))


def _equals(one: object, other: object) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.equal(other)
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.tobytes() == other.tobytes()
    if isinstance(one, dict | tuple) and isinstance(other, dict | tuple):
        return all(map(_equals, _items(one).values(), _items(other).values()))
    return one == other


def _items(container: dict | list | tuple | set | collections.deque) -> Contents:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _refill(container: dict | list | set | collections.deque, contents: Contents) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in contents.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(contents.values())
    else:
        container.extend(contents.values())


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in (int, float) and one == other)


def _is_small_array(value: object) -> bool:
    is_plain = type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject
    return is_plain and value.nbytes <= MAX_LOOSE_BYTES  # type: ignore[attr-defined]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)


def _local(tensor: Tensor) -> Tensor:
    """Returns the memory that this process holds of a tensor, also of a DTensor."""
    return getattr(tensor, "_local_tensor", tensor).detach()
