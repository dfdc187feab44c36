"""Sums the micro-batches' gradients in a fixed binary tree, whichever ranks computed them."""

from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ray_ddp.parallel.reducers.base import (
    GradientReducer,
    has_unusual_gradients,
    ring_bytes,
)
from ray_ddp.parallel.reducers.flat import gradient_views
from ray_ddp.parallel.reducers.shared_memory import ALIGNMENT, Unavailable, shared_rows
from ray_ddp.parallel.world import World

Value = TypeVar("Value")
Gradients: TypeAlias = list[Tensor | None]  # of each parameter


class Node(NamedTuple, Generic[Value]):
    """The sum over `slots` micro-batches, a power of two, from a multiple of that on."""

    first: int
    slots: int
    value: Value


def push(stack: list[Node[Value]], node: Node[Value], add: Callable[[Value, Value], Value]) -> None:
    """Appends the node that follows the stack's last, and joins siblings."""
    while stack and stack[-1].slots == node.slots and node.first // node.slots % 2:
        left = stack.pop()
        node = Node(left.first, 2 * left.slots, add(left.value, node.value))
    stack.append(node)


def tree_sum(nodes: Iterable[Node[Value]], add: Callable[[Value, Value], Value]) -> Value:
    """Returns the root, given nodes that cover all slots in order."""
    stack: list[Node[Value]] = []
    for node in nodes:
        push(stack, node, add)
    total = stack.pop().value
    while stack:
        total = add(stack.pop().value, total)
    return total


class Tree(GradientReducer):
    """Each rank must have consecutive slots, and higher ranks later ones.

    A rank holds one set of gradients for each level of the tree, at most.
    """

    name = "tree"

    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model, world)
        self._stack: list[Node[Gradients]] = []
        self._is_flat = not has_unusual_gradients(model)
        self._shares_memory = bool(world.local) and world.device.type == "cpu"
        if self._is_flat:
            elements = sum(p.numel() for p in self.parameters)
            self._part = -(-elements // ALIGNMENT // world.size) * ALIGNMENT
            self._total = self.parameters[0].new_zeros(self._part * world.size)
            self._views = gradient_views(self._total, self.parameters)
            self._rows = self._total.new_empty(0, len(self._total))
            self._row_views: list[list[Tensor]] = []

    def backward(self, loss: Tensor | None, last: bool, slot: int | None) -> None:
        super().backward(loss, last, slot)
        if slot is not None:
            push(self._stack, Node(slot, 1, [p.grad for p in self.parameters]), _add)
            for parameter in self.parameters:
                parameter.grad = None

    def finish(self, flag: bool) -> bool:
        nodes, self._stack = self._stack, []
        unused = {
            number
            for number in range(len(self.parameters))
            if all(node.value[number] is None for node in nodes)
        }
        spans = [node[:2] for node in nodes]
        ranks = self.world.all_gather_small((spans, unused, flag))
        unused = set.intersection(*(each for _, each, _ in ranks))
        summed: Gradients | list[Tensor]
        if not self._is_flat:
            summed = self._sum_objects(nodes)
        else:
            # Also on one rank, since some kernels round by where their input lies in memory.
            summed = self._views
            if self.world.size == 1:
                _fill(self._views, tree_sum(nodes, _add))
            else:
                self._sum_rows(nodes, [each for each, _, _ in ranks])
        for number, parameter in enumerate(self.parameters):
            parameter.grad = None if number in unused else summed[number]
        return any(each for _, _, each in ranks)

    def bytes_per_step(self) -> int:
        return 0 if self._shares_memory else ring_bytes(self.gradient_bytes, self.world.size)

    def _sum_rows(self, nodes: list[Node[Gradients]], spans: list[list[tuple[int, int]]]) -> None:
        """Each rank takes the tree's sum for one part of the elements."""
        world, counts = self.world, [len(each) for each in spans]
        rank, local, everyone = world.rank, world.local, sum(counts)
        self._make_rows(everyone, len(nodes))
        first = sum(counts[:rank]) if self._shares_memory else 0
        for views, node in zip(self._row_views[first:], nodes, strict=False):
            _fill(views, node.value)
        world.monitor.enter_collective()
        if local and self._shares_memory:
            local.barrier()
            parts = self._rows[:everyone, rank * self._part : (rank + 1) * self._part]
        else:
            outgoing = self._rows[: len(nodes)].view(len(nodes), len(counts), self._part)
            parts = self._total.new_empty(everyone, self._part)
            by_rank = outgoing.transpose(0, 1).flatten(0, 1).contiguous()
            dist.all_to_all_single(parts, by_rank, counts, [len(nodes)] * len(counts))
        in_order = zip((span for each in spans for span in each), parts, strict=True)
        part = tree_sum((Node(*span, row) for span, row in in_order), Tensor.add_)
        if local and self._shares_memory:
            local.barrier()
            self._total.copy_(self._rows[0])
        else:
            dist.all_gather(list(self._total.chunk(len(counts))), part)

    def _make_rows(self, everyone: int, own: int) -> None:
        if len(self._rows) >= (everyone if self._shares_memory else own):
            return
        if self._shares_memory:
            try:
                self._rows = shared_rows(self.world, everyone, self._total)
            except Unavailable:
                self._shares_memory = False
        if not self._shares_memory:
            self._rows = self._total.new_zeros(own, len(self._total))
        self._row_views = [gradient_views(row, self.parameters) for row in self._rows]

    def _sum_objects(self, nodes: list[Node[Gradients]]) -> Gradients:
        """For gradients that fit no flat buffer."""

        def moved(node: Node[Gradients], device: torch.device | str) -> Node[Gradients]:
            return node._replace(value=[g if g is None else g.to(device) for g in node.value])

        ranks = self.world.all_gather([moved(node, "cpu") for node in nodes])
        device = self.world.device
        return tree_sum((moved(node, device) for rank in ranks for node in rank), _add)


def _add(left: Gradients, right: Gradients) -> Gradients:
    """Adds into `left` where it can."""
    for number, (one, other) in enumerate(zip(left, right, strict=True)):
        if one is None or other is None:
            left[number] = other if one is None else one
        elif not one.is_sparse:
            one.add_(other)
        else:
            left[number] = other + one  # dense, if the other is
    return left


def _fill(views: list[Tensor], gradients: Gradients) -> None:
    for view, gradient in zip(views, gradients, strict=True):
        if gradient is None:
            view.zero_()
        else:
            view.copy_(gradient.to_dense() if gradient.is_sparse else gradient)
