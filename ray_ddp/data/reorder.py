"""Puts a batch's outputs back into its own order, after its samples were grouped by length."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ray_ddp.data import nested
from ray_ddp.recipe import Batch


def joined_in_order(
    parts: Sequence[Batch],
    sizes: Sequence[int],
    places: Sequence[np.ndarray | None],
    layout: nested.Layout,
    ragged: bool = False,
) -> Batch:
    """Is `nested.join`, and sorts the samples by their places if they have any.

    It then also raises Unjoinable if a member has no row for each sample.
    """
    whole = nested.join(parts, sizes, layout, ragged)
    if not (known := [each for each in places if each is not None]):
        return whole
    rules = {path: 0 for path, _ in nested.tensors(parts[0])} | dict(layout)
    return _taken(whole, np.argsort(np.concat(known)).tolist(), rules, ())


def _taken(tree: Batch, order: list[int], layout: nested.Layout, path: nested.Path) -> Batch:
    rule = layout.get(path, 0)
    if rule in (nested.Rule.SHARED, nested.Rule.POSITIONS):
        return tree
    if isinstance(tree, Tensor | np.ndarray):
        if isinstance(rule, nested.Blocks):
            order = [block * len(order) + n for block in range(rule.times) for n in order]
        axis = rule if isinstance(rule, int) else 0
        if tree.ndim == 0:
            return tree
        _check(tree.shape[axis], order)
        if isinstance(tree, np.ndarray):
            return tree.take(order, axis)
        return tree.index_select(axis, torch.tensor(order, device=tree.device))
    if path in layout and isinstance(tree, list | tuple):  # items, or ragged tensors
        _check(len(tree), order)
        return type(tree)(tree[n] for n in order)
    if (members := nested.members_of(tree)) is None:
        return tree
    taken = {key: _taken(each, order, layout, (*path, key)) for key, each in members.items()}
    return nested.rebuilt(tree, taken)


def _check(rows: int, order: list[int]) -> None:
    if rows != len(order):
        raise nested.Unjoinable(f"there are {rows} rows for {len(order)} samples")
