"""The interface of a strategy, which by itself is the one that does not communicate."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ray_ddp.engine.group import Group


class Strategy:
    """A step calls `backward` at least once, then `finish`. After that each parameter's gradient
    is the sum over all ranks, or None if no rank used the parameter."""

    name = "none"

    def __init__(self, model: nn.Module, group: Group) -> None:
        self.group = group
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.gradient_bytes = sum(p.nbytes for p in self.parameters)
        self.seconds = 0.0  # spent communicating or waiting, and not hidden behind compute

    def backward(self, compute_loss: Callable[[], Tensor | None], last: bool) -> None:
        loss = compute_loss()
        if loss is not None:
            loss.backward()

    def finish(self) -> None:
        pass

    def bytes_per_step(self) -> int:
        """What the busiest rank sends, worked out from the tensors' sizes."""
        return 0

    def state_dict(self) -> dict[str, Any]:
        """This rank's own state, if the strategy carries any between steps."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def ring_bytes(payload: float, ranks: int) -> int:
    return round(2 * payload * (ranks - 1) / ranks)
