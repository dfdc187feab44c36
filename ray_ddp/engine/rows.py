"""Joins the outputs of all ranks' micro-batches, and cuts inputs, so that gradients flow through.

Scatter and gather are each other's backward pass. Every tensor on either side therefore has its
true gradient, to any order.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_ddp.data import nested
from ray_ddp.engine.method import Axes
from ray_ddp.errors import InputError
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch

PLAIN = (bool, int, float, str, type(None))


class Part(NamedTuple):
    """What one micro-batch gave."""

    slot: int | None  # None for a dummy pass, whose rows are dropped
    tree: Batch


class _Outline(NamedTuple):
    """What the other ranks must know of a part."""

    slot: int | None
    form: str  # all that must be the same in each part
    lengths: list[int]
    wants_gradient: list[bool]


class _Gather(torch.autograd.Function):
    """Own rows to all rows. `inputs` get a backward pass even if these rows do not use them."""

    @staticmethod
    def forward(
        context: Batch, own: Tensor, world: World, counts: list[int], *inputs: Tensor
    ) -> Tensor:
        context.arguments, context.inputs = (world, counts), len(inputs)
        return world.all_gather_rows(own, counts)

    @staticmethod
    def backward(context: Batch, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Scatter.apply(gradient, *context.arguments), None, None, *[None] * context.inputs


class _Scatter(torch.autograd.Function):
    """All rows to own rows."""

    @staticmethod
    def forward(context: Batch, whole: Tensor, world: World, counts: list[int]) -> Tensor:
        context.arguments = world, counts
        return whole.narrow(0, sum(counts[: world.rank]), counts[world.rank]).clone()

    @staticmethod
    def backward(context: Batch, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Gather.apply(gradient, *context.arguments), None, None


def scatter(whole: Tensor, world: World, counts: list[int]) -> Tensor:
    """Returns this rank's rows, where each rank in turn has so many."""
    return whole if world.size == 1 else _Scatter.apply(whole, world, counts)


def gather(
    parts: Sequence[Part],
    world: World,
    name: str,
    axes: Axes | None = None,
    inputs: Sequence[Tensor] = (),
) -> Batch:
    """Returns all ranks' parts as one, in the order of their slots. Each rank needs at least one.

    Objects other than tensors, plain values and their containers become None, as a cache does.
    Raises Unjoinable on every rank if the parts do not fit together, and InputError if the ranks
    have come to calls of different names.
    """
    trees = [without_objects(part.tree) for part in parts]
    columns = [_with_rows_first(tree, axes) for tree in trees]
    own = list(map(_outline, (part.slot for part in parts), trees, columns))
    ranks: list[list[_Outline]] = exchange(world, name, own)
    everyone = [each for rank in ranks for each in rank]
    if len({each.form for each in everyone}) > 1 or not everyone[0].form:
        raise nested.Unjoinable("the parts differ in more than their numbers of rows")
    real = [each for each in everyone if each.slot is not None]
    order = np.argsort([each.slot or 0 for each in real]).tolist()
    joined = []
    for number, tensors in enumerate(zip(*filter(None, columns), strict=True)):
        counts = [sum(o.lengths[number] for o in rank if o.slot is not None) for rank in ranks]
        # A dummy's rows stay in the graph, so that its backward pass runs on zeros.
        whole = torch.cat(
            [t if p.slot is not None else t[:0] for t, p in zip(tensors, parts, strict=True)]
        )
        if any(each.wants_gradient[number] for each in everyone):
            whole.requires_grad_()
        if world.size > 1:
            whole = _Gather.apply(whole, world, counts, *(inputs if whole.requires_grad else ()))
        if order != sorted(order):
            pieces = whole.split([each.lengths[number] for each in real])
            whole = torch.cat([pieces[n] for n in order])
        joined.append(whole)
    found = (axes[key] if axes else 0 for key in keys_of(trees[0]))
    moved = (
        t.movedim(0, axis).contiguous() if axis else t
        for t, axis in zip(joined, found, strict=True)
    )
    return nested.map_tensors(functools.partial(next, moved), trees[0])


def exchange(world: World, name: str, value: Batch) -> list[Batch]:
    """Returns every rank's value. Raises InputError unless all give the same name with it."""
    ranks = world.all_gather_small((name, value))
    for rank, other in enumerate(ranks):
        if (theirs := other[0] if isinstance(other, tuple) else None) != name:
            raise InputError(
                f"rank {world.rank} has come to {name}, and rank {rank} to "
                f"{theirs if isinstance(theirs, str) else 'something else'}. Each worker runs the "
                "step on the whole batch, so it must not go by the rank, the clock or unseeded "
                "random numbers."
            )
    return [each for _, each in ranks]


def keys_of(tree: Batch) -> list[str]:
    """Returns the key in `Axes` of each tensor."""
    return [f"{path} {tensor.ndim}" for path, tensor in nested.tensors(tree)]


def _with_rows_first(tree: Batch, axes: Axes | None) -> list[Tensor] | None:
    """Returns the tensors with their rows on the first axis, or None if any has no rows."""
    found = []
    for key, (_, tensor) in zip(keys_of(tree), nested.tensors(tree), strict=True):
        axis = 0 if axes is None else axes.get(key)
        if axis is None or not tensor.ndim or tensor.layout is not torch.strided:
            return None
        found.append(tensor.movedim(axis, 0) if axis else tensor)
    return found


def _outline(slot: int | None, tree: Batch, tensors: list[Tensor] | None) -> _Outline:
    if tensors is None:
        return _Outline(slot, "", [], [])
    shapes = [(tuple(t.shape[1:]), t.dtype, t.device.type) for t in tensors]
    form = repr((_skeleton(tree), shapes))
    return _Outline(slot, form, list(map(len, tensors)), [t.requires_grad for t in tensors])


def _skeleton(tree: Batch) -> Hashable:
    if (members := nested.members_of(tree)) is not None:
        return tuple((key, _skeleton(each)) for key, each in members.items())
    return ... if isinstance(tree, Tensor) else tree


def without_objects(tree: Batch) -> Batch:
    """Returns a copy with None for all but tensors, plain values and their containers."""
    if isinstance(tree, (Tensor, *PLAIN)):
        return tree
    if (members := nested.members_of(tree)) is None:
        return None
    return nested.rebuilt(tree, {key: without_objects(each) for key, each in members.items()})
