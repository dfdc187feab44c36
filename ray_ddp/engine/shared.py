"""Aliases of parameters whose gradients are summed over the ranks within the backward pass.

Sharing and summing are each other's backward pass. So `backward`, `autograd.grad` and hooks all
get the whole batch's gradient, to any order.
"""

import collections
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from ray_ddp.parallel.lockstep import LockstepWorld
from ray_ddp.parallel.reducers.all_reduce import AllReduce
from ray_ddp.parallel.reducers.base import Gradients
from ray_ddp.parallel.reducers.choice import MAX_SHARED_BYTES
from ray_ddp.parallel.reducers.flat import FlatBuffer, FlatReducer
from ray_ddp.parallel.reducers.shared_memory import SharedMemory, Unavailable
from ray_ddp.recipe import Batch


class SharedParameters:
    """Every rank must make the same calls."""

    def __init__(self, world: LockstepWorld) -> None:
        self._world = world
        self._reducers: dict[Hashable, FlatReducer] = {}
        self._aliases: dict[Hashable, dict[Tensor, Tensor]] = {}
        self.sync = "none"  # the name of the last reducer that it has made

    def aliases_of(self, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """Calls with the same parameters get the same, so that a backward pass sums only once."""
        if self._world.size == 1 or not (parameters and torch.is_grad_enabled()):
            return {parameter: parameter for parameter in parameters}
        key = tuple((id(parameter), parameter.data_ptr()) for parameter in parameters)
        if key not in self._aliases:
            aliases = _Share.apply(self, parameters, *parameters)
            self._aliases[key] = dict(zip(parameters, aliases, strict=True))
        return self._aliases[key]

    def forget(self) -> None:
        """Lets go of the aliases. Call it between steps."""
        self._aliases.clear()

    def summed(self, likes: Sequence[Tensor], gradients: Gradients) -> Gradients:
        """Returns each gradient's sum over the ranks, or None if no rank has one."""
        own = [n for n, each in enumerate(gradients) if each is not None and each.is_sparse]
        sparse = sorted(set[int]().union(*self._world.all_gather_small(own)))
        sums = {number: self._sparse_sum(likes[number], gradients[number]) for number in sparse}
        by_type = collections.defaultdict[Hashable, list[int]](list)
        for number, like in enumerate(likes):
            if number not in sums:
                by_type[like.dtype, like.device].append(number)
        for numbers in by_type.values():
            dense = self._dense_sum([likes[n] for n in numbers], [gradients[n] for n in numbers])
            sums.update(zip(numbers, dense, strict=True))
        return [sums[number] for number in range(len(likes))]

    def _sparse_sum(self, like: Tensor, gradient: Tensor | None) -> Tensor | None:
        own = None if gradient is None else gradient.cpu()
        first, *others = (each for each in self._world.all_gather(own) if each is not None)
        return sum(others, first).to(like.device)

    def _dense_sum(self, likes: Sequence[Tensor], gradients: Gradients) -> Gradients:
        key = tuple((like.shape, like.stride(), like.dtype, like.device) for like in likes)
        if key not in self._reducers:
            self._reducers[key] = self._reducer_for(likes)
        reducer = self._reducers[key]
        # A new buffer each time, since the sums become the user's gradients.
        reducer.total = FlatBuffer(likes[0].new_empty(reducer.length), reducer.parameters)
        for holder, gradient in zip(reducer.parameters, gradients, strict=True):
            holder.grad = gradient
        with self._world.together():
            reducer.finish(False)
        del reducer.total
        sums = [holder.grad for holder in reducer.parameters]
        for holder in reducer.parameters:
            holder.grad = None
        return sums

    def _reducer_for(self, likes: Sequence[Tensor]) -> FlatReducer:
        holders = nn.ParameterList(nn.Parameter(like.detach()) for like in likes)
        fits = likes[0].is_cpu and sum(like.nbytes for like in likes) <= MAX_SHARED_BYTES
        try:
            reducer = (SharedMemory if fits else AllReduce)(holders, self._world)
        except Unavailable:
            reducer = AllReduce(holders, self._world)
        self.sync = reducer.name
        return reducer


class _Share(torch.autograd.Function):
    """Tensors that all ranks have alike, to those that each rank uses for its own rows."""

    @staticmethod
    def forward(
        context: Batch, shared: SharedParameters, likes: Sequence[Tensor], *tensors: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        context.set_materialize_grads(False)
        context.arguments = shared, likes
        return tuple(None if each is None else each.detach() for each in tensors)

    @staticmethod
    def backward(context: Batch, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return _needed(context, _Sum.apply(*context.arguments, *gradients))


class _Sum(torch.autograd.Function):
    """Each rank's own tensors to their sums."""

    @staticmethod
    def forward(
        context: Batch, shared: SharedParameters, likes: Sequence[Tensor], *tensors: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        context.set_materialize_grads(False)
        context.arguments = shared, likes
        return tuple(None if t is None else t.detach() for t in shared.summed(likes, tensors))

    @staticmethod
    def backward(context: Batch, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return _needed(context, _Share.apply(*context.arguments, *gradients))


def _needed(context: Batch, gradients: Gradients) -> tuple[Tensor | None, ...]:
    """Returns a gradient for each argument of `_Share` or `_Sum`: None where none is needed."""
    pairs = zip(gradients, context.needs_input_grad[2:], strict=True)
    return None, None, *(each if is_needed else None for each, is_needed in pairs)
