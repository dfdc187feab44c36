"""The interface of a reducer. The base class is the one that does not communicate."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ray_ddp.callback import StateDict
from ray_ddp.parallel.world import World

ComputeLoss: TypeAlias = Callable[[], Tensor | None]  # None: the micro-batch adds no gradient


class Weights(NamedTuple):
    """What this rank's micro-batches count for in the step's loss."""

    own: list[float]
    unexpected: bool | None  # None on all ranks if the step runs no code that could surprise
    expected: float  # of all ranks together


class Summed(NamedTuple):
    """What a rank learns from the sum. It is the same on all."""

    needs_exchange: bool  # whether the ranks must still tell each other their weights and freezing
    weight: float | Tensor | None  # of all ranks, if that is known and may be unexpected


class GradientReducer:
    """Sums gradients over the ranks.

    A step calls `backward` at least once, then `sum`. After that each parameter's gradient is
    the sum over all ranks, or None if no rank used the parameter.
    """

    name = "none"
    loss_factor = 1  # by which `backward` multiplies the loss
    works_by_hooks = False  # whether it would miss a gradient that no backward pass has made

    def __init__(self, model: nn.Module, world: World) -> None:
        self.world = world
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.gradient_bytes = sum(p.nbytes for p in self.parameters)

    @property
    def communicates(self) -> bool:
        return self.name != GradientReducer.name

    def backward(self, compute_loss: ComputeLoss, last: bool, slot: int | None) -> None:
        """Runs the forward and backward pass of the micro-batch in `slot`, if there is one.

        `last` marks this rank's last call of the step.
        """
        loss = compute_loss()
        if loss is not None:
            loss.backward()

    def disregard_pass(self) -> None:
        """Says that the pass under way runs only to keep in step, and so uses no parameter."""

    def sum(self, refrozen: bool, weights: Weights) -> Summed:
        """Ends the step. `refrozen` tells whether its passes froze or unfroze a parameter."""
        anywhere = self.finish(refrozen or bool(weights.unexpected))
        if anywhere is None:
            anywhere = refrozen or weights.unexpected is not None
        return Summed(anywhere, None)

    def scale(self, factor: float | Tensor) -> None:
        """Multiplies the summed gradients."""
        if gradients := [p.grad for p in self.parameters if p.grad is not None]:
            torch._foreach_mul_(gradients, factor)

    def flat_gradients(self) -> Tensor | None:
        """Returns one tensor that holds all the summed gradients and nothing else, if any does."""
        return None

    def finish(self, flag: bool) -> bool | None:
        """Returns once the gradients are summed.

        It tells whether any rank gave a `flag`, or None if that would take another collective.
        """
        return flag if self.world.size == 1 else None

    def close(self) -> None:
        """Lets go of the parameters."""

    def bytes_per_step(self) -> int:
        """Returns what the busiest rank sends, worked out from the tensors' sizes."""
        return 0

    def state_dict(self) -> StateDict:
        """Returns this rank's own state, if the reducer carries any between steps."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        pass


def ring_bytes(payload: float, ranks: int) -> int:
    """Returns what each rank sends in a ring all-reduce."""
    return round(2 * payload * (ranks - 1) / ranks)


def has_unusual_gradients(model: nn.Module) -> bool:
    """Tells whether they are sparse, complex or of mixed types, and so fit no flat buffer."""
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    return has_sparse_gradients(model) or len(dtypes) > 1 or any(d.is_complex for d in dtypes)


def has_sparse_gradients(model: nn.Module) -> bool:
    return any(getattr(layer, "sparse", False) is True for layer in model.modules())


def graph_of(outputs: Iterable[Tensor]) -> Iterator[Node]:
    """Yields each node that a backward pass from the tensors would run."""
    waiting, seen = [tensor.grad_fn for tensor in outputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            yield node
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
