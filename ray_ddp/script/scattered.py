"""A large tensor of a batch whose rows stay with the ranks that read them, for `run.backward`."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ray_ddp.data import nested
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch


class ScatteredTensor(Tensor):
    """Has the whole batch's shape. Any use but a copy to a device gathers its values."""

    own: Tensor
    counts: Sequence[int]  # of each rank's rows
    gathered: Tensor | None
    _world: World
    _on_gathering: Callable[[], None]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, own: Tensor, counts: Sequence[int], world: World, on_gathering: Callable[[], None]
    ) -> "ScatteredTensor":
        shape = sum(counts), *own.shape[1:]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=own.dtype, device=own.device)
        self.own, self.counts, self.gathered = own, counts, None
        self._world, self._on_gathering = world, on_gathering
        return self

    def whole(self) -> Tensor:
        """Every rank must make the first call."""
        if self.gathered is None:
            self._on_gathering()
            self.gathered = self._world.all_gather_rows(self.own, self.counts)
        return self.gathered

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Batch],
        types: object,
        args: Sequence[Batch] = (),
        kwargs: Mapping[str, Batch] | None = None,
    ) -> Batch:
        first = args[0] if args else None
        if (
            func is torch.ops.aten._to_copy.default
            and isinstance(first, cls)
            and first.is_scattered
        ):
            own = func(first.own, **(kwargs or {}))
            return cls(own, first.counts, first._world, first._on_gathering)
        given, named = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*given, **named)

    @property
    def is_scattered(self) -> bool:
        return self.gathered is None


def _on_whole(name: str) -> Callable[..., Batch]:
    @functools.wraps(getattr(Tensor, name))
    def method(self: ScatteredTensor, *args: Batch, **kwargs: Batch) -> Batch:
        return getattr(self.whole(), name)(*args, **kwargs)

    return method


# These read the memory without an operator.
for _name in (
    "numpy",
    "tolist",
    "data_ptr",
    "__array__",
    "__repr__",
    "__reduce_ex__",
    "__deepcopy__",
):
    setattr(ScatteredTensor, _name, _on_whole(_name))


def is_scattered(tensor: Tensor) -> bool:
    return isinstance(tensor, ScatteredTensor) and tensor.is_scattered


def gathered(tree: Batch) -> Batch:
    """Returns it with ordinary tensors. Every rank must call it."""
    if not any(isinstance(tensor, ScatteredTensor) for _, tensor in nested.tensors(tree)):
        return tree
    return nested.map_tensors(lambda t: t.whole() if isinstance(t, ScatteredTensor) else t, tree)
