"""A strategy owns the model: it places it, builds the optimizer, clips, and gives the state."""

import zlib
from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ray_ddp.config import Config
from ray_ddp.distributed.communicator import Communicator
from ray_ddp.distributed.reducers.base import ComputeLoss, GradientReducer
from ray_ddp.distributed.reducers.choice import choose_reducer
from ray_ddp.hooks import StateDict


class Strategy(Protocol):
    """How the model is held by the ranks. Every rank calls each method at the same point."""

    model: nn.Module  # what the recipe's functions are given
    optimizer: Optimizer
    reducer: GradientReducer
    lockstep: bool  # whether all ranks must run the same number of forward passes

    def zero_grad(self) -> None:
        """Starts a step."""

    def backward(self, compute_loss: ComputeLoss, last: bool) -> None:
        """Adds one micro-batch's gradients. Call it at least once a step, and `last` once."""

    def reduce_gradients(self) -> None:
        """Leaves each gradient as the sum over all ranks, or None if no rank has one."""

    def scale_gradients(self, factor: float) -> None:
        """Multiplies the summed gradients."""

    def clip_grad_norm(self, max_norm: float | None) -> Tensor:
        """Returns the summed gradients' norm, and clips them if `max_norm` is given."""

    def broadcast_weights(self) -> None:
        """Gives every rank the parameters and buffers of rank 0."""

    def broadcast_buffers(self) -> None:
        """Gives every rank the buffers of rank 0."""

    def differing_ranks(self) -> list[int]:
        """Returns the ranks whose parameters should equal rank 0's and do not."""

    def state_dict(self) -> StateDict:
        """Returns the whole model's state, as a plain model would. Tied weights are one tensor."""

    def load_state_dict(self, state: StateDict, /) -> None:
        """Loads the whole model's state."""


class Replicated:
    """Each rank holds the whole model and optimizer, and a reducer sums the gradients."""

    def __init__(
        self,
        model: nn.Module,
        build_optimizer: Callable[[nn.Module], Optimizer],
        config: Config,
        channels_last: bool,
        communicator: Communicator,
    ) -> None:
        if config.sync_batchnorm:
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.model = model.to(communicator.device)
        if channels_last:
            _use_channels_last(self.model)
        self.optimizer = build_optimizer(self.model)
        self.reducer = choose_reducer(config.sync, self.model, communicator)
        self.lockstep = config.sync_batchnorm
        self._parameters = self.reducer.parameters
        self._communicator = communicator

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def backward(self, compute_loss: ComputeLoss, last: bool) -> None:
        self.reducer.backward(compute_loss, last)

    def reduce_gradients(self) -> None:
        self.reducer.finish()

    def scale_gradients(self, factor: float) -> None:
        if gradients := self._gradients():
            torch._foreach_mul_(gradients, factor)

    def clip_grad_norm(self, max_norm: float | None) -> Tensor:
        dense = [g.coalesce().values() if g.is_sparse else g for g in self._gradients()]
        norm = nn.utils.get_total_norm(dense)
        if max_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, max_norm, norm)
        return norm

    def broadcast_weights(self) -> None:
        self._broadcast([*self.model.parameters(), *self.model.buffers()])

    def broadcast_buffers(self) -> None:
        self._broadcast(list(self.model.buffers()))

    def differing_ranks(self) -> list[int]:
        return self._differing(self.model.parameters()) if self.reducer.communicates else []

    def state_dict(self) -> StateDict:
        state = self.model.state_dict(keep_vars=True)
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        plain = {id(tensor): tensor.detach().contiguous() for tensor in tensors.values()}
        state.update({name: plain[id(tensor)] for name, tensor in tensors.items()})
        return state

    def load_state_dict(self, state: StateDict, /) -> None:
        self.model.load_state_dict(state)

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    def _broadcast(self, tensors: list[Tensor]) -> None:
        if tensors and self._differing(tensors):  # equal ones cost no traffic
            self._communicator.broadcast_tensors(tensors)

    def _differing(self, tensors: Iterable[Tensor]) -> list[int]:
        if self._communicator.size == 1:
            return []
        sums = self._communicator.all_gather_small(_checksum(tensors))
        return [rank for rank, value in enumerate(sums) if value != sums[0]]


def _use_channels_last(model: nn.Module) -> None:
    # A convolution follows its weight's layout, so the inputs need no conversion.
    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)


def _checksum(tensors: Iterable[Tensor]) -> int:
    value = 0
    for tensor in tensors:
        flat = tensor.detach().cpu().contiguous().view(-1)
        value = zlib.crc32(flat.view(torch.uint8).numpy().data, value)
    return value
