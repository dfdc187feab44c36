"""Changes a model for the length of a block, so that checkpoints and callbacks never see it."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor, nn

from ray_ddp.recipe import Batch

Places = list[tuple[nn.Module, str, Tensor]]  # each parameter, with a layer and its name there
RECURRENT_LISTS = ("_flat_weights", "_flat_weight_refs")


@contextlib.contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Batch]]) -> Iterator[None]:
    """Gives each module another `forward`. Its hooks run around that as before."""
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in before.items():
            if own is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = own


def trainable_places(module: nn.Module) -> Places:
    return [
        (layer, name, parameter)
        for layer in module.modules()
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
        if parameter.requires_grad
    ]


@contextlib.contextmanager
def aliased(places: Places, aliases: dict[Tensor, Tensor]) -> Iterator[None]:
    """Gives the layers aliases of their parameters: the same memory, with gradients of their own.

    It adds any that are missing to `aliases`.
    """
    for layer, name, parameter in places:
        if parameter not in aliases:
            aliases[parameter] = nn.Parameter(parameter.detach())
        layer._parameters[name] = aliases[parameter]  # type: ignore[assignment]
    # A recurrent layer keeps a list of its weights, and would copy them all if that were stale.
    recurrent = {layer for layer, _, _ in places if isinstance(layer, nn.RNNBase)}
    lists = {layer: {name: vars(layer)[name] for name in RECURRENT_LISTS} for layer in recurrent}
    for layer in recurrent:
        weights = [getattr(layer, name, None) for name in layer._flat_weights_names]
        references = [None if each is None else weakref.ref(each) for each in weights]
        vars(layer).update(zip(RECURRENT_LISTS, (weights, references), strict=True))
    try:
        yield
    finally:
        for layer, name, parameter in places:
            layer._parameters[name] = parameter  # type: ignore[assignment]
        for layer, before in lists.items():
            vars(layer).update(before)


class EngineHook:
    """A parameter's hook that belongs to a reducer, and so is never deferred."""

    def __init__(self, call: Callable[[Tensor], object]) -> None:
        self._call = call

    def __call__(self, parameter: Tensor) -> None:
        self._call(parameter)


class DeferredHooks:
    """Holds back the user's hooks on parameters, which must see the whole batch's gradient."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._hooked = [p for p in parameters if p._backward_hooks or p._post_accumulate_grad_hooks]
        self._held: list[tuple[dict, dict]] = []

    def __enter__(self) -> None:
        for parameter in self._hooked:
            for hooks in filter(None, _hooks_of(parameter)):
                self._held.append((hooks, {key: hooks.pop(key) for key in _users(hooks)}))

    def __exit__(self, *_error: object) -> None:
        while self._held:
            hooks, held = self._held.pop()
            hooks.update(held)

    def run(self) -> None:
        """Calls the hooks on the summed gradients, as autograd would have."""
        for parameter in self._hooked:
            if (gradient := parameter.grad) is not None:
                on_gradient, afterwards = _hooks_of(parameter)
                for hook in _users(on_gradient).values():
                    if (changed := hook(gradient.clone())) is not None:
                        gradient.copy_(changed)
                for hook in _users(afterwards).values():
                    hook(parameter)


def _hooks_of(parameter: Tensor) -> tuple[dict, dict]:
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}


def _users(hooks: dict) -> dict:
    return {key: hook for key, hook in hooks.items() if not isinstance(hook, EngineHook)}
