"""Adds a pass's rows to a large embedding table's gradient in place.

Autograd makes a table of zeros for them in every pass, and then adds that up. On a CPU it can
take as long as the rest of the pass.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from ray_ddp.parallel.reducers.base import graph_of
from ray_ddp.recipe import Batch

LEAST_BYTES = 4 << 20
WIDE_TYPES = (torch.float32, torch.float64)


def large_tables(model: nn.Module) -> set[Tensor]:
    layers = (each for each in model.modules() if isinstance(each, nn.Embedding))
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    return {w for w in weights if w.is_cpu and w.dtype in WIDE_TYPES and w.nbytes >= LEAST_BYTES}


@contextlib.contextmanager
def adding_rows(
    loss: Tensor, tables: Collection[Tensor], zeros_for: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Spans `loss.backward()`. A table that has no gradient yet gets the one from `zeros_for`."""
    found: dict[Tensor, _Rows] = {}
    with contextlib.ExitStack() as hooks:
        for node in filter(_is_plain_lookup, graph_of([loss])):
            accumulator: Batch = node.next_functions[0][0]
            table: Batch = getattr(accumulator, "variable", None)
            if table not in tables:
                continue
            if table not in found:
                if table._backward_hooks or table._post_accumulate_grad_hooks:
                    continue  # they must see the gradient
                rows = found[table] = _Rows(table, zeros_for)
                hooks.enter_context(accumulator.register_prehook(rows.add_if_alone))
                hooks.enter_context(table.register_post_accumulate_grad_hook(rows.add))
            hooks.enter_context(node.register_prehook(functools.partial(found[table].take, node)))
        yield


def _is_plain_lookup(node: Batch) -> bool:
    if node.name() != "EmbeddingBackward0" or node._saved_sparse or node._saved_scale_grad_by_freq:
        return False
    return node._raw_saved_indices.unpack_hook is None  # a checkpoint gives them out only once


class _Rows:
    """Holds a table's rows until any other use of it, as a tied output layer, has had its turn."""

    def __init__(self, table: Tensor, zeros_for: Callable[[Tensor], Tensor]) -> None:
        self._table, self._zeros_for = table, zeros_for
        self._taken: list[tuple[Tensor, Tensor]] = []

    def take(self, node: Batch, gradients: Sequence[Tensor | None]) -> tuple[None]:
        if (gradient := gradients[0]) is not None:
            places, rows = node._saved_indices.flatten(), gradient.reshape(-1, gradient.size(-1))
            if 0 <= (padding := node._saved_padding_idx) < len(self._table):
                places, rows = places[places != padding], rows[places != padding]
            self._taken.append((places, rows))
        return (None,)

    def add_if_alone(self, others: Sequence[Tensor | None]) -> None:
        if others[0] is None:
            self.add(self._table)

    def add(self, table: Tensor) -> None:
        while self._taken:
            if table.grad is None:
                table.grad = self._zeros_for(table)
            elif table.grad.is_sparse:
                table.grad = table.grad.to_dense()
            table.grad.index_add_(0, *self._taken.pop())
