"""Plain attributes of layers that change during a run, such as a dropout rate that is annealed."""

from torch import Tensor, nn

from ray_ddp.hooks import StateDict

MAX_TENSOR_BYTES = 1 << 20


class Attributes:
    """Numbers and small tensors that no `state_dict` has, as a part of the state.

    A layer that has also changed an attribute of another kind is left out. That is a cache, which
    the numbers describe.
    """

    def __init__(self, trained: nn.Module) -> None:
        self._trained = trained
        self._at_start = {name: dict(vars(layer)) for name, layer in trained.named_modules()}

    def state_dict(self) -> StateDict:
        state = {}
        for name, layer in self._trained.named_modules():
            before = self._at_start.get(name, {})
            changed = {
                key: value
                for key, value in vars(layer).items()
                if key != "training" and not (key in before and _is_same(before[key], value))
            }
            if changed and all(map(_can_be_saved, changed.values())):
                state[name] = {
                    key: value.detach() if isinstance(value, Tensor) else value
                    for key, value in changed.items()
                }
        return state

    def load_state_dict(self, state: StateDict) -> None:
        device = next(self._trained.parameters()).device
        for name, attributes in state.items():
            vars(self._trained.get_submodule(name)).update(
                (key, value.to(device) if isinstance(value, Tensor) else value)
                for key, value in attributes.items()
            )


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in (int, float) and one == other)


def _can_be_saved(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value.is_sparse and value.nbytes <= MAX_TENSOR_BYTES
    return isinstance(value, int | float | str | None)
