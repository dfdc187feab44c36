"""All that a run trains, as one Module."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ray_ddp.callback import StateDict

SMALL_BYTES = 1 << 20


class TrainedModules(nn.Module):
    """The model, a loss that is a Module, and any other tensors that an optimizer holds.

    `extras` are the trained tensors outside the model. They are summed and saved like its own.
    """

    def __init__(self, model: nn.Module, loss: object) -> None:
        super().__init__()
        self.model = model
        self.loss = loss if isinstance(loss, nn.Module) else None
        self.extras: list[Tensor] = []
        self.cpu_originals: dict[str, Tensor] = {}  # small buffers, as they were on the CPU

    def move_to(self, device: torch.device) -> None:
        before = dict(self.named_buffers())
        self.to(device)
        self.cpu_originals = {
            name: before[name]
            for name, buffer in self.named_buffers()
            if buffer.device != before.get(name, buffer).device
            and buffer.layout is torch.strided
            and buffer.nbytes <= SMALL_BYTES
        }

    def adopt(self, held: Iterable[Tensor], device: torch.device) -> None:
        """Takes on those of the optimizers' tensors that are not the model's."""
        own, known = set(self.model.parameters()), set(self.parameters())
        self.extras = [tensor for tensor in held if tensor not in own]
        for number, tensor in enumerate(self.extras):
            if tensor not in known:
                tensor.data = tensor.data.to(device)
                # register_parameter refuses a plain tensor, and a wrapped one is another leaf.
                self._parameters[f"tensor{number}"] = tensor  # type: ignore[assignment]


class Extras:
    """The trained tensors outside the model, as a part of the state."""

    def __init__(self, trained: TrainedModules) -> None:
        self._tensors = trained.extras

    def state_dict(self) -> StateDict:
        return {str(number): tensor.detach() for number, tensor in enumerate(self._tensors)}

    @torch.no_grad()
    def load_state_dict(self, state: StateDict) -> None:
        for number, tensor in enumerate(self._tensors):
            tensor.copy_(state[str(number)])
