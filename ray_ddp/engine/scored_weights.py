"""The weights that are scored and kept, where they are not those that are being trained."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ray_ddp.callback import StateDict, Stateful
from ray_ddp.checkpoint.serialization import copy_to_cpu
from ray_ddp.engine.modes import Modes
from ray_ddp.parallel.dtensors import local, own_rows
from ray_ddp.parallel.strategy import Strategy


class ScoredWeights:
    """A moving average, or what an optimizer's `eval()` puts in, as schedule-free ones do.

    A checkpoint's model has the scored weights. This part of the state has the trained ones, and
    is restored after the model.
    """

    def __init__(self, strategy: Strategy, modes: Modes, decay: float | None) -> None:
        self._strategy, self._modes, self._decay = strategy, modes, decay
        self._named = dict(strategy.trained.named_parameters())
        self.averages: dict[str, Tensor] = {}
        self._reducer: object = None
        self._switches = [
            optimizer
            for optimizer in strategy.optimizers.named.values()
            if hasattr(optimizer, "train") and hasattr(optimizer, "eval")
        ]
        self._switch("train")

    def before_update(self) -> None:
        """Starts the average of each parameter that is about to change for the first time."""
        if self._decay is not None and self._reducer is not self._strategy.reducer:
            self._reducer = self._strategy.reducer
            for name, parameter in self._named.items():
                if parameter.requires_grad and name not in self.averages:
                    # In half precision, a small step towards the weights would round to nothing.
                    wide = torch.promote_types(parameter.dtype, torch.float32)
                    self.averages[name] = local(parameter).to(wide, copy=True)

    def after_step(self) -> None:
        if self._decay is not None and self.averages:
            now = [local(self._named[n]).to(each.dtype) for n, each in self.averages.items()]
            torch._foreach_lerp_(list(self.averages.values()), now, 1 - self._decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Puts the scored weights into the model, and afterwards the trained ones, bit for bit."""
        trained = {name: local(self._named[name]).clone() for name in self._differing()}
        self._switch("eval")
        self._put(self.averages)
        try:
            yield
        finally:
            self._switch("train")
            self._put(trained)

    def _switch(self, mode: str) -> None:
        if self._switches:
            with self._strategy.updating(self._switches, steps=False):
                for optimizer in self._switches:
                    getattr(optimizer, mode)()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Makes every rank's model the one that `load_model` would give. All ranks must call it."""
        self._strategy.buffers.share()
        with self.applied(), self._modes.evaluating():
            yield

    def view(self, part: Stateful) -> Stateful:
        """Returns a part of the state that is saved with the scored weights in it."""
        return _Scored(part, self) if self._decay is not None or self._switches else part

    def state_dict(self) -> StateDict:
        if not (names := self._differing()):
            return {}
        named, as_stored = self._named, self._strategy.as_stored
        wider = {
            n: as_stored(a, named[n]) for n, a in self.averages.items() if a.dtype != named[n].dtype
        }
        trained = {name: as_stored(local(named[name]), named[name]) for name in names}
        return {"trained": trained, "averaged": list(self.averages), "wider": wider}

    def load_state_dict(self, state: StateDict) -> None:
        for name in state["averaged"]:
            parameter, wider = self._named[name], state["wider"].get(name)
            own = local(parameter) if wider is None else own_rows(wider, parameter)
            self.averages[name] = own.to(parameter.device, copy=True)
        for name, value in state["trained"].items():
            self._put({name: own_rows(value, self._named[name])})

    def _differing(self) -> list[str]:
        held = set(self._strategy.optimizers.parameters()) if self._switches else set()
        return [name for name, p in self._named.items() if p in held or name in self.averages]

    @torch.no_grad()
    def _put(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            local(self._named[name]).copy_(value)


class _Scored:
    def __init__(self, part: Stateful, weights: ScoredWeights) -> None:
        self._part, self._weights = part, weights

    def state_dict(self) -> StateDict:
        with self._weights.applied():
            return copy_to_cpu(self._part.state_dict())

    def load_state_dict(self, state: StateDict) -> None:
        self._part.load_state_dict(state)
