"""Names the parts of models and optimizers, so that a variable which refers to one still does."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from ray_ddp.engine.tracking.graph import memory_of
from ray_ddp.parallel.optimizers import parameters_of
from ray_ddp.recipe import Batch

Address = list[str | int]
Alias = tuple[str, Address] | tuple[str, Address, list[Batch]]


class Aliases:
    """A variable may hold a parameter group, an optimizer's state, or a view of a weight.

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
        if not isinstance(value, Tensor):
            return None
        for address, whole in self._memory.get(memory_of(value), ()):
            offset = value.storage_offset() - whole.storage_offset()
            if value.dtype == whole.dtype and 0 <= offset < whole.numel():
                view = [list(value.shape), value.stride(), offset, whole.stride()]
                return "alias", address, view
        return None

    def find(self, address: Sequence[Batch], view: Sequence[Batch] = ()) -> object:
        """Raises LookupError if it is not there, or if its memory is laid out in another way."""
        kind, name, *keys = address
        found: Batch
        if kind == "weight":
            found = self._weights()[name]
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
