"""Finds the units whose weights can be gathered in autocast's type, with no change to any bit.

Those are weights that a pass only ever hands to an operation which rounds them to that type.
FSDP's own mixed precision would also round norms and embeddings, and whatever runs in float32.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from ray_ddp.parallel.sharding.units import READING, shares_memory

CASTING = {
    functional.linear, functional.conv1d, functional.conv2d, functional.conv3d, torch.addmm,
    torch.mm, torch.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__,
}  # fmt: skip
EXACT_SHARE = 0.01  # of a unit's bytes, that may stay whole so that the rest can be rounded


class CastWatch(TorchFunctionMode):
    """Notes how the model's float32 parameters and their views are used."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = WeakTensorKeyDictionary()
        self._names.update((p, n) for n, p in model.named_parameters() if p.dtype is torch.float32)
        self.cast, self.exact = set[str](), set[str]()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        made = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        given = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
        for weight in [each for each in given if each in self._names]:
            name = self._names[weight]
            if made and all(shares_memory(each, weight) for each in made):
                self._names.update((each, name) for each in made)
            elif _casts(func, weight):
                self.cast.add(name)
            elif made or func in READING:
                self.exact.add(name)
        return result


def _casts(func: Callable[..., object], weight: Tensor) -> bool:
    # Attention's only other parameters are `bias_k` and `bias_v`, which have three axes.
    projects = func is functional.multi_head_attention_forward and weight.ndim < 3
    return (func in CASTING or projects) and torch.is_autocast_enabled(weight.device.type)


def rounded_units(
    model: nn.Module, units: Sequence[str], kept_whole: Collection[Tensor], cast: Collection[str]
) -> Iterator[tuple[str, list[Tensor]]]:
    """Yields each unit that can be rounded, with the few parameters that must then stay whole."""
    taken, names = set(kept_whole), {p: name for name, p in model.named_parameters()}
    for unit in units:
        own = [p for p in model.get_submodule(unit).parameters() if p not in taken]
        taken.update(own)
        exact: list[Tensor] = [p for p in own if names[p] not in cast]
        if sum(p.nbytes for p in exact) < EXACT_SHARE * sum(p.nbytes for p in own):
            yield unit, exact
