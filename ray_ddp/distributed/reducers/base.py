"""The interface of a reducer. The base class is the one that does not communicate."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor, nn

from ray_ddp.distributed.communicator import Communicator
from ray_ddp.hooks import StateDict

ComputeLoss: TypeAlias = Callable[[], Tensor | None]  # None: the micro-batch adds no gradient


class GradientReducer:
    """Sums gradients over the ranks.

    A step calls `backward` at least once, then `finish`. After that each parameter's gradient is
    the sum over all ranks, or None if no rank used the parameter.
    """

    name = "none"
    loss_factor = 1  # by which `backward` multiplies the loss

    def __init__(self, model: nn.Module, communicator: Communicator) -> None:
        self.communicator = communicator
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.gradient_bytes = sum(p.nbytes for p in self.parameters)
        self.seconds = 0.0  # spent communicating or waiting, and not hidden behind compute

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

    def finish(self, flag: bool) -> bool | None:
        """Returns once the gradients are summed.

        It tells whether any rank gave a `flag`, or None if that would take another collective.
        """
        return flag if self.communicator.size == 1 else None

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
    sparse = any(getattr(layer, "sparse", False) is True for layer in model.modules())
    return sparse or len(dtypes) > 1 or any(dtype.is_complex for dtype in dtypes)
