"""Finds on the host a bad index or probability, which on CUDA would fail every later call.

A trial gives the user's code other batches than it was written for, and must survive its errors.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ray_ddp.recipe import Batch

# Each takes (tensor, axis, indices).
ALONG_AN_AXIS = (
    "gather",
    "scatter",
    "index_select",
    "index_add",
    "index_copy",
    "index_fill",
    "index_reduce",
)


class RangeChecks(TorchDispatchMode):
    """Raises IndexError in place of an operation that would meet such a value on the device."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Batch] = (),
        kwargs: Mapping[str, Batch] | None = None,
    ) -> object:
        for values, low, high in _bounds(_name_of(func), args):
            if not values.is_cpu and not ((values >= low) & (values <= high)).all():
                raise IndexError(f"{_name_of(func)} got a value outside {low} to {high}")
        return func(*args, **(kwargs or {}))


@functools.cache
def _name_of(func: object) -> str:
    return getattr(getattr(func, "overloadpacket", None), "__name__", "").strip("_")


def _bounds(name: str, args: Sequence[Batch]) -> Iterator[tuple[Tensor, float, float]]:
    """Yields the arguments that have a range, each with its least and greatest value."""
    if name in ("index", "index_put", "index_put_impl"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[axis], args[0].shape[axis] - 1
            axis += index.ndim if is_mask else 1
    elif name.startswith(ALONG_AN_AXIS) and not name.endswith("backward") and args[0].ndim:
        length = args[0].shape[args[1]]
        yield args[2], -length * (name == "index_fill"), length - 1
    elif name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        yield args[1], 0, len(args[0]) - 1
    elif name == "take":
        yield args[1], -args[0].numel(), args[0].numel() - 1
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        yield args[1].where(args[1] != args[4], 0), 0, args[0].shape[min(1, args[0].ndim - 1)] - 1
    elif name == "binary_cross_entropy":
        yield from ((each, 0, 1) for each in args[:2])
    elif name == "multinomial":
        yield args[0], 0, torch.finfo(args[0].dtype).max
        yield args[0].sum(-1), torch.finfo(args[0].dtype).tiny, torch.inf
    elif name == "assert_async":
        yield args[0].bool(), 1, 1
