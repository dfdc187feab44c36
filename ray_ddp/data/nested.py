"""Batches and outputs of any nesting: their tensors, and how parts join into a whole batch."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ray_ddp.recipe import Batch

Path: TypeAlias = tuple[Hashable, ...]


class Rule(enum.Enum):
    """How a member joins, if not along an axis."""

    SHARED = enum.auto()  # one value for the batch, such as a temperature: the parts' mean
    POSITIONS = enum.auto()  # arange(samples), as the labels of a contrastive loss are
    ITEMS = enum.auto()  # a list with an item for each sample


class Blocks(NamedTuple):
    """Rows that hold all the samples several times over, as cat([one_view, other_view]) gives."""

    times: int


Layout: TypeAlias = Mapping[Path, int | Rule | Blocks]  # an int is the axis of the samples


class Unjoinable(Exception):
    """The parts do not fit together. The message says where."""


def map_tensors(function: Callable[[Tensor], Tensor], tree: Batch) -> Batch:
    """Returns a copy of the containers, with the function applied to each tensor."""
    if isinstance(tree, Tensor):
        return function(tree)
    members = members_of(tree)
    if members is None:
        return tree
    return rebuilt(tree, {key: map_tensors(function, each) for key, each in members.items()})


def tensors(tree: Batch, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Yields the tensors in the order in which `map_tensors` meets them."""
    if isinstance(tree, Tensor):
        yield path, tree
    else:
        for key, member in (members_of(tree) or {}).items():
            yield from tensors(member, (*path, key))


