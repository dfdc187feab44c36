"""Picks samples out of a collated batch of any nesting."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from ray_ddp.data import nested
from ray_ddp.recipe import Batch


def count_samples(tree: Batch, lists_are_samples: bool = False) -> int | None:
    """Returns the length of the first tensor, array or list of samples.

    Unless `lists_are_samples`, a list whose members agree on a length holds the batch's fields.
    """
    if isinstance(tree, Tensor | np.ndarray):
        return len(tree) if tree.ndim and not isinstance(tree, nn.Parameter) else None
    if _is_samples(tree, lists_are_samples):
        return len(tree)
    counts = (count_samples(m, lists_are_samples) for m in (nested.members_of(tree) or {}).values())
    return next((count for count in counts if count is not None), None)


def samples_at(
    tree: Batch, count: int, places: Sequence[int], lists_are_samples: bool = False
) -> Batch:
    """Returns a copy with only those of its `count` samples. What has another length is kept."""
    if isinstance(tree, Tensor | np.ndarray):
        if count_samples(tree) != count:
            return tree
        if isinstance(places, range):
            part = tree[places.start : places.stop]
            return part.clone() if isinstance(part, Tensor) else part.copy()
        return tree[list(places)]
    if _is_samples(tree, lists_are_samples):
        return type(tree)(tree[place] for place in places) if len(tree) == count else tree
    if (members := nested.members_of(tree)) is None:
        return tree
    cut = {key: samples_at(each, count, places, lists_are_samples) for key, each in members.items()}
    return nested.rebuilt(tree, cut)


def _is_samples(tree: Batch, lists_are_samples: bool) -> bool:
    if type(tree) is tuple:  # as the default collate leaves texts
        return bool(tree) and not lists_are_samples and all(type(each) is str for each in tree)
    if not isinstance(tree, list):
        return False
    if lists_are_samples or not any(isinstance(each, Tensor) for each in tree):
        return True
    return len(counts := set(map(count_samples, tree))) > 1 or None in counts
