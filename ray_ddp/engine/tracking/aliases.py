"""Names the parts of models and optimizers, so that a variable which refers to one still does."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ray_ddp.engine.tracking.graph import memory_of
from ray_ddp.parallel.optimizers import parameters_of
from ray_ddp.recipe import Batch
from ray_ddp.utils.device import storage_address

Address = list[str | int]
Alias = tuple[object, ...]  # "alias", and then the arguments of `find`


class Aliases:
    """A variable may hold a group, an optimizer's state, a gradient or a view of a weight.

    `state_of` gives what this rank has of an optimizer's state, without a collective.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Mapping[str, Optimizer],
        state_of: Callable[[Optimizer], Mapping[Tensor, Batch]],
    ) -> None:
        self._model, self._optimizers, self._state_of = model, optimizers, state_of
        self._objects: dict[int, Address] = {}
        self._memory: dict[int, list[tuple[Address, Tensor]]] = {}

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        """`name` works in the block, in which nothing may change."""
        for address, value in self._parts():
            self._objects[id(value)] = address
            if isinstance(value, Tensor):
                self._memory.setdefault(memory_of(value), []).append((address, value))
        try:
            yield
        finally:
            self._objects, self._memory = {}, {}

    def name(self, value: Batch) -> Alias | None:
        """Returns None for an object of the variable's own."""
        if address := self._objects.get(id(value)):
            return "alias", address
        if isinstance(value, np.ndarray):
            alias = self.name(_as_tensor(value))
            return alias and (*alias, "numpy")
        if not isinstance(value, Tensor):
            return None
        for address, whole in self._memory.get(memory_of(value), ()):
            offset = value.storage_offset() - whole.storage_offset()
            if value.dtype == whole.dtype and 0 <= offset < whole.numel():
                view = [list(value.shape), value.stride(), offset, whole.stride()]
                return "alias", address, view
        return None

    def find(self, address: Sequence[Batch], view: Sequence[Batch] = (), form: str = "") -> Batch:
        """Raises LookupError if it is not there, or if its memory is laid out in another way."""
        if form == "numpy":
            if not (tensor := self.find(address, view)).is_cpu:
                raise LookupError(address)
            return tensor.numpy()
        kind, name, *keys = address
        found: Batch
        if kind == "weight":
            found = self._weights()[name]
        elif kind == "gradient":
            weight = self._weights()[name]  # which has none on the way back to the saved step
            found = torch.zeros_like(weight) if weight.grad is None else weight.grad
        elif kind == "groups":
            found = self._optimizers[name].param_groups
        else:
            found = (optimizer := self._optimizers[name]).state
            if keys:
                found = found.get(parameters_of(optimizer)[keys.pop(0)], {})
        for key in keys:
            found = found[key]
        if not view:
            return found
        shape, stride, offset, whole_stride = view
        if (tuple(shape), tuple(stride), offset) == (found.shape, tuple(whole_stride), 0):
            return found.detach()
        if found.stride() != tuple(whole_stride):
            raise LookupError(name)
        return found.detach().as_strided(shape, stride, found.storage_offset() + offset)

    def _weights(self) -> dict[str, Tensor]:
        return dict([*self._model.named_parameters(), *self._model.named_buffers()])

    def _parts(self) -> Iterator[tuple[Address, object]]:
        for name, weight in self._weights().items():
            yield ["weight", name], weight
            if weight.is_leaf and weight.grad is not None:
                yield ["gradient", name], weight.grad
        for name, optimizer in self._optimizers.items():
            yield ["groups", name], optimizer.param_groups
            for number, group in enumerate(optimizer.param_groups):
                yield ["groups", name, number], group
            yield ["state", name], optimizer.state
            state = self._state_of(optimizer)
            for number, parameter in enumerate(parameters_of(optimizer)):
                if own := state.get(parameter):
                    yield ["state", name, number], own
                    for key, each in own.items():
                        if isinstance(each, Tensor):
                            yield ["state", name, number, key], each


def _as_tensor(array: np.ndarray) -> Tensor | None:
    """Returns the same view of the tensor whose memory the array looks at, if there is one."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, Tensor) or owner.numpy().dtype != array.dtype:
        return None
    if min(array.strides, default=0) < 0:  # which torch has no view for
        return None
    offset = (array.ctypes.data - storage_address(owner)) // array.itemsize
    return owner.as_strided(array.shape, [n // array.itemsize for n in array.strides], offset)
