"""Reducers that sum all gradients as one buffer, after the backward pass."""

import abc

import torch
from torch import Tensor, nn

from ray_ddp.parallel.reducers.base import GradientReducer
from ray_ddp.parallel.world import World


class FlatBuffer:
    """A view for each parameter's gradient, a flag for each that it was used, and a spare flag."""

    def __init__(self, values: Tensor, parameters: list[nn.Parameter]) -> None:
        self.values, self.used = values, values[-len(parameters) - 1 : -1]
        self.gradients, self.flag = values[: -len(parameters) - 1], values[-1]
        self.views = gradient_views(values, parameters)


def gradient_views(values: Tensor, parameters: list[nn.Parameter]) -> list[Tensor]:
    """Cuts the start of `values` into a gradient for each parameter."""
    sizes = [p.numel() for p in parameters]
    # Fused optimizers need a gradient laid out like its parameter.
    return [
        piece.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
        for piece, p in zip(values[: sum(sizes)].split(sizes), parameters, strict=True)
    ]


class FlatReducer(GradientReducer, abc.ABC):
    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model, world)
        self.length = sum(p.numel() + 1 for p in self.parameters) + 1
        self.total = FlatBuffer(self.parameters[0].new_zeros(self.length), self.parameters)
        self._numbers: dict[Tensor, int] = {p: n for n, p in enumerate(self.parameters)}

    def outgoing(self) -> FlatBuffer:
        """Returns the buffer for this rank's gradients of the present step."""
        return self.total

    def zeros_for(self, parameter: Tensor) -> Tensor:
        return self.outgoing().views[self._numbers[parameter]].zero_()

    def flat_gradients(self) -> Tensor | None:
        pairs = zip(self.parameters, self.total.views, strict=True)
        return self.total.gradients if all(p.grad is view for p, view in pairs) else None

    @abc.abstractmethod
    def sum_into_total(self) -> None: ...

    def finish(self, flag: bool) -> bool | None:
        buffer = self.outgoing()
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        all_used = len(gradients) == len(self.parameters)
        if all_used:
            torch._foreach_copy_(buffer.views, gradients)
            buffer.used.fill_(1)
        else:
            buffer.used.zero_()
            for number, parameter in enumerate(self.parameters):
                if parameter.grad is None:
                    buffer.views[number].zero_()
                else:
                    buffer.views[number].copy_(parameter.grad)
                    buffer.used[number] = 1
        buffer.flag.fill_(flag)
        self.world.monitor.enter_collective()
        self.sum_into_total()
        # Reading the flags waits for a GPU, so they are read only when they can matter.
        used = None if all_used else self.total.used.tolist()
        for number, parameter in enumerate(self.parameters):
            parameter.grad = self.total.views[number] if used is None or used[number] else None
        return bool(self.total.flag) if self.total.flag.is_cpu else None


def sum_in_rank_order(parts: list[Tensor], out: Tensor) -> None:
    torch.add(parts[0], parts[1], out=out)
    for part in parts[2:]:
        out.add_(part)
