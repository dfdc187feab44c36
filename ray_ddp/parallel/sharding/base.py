"""What the two sharded strategies have in common."""

import abc
import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ray_ddp.callback import StateDict, Stateful
from ray_ddp.parallel.dtensors import local, own_rows
from ray_ddp.parallel.optimizers import parameters_of
from ray_ddp.parallel.strategy import Replicated


class Sharded(Replicated, abc.ABC):
    """Each rank has a share of the optimizers' state, and updates that share of the weights."""

    is_sharded = True

    @abc.abstractmethod
    def stored(self, parameter: Tensor, state: StateDict) -> object:
        """Returns an optimizer's state of a parameter, with this rank's share as `LocalShard`s."""

    @abc.abstractmethod
    def share_of(self, parameter: Tensor, state: StateDict) -> StateDict:
        """Returns this rank's share of an optimizer's whole state of a parameter.

        All ranks must call it if that has a `LazyTensor`.
        """

    def optimizer_state(self) -> Stateful:
        return _OptimizerState(self)

    def load_state_dict(self, state: StateDict, /) -> None:
        own = self.model.state_dict(keep_vars=True)
        for name, value in state.items():
            held = own.get(name)
            if isinstance(held, nn.Parameter) and held.layout is torch.strided:
                local(held).copy_(own_rows(value, held))
                state[name] = held
        super().load_state_dict(state)


class _OptimizerState:
    """Is stored as an unsharded run's, so that either can go on from the other."""

    def __init__(self, strategy: Sharded) -> None:
        self._strategy, self._optimizers = strategy, strategy.optimizers

    def state_dict(self) -> StateDict:
        state = self._optimizers.state_dict()
        for parameters, held in self._each(state):
            for number, own in held.items():
                held[number] = self._strategy.stored(parameters[number], own)
        return state

    def load_state_dict(self, state: StateDict) -> None:
        for parameters, held in self._each(state):
            for number in sorted(held):
                held[number] = self._strategy.share_of(parameters[number], held[number])
                if not held[number]:
                    del held[number]
        self._optimizers.load_state_dict(state)

    def _each(self, state: StateDict) -> Iterator[tuple[list[Tensor], dict]]:
        for name, optimizer in self._optimizers.named.items():
            own = state if optimizer is self._optimizers.given else state[name]
            yield parameters_of(optimizer), own["state"]


@contextlib.contextmanager
def holding(optimizer: Optimizer, others: dict[Tensor, Tensor]) -> Iterator[None]:
    """Has the optimizer hold other tensors in place of these parameters, with the same state."""
    replace_parameters(optimizer, others)
    try:
        yield
    finally:
        replace_parameters(optimizer, {other: own for own, other in others.items()})


def replace_parameters(optimizer: Optimizer, others: dict[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [others.get(parameter, parameter) for parameter in group["params"]]
    state = {others.get(key, key): held for key, held in optimizer.state.items()}
    optimizer.state.clear()
    optimizer.state.update(state)