def to_cpu(tree: Batch) -> Batch:
    """Returns a detached copy. A view would be pickled with all the memory that it looks at."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def widened(tree: Batch) -> Batch:
    """Returns it with half-precision floats as float32, which numpy and metrics can take."""
    return map_tensors(lambda t: t.float() if t.is_floating_point() and t.itemsize < 4 else t, tree)


def rows(tree: Batch) -> int | None:
    """Returns the length of the first tensor that has one."""
    return next((len(tensor) for _, tensor in tensors(tree) if tensor.ndim), None)


def layout_of(parts: Sequence[Batch], sizes: Sequence[int], path: Path = ()) -> Layout:
    """Tells what grows with the samples, from parts that were made of unequal numbers of them."""
    first = parts[0]
    if all(isinstance(part, Tensor | np.ndarray) for part in parts):
        return {path: _rule_of(parts, sizes)}
    if all(isinstance(part, list | tuple) for part in parts) and len(set(map(len, parts))) > 1:
        return {path: Rule.ITEMS}
    members = [members_of(part) or {} for part in parts]
    layout: dict[Path, int | Rule | Blocks] = {}
    for key in members_of(first) or ():
        if all(key in each for each in members):
            layout |= layout_of([each[key] for each in members], sizes, (*path, key))
    return layout


def blocks_in(whole: Batch, parts: Sequence[Batch], sizes: Sequence[int]) -> dict[Path, Blocks]:
    """Finds the tensors that join as `Blocks`, from a batch and the same samples in parts."""
    found, of_parts = {}, [dict(tensors(part)) for part in parts]
    for path, tensor in tensors(whole):
        own = [part[path] for part in of_parts if path in part and part[path].ndim]
        times = len(tensor) // sum(sizes) if tensor.ndim else 0
        if times > 1 and [t.shape for t in own] == [(times * n, *tensor.shape[1:]) for n in sizes]:
            by_block, by_sample = (
                (_join_blocks(own, count).double() - tensor.double()).abs().sum()
                for count in (times, 1)
            )
            if by_block < by_sample:
                found[path] = Blocks(times)
    return found


def _join_blocks(parts: Sequence[Tensor], times: int) -> Tensor:
    return torch.cat([part.unflatten(0, (times, -1)) for part in parts], 1).flatten(0, 1)


def _rule_of(parts: Sequence[Tensor | np.ndarray], sizes: Sequence[int]) -> int | Rule:
    first = parts[0]
    if first.ndim == 0 or all(p.shape == first.shape and _equal(p, first) for p in parts):
        return Rule.SHARED
    if all(isinstance(p, Tensor) and p.ndim == 1 and p.tolist() == [*range(len(p))] for p in parts):
        return Rule.POSITIONS
    lengths = list(zip(*(part.shape for part in parts), strict=False))
    exact = (axis for axis, each in enumerate(lengths) if list(each) == list(sizes))
    return next(exact, next((axis for axis, each in enumerate(lengths) if len(set(each)) > 1), 0))


def join(
    parts: Sequence[Batch],
    sizes: Sequence[int],
    layout: Layout,
    ragged: bool = False,
    path: Path = (),
) -> Batch:
    """Returns what one batch of all the parts' samples would be. Gradients flow back to the parts.

    Raises Unjoinable if they do not fit, as when each is padded to its own length. With `ragged`,
    such a member becomes a list with a tensor for each sample.
    """
    first, rule = parts[0], layout.get(path, 0)
    if rule is Rule.ITEMS:
        return type(first)(item for part in parts for item in part)
    if isinstance(rule, Blocks):
        if all(p.shape[1:] == first.shape[1:] and len(p) % rule.times == 0 for p in parts):
            return _join_blocks(parts, rule.times)
        rule = 0
    if isinstance(first, Tensor | np.ndarray):
        return _join_arrays(parts, sizes, rule, ragged)
    members = [members_of(part) or {} for part in parts]
    if members[0] and all(each.keys() == members[0].keys() for each in members):
        joined = {
            key: join([each[key] for each in members], sizes, layout, ragged, (*path, key))
            for key in members[0]
        }
        return rebuilt(first, joined)
    if len(parts) == 1 or (not any(members) and all(part == first for part in parts)):
        return first
    if ragged:
        return list(parts)
    if not (any(members) or isinstance(first, int | float | str | list | tuple)):
        return None  # such as the cache that a language model returns beside its scores
    raise Unjoinable(f"a {type(first).__name__} in them differs between the parts")


def _join_arrays(
    parts: Sequence[Batch], sizes: Sequence[int], rule: int | Rule, ragged: bool
) -> Batch:
    first = parts[0]
    if rule is Rule.POSITIONS:
        return torch.arange(sum(map(len, parts)), dtype=first.dtype, device=first.device)
    if not isinstance(rule, int) or first.ndim == 0:
        if isinstance(first, Tensor) and first.is_floating_point():
            return sum(part * (size / sum(sizes)) for part, size in zip(parts, sizes, strict=True))
        if all(_equal(part, first) for part in parts):
            return first
        raise Unjoinable("a whole number in them differs between the parts")
    others = {(*part.shape[:rule], *part.shape[rule + 1 :]): part.shape for part in parts}
    if len(others) == 1:
        return torch.cat(list(parts), rule) if isinstance(first, Tensor) else np.concat(parts, rule)
    if ragged:
        return [sample for part in parts for sample in part.swapaxes(0, rule)]
    shapes = " and ".join([str(tuple(shape)) for shape in others.values()][:2])
    raise Unjoinable(f"the shapes {shapes} do not fit together")


def _equal(one: Batch, other: Batch) -> bool:
    return bool((one == other).all())


def members_of(tree: Batch) -> dict[Hashable, Batch] | None:
    """Returns what a mapping, list, tuple or dataclass holds, and None for anything else."""
    if isinstance(tree, Mapping):
        return dict(tree.items())
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def rebuilt(tree: Batch, members: dict[Hashable, Batch]) -> Batch:
    """Returns a copy with those items or attributes."""
    if isinstance(tree, list | tuple):
        values = list(members.values())
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if type(tree) is dict or (isinstance(tree, Mapping) and not hasattr(tree, "__setitem__")):
        return members
    copied = copy.copy(tree)
    for key, value in members.items():
        if isinstance(tree, Mapping):
            copied[key] = value
        else:
            object.__setattr__(copied, str(key), value)
    return copied
