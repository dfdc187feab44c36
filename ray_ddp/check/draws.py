"""Gives the parts of a batch the random numbers that the whole batch drew."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class Unrepeatable(Exception):
    """A draw does not split by sample."""


class Draws(TorchDispatchMode):
    """Records the draws of a pass over `size` samples. `of` repeats them."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self._drawn = size, list[Tensor]()
        self._span: tuple[int, int] | None = None
        self._next = 0

    def of(self, start: int, stop: int) -> "Draws":
        """Returns a mode for a pass over those samples. That pass may raise Unrepeatable."""
        other = Draws(self._size)
        other._drawn, other._span = self._drawn, (start, stop)
        return other

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags or not isinstance(result, Tensor):
            return result
        if self._span is None:
            self._drawn.append(result.clone())
            return result
        self._next += 1
        # Positions in the whole batch would be out of a part's range.
        is_order = func.name().startswith("aten::randperm") and self._span != (0, self._size)
        if is_order or self._next > len(self._drawn):
            raise Unrepeatable
        return result.copy_(self._share(self._drawn[self._next - 1], result, *self._span))

    def _share(self, whole: Tensor, own: Tensor, start: int, stop: int) -> Tensor:
        if whole.shape == own.shape:
            return whole
        for axis, length in enumerate(whole.shape):
            if length == self._size:
                share = whole.narrow(axis, start, stop - start)
                if share.shape == own.shape:
                    return share
        raise Unrepeatable
