"""Chooses the layers that FSDP gathers one at a time, by watching a few forward passes.

A layer can be such a unit only if its weights are used inside its own call alone, all that it
computes for the loss leaves through its result, and every micro-batch calls it alike.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from ray_ddp.data import nested

MAX_BYTES, MAX_SHARE = 256 << 20, 1 / 8  # a larger layer is split further, where it can be
MIN_BYTES, MIN_SHARE = 1 << 20, 1 / 1000  # a smaller one is gathered with its parent
# A layer that reads values may skip any of its parts. If it is larger than the first share, it is
# trusted to run its stacks of layers, and a part that is larger than the second.
BRANCHING_SHARE, MAIN_SHARE = 1 / 4, 1 / 2
# Python can branch on what these return, or on its shape.
READING = {
    Tensor.__bool__, Tensor.__index__, Tensor.__int__, Tensor.item, Tensor.tolist, Tensor.nonzero,
    torch.nonzero, torch.unique, Tensor.unique,
}  # fmt: skip
DIFFERENTIATING = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def unfit_layers(
    model: nn.Module,
    kept_whole: Collection[Tensor],
    trials: Iterable[Sequence[Callable[[], object]]],
) -> set[str]:
    """Returns the names of the layers that cannot be units. Each trial is passes of one kind."""
    watch = _Watch(model, kept_whole)
    sizes = sizes_of(model, kept_whole)
    unfit = set(_sharing_weights(model, kept_whole))
    called = set[nn.Module]()
    for passes in trials:
        orders = [watch.calls_in(run_pass) for run_pass in passes]
        called.update(*orders)
        for parent in model.modules():
            children = set(parent.children())
            if len({tuple(each for each in order if each in children) for order in orders}) > 1:
                unfit.update(below for child in children for below in child.modules())
    for layer in watch.reading:
        is_small = sizes[layer] <= BRANCHING_SHARE * sizes[model]
        for child in layer.children():
            is_stack = isinstance(child, (*CONTAINERS, nn.Sequential))
            if is_small or not (is_stack or sizes[child] > MAIN_SHARE * sizes[model]):
                unfit.update(child.modules())
    unfit |= watch.leaking
    fit = set() if watch.differentiates else called - unfit
    return {name for name, layer in model.named_modules() if layer not in fit}


def units_of(model: nn.Module, kept_whole: Collection[Tensor], unfit: Collection[str]) -> list[str]:
    """Returns the names of the units, each after those inside it."""
    sizes, units = sizes_of(model, kept_whole), list[str]()
    most = min(MAX_BYTES, MAX_SHARE * sizes[model])
    least = min(MIN_BYTES, MIN_SHARE * sizes[model])
    names = {layer: name for name, layer in model.named_modules()}

    def left_over(layer: nn.Module) -> int:
        if (name := names.pop(layer, None)) is None:  # it has another parent too
            return 0
        is_fit, size = bool(name) and name not in unfit, sizes[layer]
        if size > most or not is_fit:
            size -= sum(sizes[child] - left_over(child) for child in layer.children())
        if is_fit and size > least:
            units.append(name)
            return 0
        return size

    left_over(model)
    return units


def sizes_of(model: nn.Module, kept_whole: Collection[Tensor]) -> dict[nn.Module, int]:
    return {
        layer: sum(p.nbytes for p in layer.parameters() if p not in kept_whole)
        for layer in model.modules()
    }


def _sharing_weights(model: nn.Module, kept_whole: Collection[Tensor]) -> Iterator[nn.Module]:
    """Yields the layers with a weight that is also a layer's outside them."""

    def places(layer: nn.Module) -> collections.Counter[Tensor]:
        named = layer.named_parameters(remove_duplicate=False)
        return collections.Counter(p for _, p in named if p not in kept_whole)

    everywhere = places(model)
    for layer in model.modules():
        if any(count != everywhere[p] for p, count in places(layer).items()):
            yield layer


class _Watch(TorchFunctionMode):
    """Notes for each tensor the layers that it belongs inside, and sees where it is used."""

    def __init__(self, model: nn.Module, kept_whole: Collection[Tensor]) -> None:
        super().__init__()
        self._layers = [
            layer
            for layer in model.modules()
            if not isinstance(layer, (*CONTAINERS, torch.jit.ScriptModule))
        ]
        self._freed_with = WeakTensorKeyDictionary()  # weights and their views
        for layer in self._layers:
            for parameter in layer.parameters():
                if parameter not in kept_whole:
                    self._freed_with.setdefault(parameter, set()).add(layer)
        self._made_in = WeakTensorKeyDictionary()
        self._open: list[nn.Module] = []
        self._inputs: list[list[tuple[Tensor, int]]] = []
        self._calls: list[nn.Module] = []
        self.leaking, self.reading = set[nn.Module](), set[nn.Module]()
        self.differentiates = False

    def calls_in(self, run_pass: Callable[[], object]) -> list[nn.Module]:
        """Returns the layers in the order in which the pass calls them."""
        self._calls = []
        with contextlib.ExitStack() as hooks:
            for layer in self._layers:
                first = layer.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
                hooks.enter_context(first)
                hooks.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            with self:
                self._use(_tensors(run_pass()))
        return self._calls

    def _enter(self, layer: nn.Module, args: object, kwargs: object) -> None:
        self._open.append(layer)
        self._calls.append(layer)
        self._inputs.append([(t, t._version) for t in _tensors((args, kwargs)) if t.requires_grad])

    def _leave(self, layer: nn.Module, _args: object, result: object) -> None:
        self._open.pop()
        if any(tensor._version != version for tensor, version in self._inputs.pop()):
            self.leaking.add(layer)
        for tensor in _tensors(result):
            if tensor in self._made_in:
                self._made_in[tensor] = self._made_in[tensor] - {layer}

    def _use(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            inside = self._freed_with.get(tensor) or self._made_in.get(tensor, ())
            self.leaking.update(layer for layer in inside if layer not in self._open)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        self.differentiates |= func in DIFFERENTIATING
        if func in READING or (func is torch.where and len(args) == 1):
            self.reading.update(self._open[-1:])
        made = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if made or func in READING:
            given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            self._use(given)
            for tensor in made:
                for weight in (each for each in given if each in self._freed_with):
                    if shares_memory(tensor, weight):
                        self._freed_with[tensor] = self._freed_with[weight]
                if tensor.requires_grad:
                    self._made_in[tensor] = frozenset(self._open)
        return result


def shares_memory(one: Tensor, other: Tensor) -> bool:
    is_dense = one.layout is other.layout is torch.strided
    return is_dense and one.untyped_storage() is other.untyped_storage()


def _tensors(value: object) -> list[Tensor]:
    return [tensor for _, tensor in nested.tensors(value)]
