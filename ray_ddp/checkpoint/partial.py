"""What stands in a state for a tensor that is not all in this process's memory."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ray_ddp.utils import paging

State = TypeVar("State")


class LocalShard(NamedTuple):
    """What this rank alone holds, and saves: some rows of a tensor, or all of any value."""

    value: object
    rows: tuple[int, int] | None = None  # the first one's number, and how many the tensor has


class LazyTensor:
    """A tensor that is read, or received from rank 0, only when it is needed."""

    def __init__(self, like: Tensor, fetch: Callable[[], Tensor]) -> None:
        self.like, self.fetch = like, fetch  # `like` is on the meta device

    @classmethod
    def joining(cls, rows: Sequence[Tensor]) -> "LazyTensor":
        """`rows` are consecutive, and were loaded by mapping their files."""
        for each in rows:
            paging.keep_out_of_memory(each)
        shape = sum(map(len, rows)), *rows[0].shape[1:]
        like = torch.empty(shape, dtype=rows[0].dtype, device="meta")
        return cls(like, lambda: torch.cat(list(rows)))


def lazy_tensors_in(state: object) -> list[LazyTensor]:
    """Returns each only once."""
    return list({id(v): v for v in tree_leaves(state) if isinstance(v, LazyTensor)}.values())


def replaced(state: State, new: dict[int, object]) -> State:
    """Returns a copy with other values in place of those with these ids. Tensors are shared."""
    same = {id(each): each for each in tree_leaves(state) if isinstance(each, Tensor)}
    return copy.deepcopy(state, same | new)


def fetched(state: State) -> State:
    """Returns the state with its tensors in place. Ranks must make the same calls to receive."""
    new: dict[int, object] = {id(each): each.fetch() for each in lazy_tensors_in(state)}
    return replaced(state, new) if new else state
