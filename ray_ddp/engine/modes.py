"""Which layers are in training mode and which parameters are frozen, and how both are saved."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from ray_ddp.callback import StateDict
from ray_ddp.parallel.buffers import NormLayer
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.parallel.trained import TrainedModules


class Modes:
    """Puts the model in training mode, but for what the recipe's `model` set aside on purpose.

    That is a norm layer in evaluation mode that is frozen or whose parent trains, and a wholly
    frozen part in evaluation mode whose parent trains. Other layers are not on purpose:
    `from_pretrained` leaves every one in evaluation mode.
    """

    def __init__(self, trained: TrainedModules) -> None:
        self._trained = trained
        self.kept = dict(_set_aside(trained.model, "", parent_trains=False))
        self._frozen = [layer for layer in self.kept.values() if _is_frozen(layer)]
        trained.model.train()
        for layer in self.kept.values():
            layer.eval()

    def keep_frozen_parts(self) -> None:
        """Undoes a callback's `model.train()` on what was set aside and is still frozen."""
        for layer in self._frozen:
            if layer.training and _is_frozen(layer):
                layer.eval()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Afterwards each layer has its mode back, or trains if the block woke it alone."""
        before = {layer: layer.training for layer in self._trained.modules()}
        self._trained.eval()
        try:
            yield
        finally:
            if not self._trained.model.training:
                before |= {layer: True for layer in before if layer.training}
            self._trained.train()  # a layer's own train() may do more than set the flag
            for layer, training in before.items():
                if layer.training != training:
                    layer.train(training)


class Freezing:
    """What callbacks change of the modes, the frozen parameters and the optimizers' groups.

    As a part of the state it must be restored before the optimizers.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._at_start = self._now()

    def state_dict(self) -> StateDict:
        now = self._now()
        # With `info.restoring`, model() may take a way that leaves other layers in training mode.
        return now if now != self._at_start or now["evaluating"] else {}

    def load_state_dict(self, state: StateDict) -> None:
        trained = self._strategy.trained
        frozen, evaluating = set(state["frozen"]), set(state["evaluating"])
        for name, parameter in trained.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for name, layer in trained.named_modules():
            layer.training = name not in evaluating
        self._strategy.optimizers.regroup(state["groups"], dict(trained.named_parameters()))
        self._strategy.follow_freezing()

    def _now(self) -> StateDict:
        trained = self._strategy.trained
        names: dict[Tensor, str] = {p: name for name, p in trained.named_parameters()}
        return {
            "frozen": [name for parameter, name in names.items() if not parameter.requires_grad],
            "evaluating": [name for name, layer in trained.named_modules() if not layer.training],
            "groups": self._strategy.optimizers.grouping(names),
        }


def _set_aside(layer: nn.Module, name: str, parent_trains: bool) -> Iterator[tuple[str, nn.Module]]:
    if not layer.training:
        if isinstance(layer, NormLayer):
            on_purpose = parent_trains or (layer.affine and _is_frozen(layer))
        else:
            on_purpose = parent_trains and _is_frozen(layer)
        if on_purpose:
            yield name, layer
            return
    for key, child in layer.named_children():
        yield from _set_aside(child, f"{name}.{key}".lstrip("."), layer.training)


def _is_frozen(layer: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in layer.parameters())
