"""Finds the tensors of a recipe that are on the CPU and are needed on the GPU, and moves them.

Class weights in a closure and a loss that a step calls are such. A tensor counts only once an
operation has refused it, so one that is used on the CPU on purpose stays there.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ray_ddp.errors import InputError
from ray_ddp.reachable import objects_of


class Strays(TorchFunctionMode):
    """Run a pass inside it, and afterwards call `move`. `roots` are the functions that it calls."""

    def __init__(self, roots: Iterable[object], device: torch.device) -> None:
        super().__init__()
        self._device, reached = device, objects_of(roots)
        self._modules = [each for each in reached if isinstance(each, nn.Module)]
        self._held = {id(each): each for each in reached if _is_on_cpu(each)}
        # Each tensor that was computed from held ones, and the ids of those.
        self._origins = {key: (tensor, {key}) for key, tensor in self._held.items()}
        self._needed: set[int] = set()

    @property
    def are_possible(self) -> bool:
        return bool(self._held)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        origins = {key for each in given for key in self._origins.get(id(each), (None, ()))[1]}
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError:
            if not (origins and any(each.device == self._device for each in given)):
                raise
            args, kwargs = tree_map_only(Tensor, self._lent, (args, kwargs))
            result = func(*args, **(kwargs or {}))
            self._needed |= origins
        if origins:
            made = filter(_is_on_cpu, tree_leaves(result))
            self._origins |= {id(t): (t, origins) for t in made if id(t) not in self._held}
        return result

    def move(self, used_on_cpu: Iterable[object]) -> None:
        """Also moves the rest of a Module. Raises InputError if `used_on_cpu` can reach one."""
        for module in self._modules:
            own = set(map(id, (*module.parameters(), *module.buffers()))) & self._held.keys()
            self._needed |= own if own & self._needed else set()
        needed = [self._held[key] for key in self._needed]
        for shared in objects_of(used_on_cpu) if needed else ():
            if id(shared) in self._needed and isinstance(shared, Tensor):
                raise InputError(
                    f"a tensor of shape {tuple(shared.shape)} is used with the batch on the GPU, "
                    "and by the data, collate or score on the CPU. Where it meets the batch, write "
                    "tensor.to(outputs.device)."
                )
        for tensor in needed:
            tensor.data = tensor.data.to(self._device)

    def _lent(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device) if id(tensor) in self._origins else tensor


@contextlib.contextmanager
def returned_to_cpu(roots: Iterable[object]) -> Iterator[None]:
    """Takes back what the block has moved, since the recipe may be used again in this process."""
    held = list(filter(_is_on_cpu, objects_of(roots)))
    try:
        yield
    finally:
        with contextlib.suppress(RuntimeError):  # a GPU that has failed gives nothing back
            for tensor in held:
                if not tensor.is_cpu:
                    tensor.grad, tensor.data = None, tensor.data.cpu()


def _is_on_cpu(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_cpu and value.layout is torch.strided
