"""What stands in a state for a tensor that is not all in this process's memory."""

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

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

    def __init__(self, like: Tensor, fetch: Callable[[slice | None], Tensor]) -> None:
        self.like, self._fetch = like, fetch  # `like` is on the meta device

    @classmethod
    def of_whole(cls, like: Tensor, read: Callable[[], Tensor]) -> "LazyTensor":
        return cls(like, lambda rows: read() if rows is None else read()[rows])

    @classmethod
    def joining(cls, rows: Sequence[Tensor]) -> "LazyTensor":
        """`rows` are consecutive, and were loaded by mapping their files."""
        for each in rows:
            paging.keep_out_of_memory(each)
        shape = sum(map(len, rows)), *rows[0].shape[1:]
        like = torch.empty(shape, dtype=rows[0].dtype, device="meta")
        return cls.of_whole(like, lambda: torch.cat(list(rows)))

    def fetch(self, rows: slice | None = None) -> Tensor:
        """Returns the rows that this rank wants. None stands for all, and all ranks must say so."""
        return self._fetch(rows)


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Says where in the ranks' files a tensor lies, so that any rank can read it."""

    like: Tensor  # on the meta device
    path: tuple[Hashable, ...]  # of its entries
    place: tuple[int, int] | None = None  # its file, and its leaf of the entry; None: rows in each


class ShareSource(Protocol):
    def fetch(self, stored: StoredTensor, rows: slice | None) -> Tensor: ...


def lazy_tensors_in(state: object) -> list[LazyTensor]:
    """Returns each only once."""
    return list({id(v): v for v in tree_leaves(state) if isinstance(v, LazyTensor)}.values())


def replaced(state: State, new: dict[int, object]) -> State:
    """Returns a copy with other values in place of those with these ids. Tensors are shared."""
    same = {id(each): each for each in tree_leaves(state) if isinstance(each, Tensor)}
    return copy.deepcopy(state, same | new)


def fetched(state: State, rows: slice | None = None) -> State:
    """Puts those rows of each lazy tensor in its place, in a copy. All ranks must call it."""
    new: dict[int, object] = {id(each): each.fetch(rows) for each in lazy_tensors_in(state)}
    return replaced(state, new) if new else state


def readable(state: State, source: ShareSource) -> State:
    """Returns the state with a `LazyTensor` in place of each `StoredTensor`."""
    new: dict[int, object] = {id(each): each for each in lazy_tensors_in(state)}
    for each in tree_leaves(state):
        if isinstance(each, StoredTensor):
            new[id(each)] = LazyTensor(each.like, functools.partial(source.fetch, each))
    return replaced(state, new)
