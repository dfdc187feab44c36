"""Finds out whether an optimizer takes the same step when each rank updates only its share.

Copies of it take a few steps on small stand-ins for its parameters, whole and in shares.
"""

import collections
import copy
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ray_ddp.data.seeding import preserved_generators, seed_all
from ray_ddp.errors import InputError
from ray_ddp.parallel.optimizers import Optimizers, has_hooks, parameters_of

STEPS, SIDE = 8, 34  # some optimizers factor the state of matrices from 32 rows on


class _Share(NamedTuple):
    """What one of three ranks holds. The last holds nothing, as a real one may."""

    rank: int
    by_rows: bool

    def owns(self, number: int) -> bool:
        return self.by_rows or number % 2 == self.rank

    def cut(self, tensor: Tensor) -> Tensor:
        if not (self.by_rows and tensor.ndim):
            return tensor
        half = -(-len(tensor) // 2)
        return tensor[self.rank * half : (self.rank + 1) * half]


def refuse_inseparable(optimizers: Optimizers, by_rows: bool) -> None:
    """Raises InputError unless whole parameters, or `by_rows` their rows, can be shared out."""
    for optimizer in optimizers.named.values():
        name = type(optimizer).__name__
        refuse_hooks([optimizer])
        with preserved_generators(), torch.no_grad():
            if _is_separable(optimizer, by_rows):
                continue
            if by_rows and _is_separable(optimizer, by_rows=False):
                raise InputError(
                    f"--shard full cannot split {name}, whose step needs each parameter whole. Use "
                    "--shard optimizer, or one that goes element by element, as AdamW does."
                )
        raise InputError(
            f"--shard cannot split {name}, whose step goes by all parameters together, by random "
            "numbers, or by another optimizer. Drop --shard, or use one such as AdamW or SGD."
        )


def refuse_hooks(optimizers: Iterable[Optimizer]) -> None:
    for optimizer in filter(has_hooks, optimizers):
        raise InputError(
            f"--shard cannot split {type(optimizer).__name__}, since a hook on its step would see "
            "only a rank's share of the gradients. Drop the hook, or --shard."
        )


def _is_separable(optimizer: Optimizer, by_rows: bool) -> bool:
    if any(isinstance(each, Optimizer) for each in vars(optimizer).values()):
        return False
    try:
        whole, shares = _stepped(optimizer, None), [_Share(rank, by_rows) for rank in range(3)]
        return all(_agrees(whole, _stepped(optimizer, share), share) for share in shares)
    except Exception:
        return False


def _stepped(optimizer: Optimizer, share: _Share | None) -> Optimizer:
    """Returns a copy that has stepped that share of the stand-ins, or all of them."""
    generator, memo = torch.Generator().manual_seed(0), dict[int, object]()

    def drawn(like: Tensor) -> Tensor:
        shape = [min(side, SIDE) for side in like.shape]
        values = torch.randn(shape, generator=generator, dtype=like.dtype, device="cpu")
        return (share.cut(values) if share else values).clone()

    def owns(number: int) -> bool:
        return share is None or share.owns(number)

    real = _few_parameters(optimizer)
    memo |= dict.fromkeys(map(id, parameters_of(optimizer)))
    small = [nn.Parameter(drawn(parameter)) for parameter in real]
    memo |= zip(map(id, real), small, strict=True)
    state: dict[Tensor, dict] = collections.defaultdict(dict)
    for number, (parameter, stand_in) in enumerate(zip(real, small, strict=True)):
        for key, value in optimizer.state.get(parameter, {}).items() if owns(number) else ():
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                value = value[tuple(map(slice, stand_in.shape))].cpu()
            state[stand_in][key] = value.clone() if isinstance(value, Tensor) else value
    other = object.__new__(type(optimizer))
    vars(other).update(copy.deepcopy(vars(optimizer), memo | {id(optimizer.state): state}))
    vars(other).pop("step", None)  # a scheduler's wrapper of the real one's
    for group in other.param_groups:
        group["params"] = [each for each in group["params"] if each is not None]
        group.update({key: False for key in ("capturable", "fused") if group.get(key)})
    getattr(other, "train", list)()
    for step in range(STEPS):
        for number, (parameter, stand_in) in enumerate(zip(real, small, strict=True)):
            # Large and uneven, so that clipping by any norm shows.
            gradient = drawn(parameter) * (10 + 7 * number)
            if isinstance(other, torch.optim.SparseAdam):
                gradient = gradient.to_sparse(1)
            stand_in.grad = gradient if owns(number) else None
        seed_all("probe", step)
        other.step()
    return other


def _few_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Returns two of each kind in each group."""
    kinds = collections.defaultdict(list)
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if parameter.is_floating_point() or parameter.is_complex():
                kinds[number, parameter.ndim, parameter.dtype].append(parameter)
    return [p for each in kinds.values() for p in sorted(each, key=Tensor.numel)[-2:]]


def _agrees(whole: Optimizer, part: Optimizer, share: _Share) -> bool:
    for one, other in zip(whole.param_groups, part.param_groups, strict=True):
        if repr(one | {"params": None}) != repr(other | {"params": None}):
            return False
    for all_rows, own in zip(parameters_of(whole), parameters_of(part), strict=True):
        if own.grad is None:
            continue
        tolerance = 8 * torch.finfo(own.dtype).eps
        if not own.allclose(share.cut(all_rows), tolerance, tolerance):
            return False
        for key, value in part.state[own].items():
            expected = whole.state[all_rows][key]
            if not isinstance(value, Tensor):
                if share.by_rows and value != expected:
                    return False
            elif (share.by_rows and value.ndim and value.shape != own.shape) or not _is_near(
                value, share.cut(expected), tolerance
            ):
                return False
    return True


def _is_near(one: Tensor, other: Tensor, tolerance: float) -> bool:
    one, other = (each.to_dense() for each in (one, other))
    size = float(other.abs().max()) if other.numel() else 0.0
    return one.shape == other.shape and one.allclose(other, 0, 100 * tolerance * size)
