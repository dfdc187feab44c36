"""The interface of a reducer. The base class is the one that does not communicate."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ray_ddp.callback import StateDict
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.utils.device import storage_address

Gradients: TypeAlias = Sequence[Tensor | None]  # of each parameter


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
    adds_passes_in_place = True  # whether they add up in `grad`, with no hook on the parameter

    def __init__(self, model: nn.Module, world: World) -> None:
        self.world = world
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.gradient_bytes = sum(p.nbytes for p in self.parameters)

    @property
    def communicates(self) -> bool:
        return self.name != GradientReducer.name

    def backward(self, loss: Tensor | None, last: bool, slot: int | None) -> None:
        """Runs the backward pass of the micro-batch in `slot`, if it has a loss.

        `last` marks this rank's last call of the step.
        """
        if loss is not None:
            loss.backward()

    def zeros_for(self, parameter: Tensor) -> Tensor:
        """Returns a tensor in which the parameter's gradient can add up during this step."""
        return torch.zeros_like(parameter)

    def backward_without_effect(self, loss: Tensor) -> None:
        """Runs a dummy's backward pass for its collectives. No parameter counts as used by it."""
        gradients_of(loss, self.parameters)

    def handed_over(self, gradients: Gradients) -> Tensor | None:
        """Adds gradients to the parameters' own, or returns a loss whose backward pass does.

        The latter serves a reducer that works by hooks, and the user's own hooks.
        """
        pairs = [(p, g) for p, g in zip(self.parameters, gradients, strict=True) if g is not None]
        if self.works_by_hooks or any(
            p._post_accumulate_grad_hooks or g.is_sparse for p, g in pairs
        ):
            return _Given.apply([g for _, g in pairs], *(p for p, _ in pairs)) if pairs else None
        seen: set[int] = set()
        for parameter, gradient in pairs:
            memory = storage_address(gradient)
            if parameter.grad is not None:
                parameter.grad.add_(gradient)
            # As autograd does: two parameters may get one tensor, or an expanded or transposed one.
            elif gradient.stride() != parameter.stride() or memory in seen:
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
            else:
                parameter.grad = gradient
                seen.add(memory)
        return None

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


class _Given(torch.autograd.Function):
    @staticmethod
    def forward(context: Batch, gradients: Gradients, *parameters: Tensor) -> Tensor:
        context.gradients = gradients
        return parameters[0].new_zeros(()).real

    @staticmethod
    def backward(context: Batch, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient * factor for gradient in context.gradients)


def gradients_of(loss: Tensor | None, parameters: Sequence[Tensor]) -> Gradients:
    """Returns the loss's gradients, and leaves the parameters' own as they are."""
    wanted = [each for each in parameters if each.requires_grad]
    if loss is None or not (loss.requires_grad and wanted):
        return [None] * len(parameters)
    if not is_reentrant([loss]):
        found = iter(torch.autograd.grad(loss, wanted, allow_unused=True))
        return [next(found) if each.requires_grad else None for each in parameters]
    before = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    loss.backward()
    gradients = [parameter.grad for parameter in parameters]
    for parameter, gradient in zip(parameters, before, strict=True):
        parameter.grad = gradient
    return gradients


def is_reentrant(outputs: Iterable[Tensor]) -> bool:
    """Tells whether the graph holds a reentrant activation checkpoint."""
    return any("Checkpoint" in node.name() for node in graph_of(outputs))


def ring_bytes(payload: float, ranks: int) -> int:
    """Returns what each rank sends in a ring all-reduce."""
    return round(2 * payload * (ranks - 1) / ranks)


def has_unusual_gradients(model: nn.Module) -> bool:
    """Tells whether they are sparse, complex or of mixed types, and so fit no flat buffer."""
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    return has_sparse_gradients(model) or len(dtypes) > 1 or any(d.is_complex for d in dtypes)


def has_sparse_gradients(model: nn.Module) -> bool:
    return any(getattr(layer, "sparse", False) is True for layer in model.modules())


def graph_of(outputs: Iterable[Tensor], until: Iterable[Node | None] = ()) -> Iterator[Node]:
    """Yields each node that a backward pass from the tensors would run, before those `until`."""
    waiting, seen = [tensor.grad_fn for tensor in outputs], set(until)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            yield node
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
