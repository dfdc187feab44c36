"""Lets a recipe's functions use CPU tensors beside a batch that is on the GPU.

Only an operation that torch refuses is helped, so what is on the CPU on purpose stays there. A
Module's tensors then move to the GPU. Any other is copied for that one operation, since an array,
a view or the data set may share its memory.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ray_ddp.utils.device import is_gpu, send

Value = TypeVar("Value")
TO_NUMPY = (Tensor.numpy, Tensor.__array__)

_moved: list[tuple[Tensor, torch.device]] = []


class CpuFallback:
    """Finds out in a trial which functions need help, since it slows every operation in them."""

    def __init__(self) -> None:
        self.needy: set[str] = set()  # the names of those
        self._on_trial = False

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """What was moved in the block is on the GPU afterwards, even if the block took it back."""
        self._on_trial, first = True, len(_moved)
        try:
            yield
        finally:
            self._on_trial = False
        for tensor, device in _moved[first:]:
            tensor.data = tensor.data.to(device)

    def wrapped(self, name: str, function: Callable[..., Value]) -> Callable[..., Value]:
        """Returns the function, with help if it may need that."""
        if not (self._on_trial or name in self.needy):
            return function
        return functools.partial(helped, function, on_copy=lambda: self.needy.add(name))


def helped(
    function: Callable[..., Value], *arguments: object, on_copy: Callable[[], object] = list
) -> Value:
    """Calls the function. `on_copy` hears of each tensor that had to be copied."""
    mode = _Help(on_copy)
    with (
        register_module_forward_pre_hook(mode.enter_module),
        register_module_forward_hook(mode.leave_module, always_call=True),
        mode,
    ):
        return function(*arguments)


def helped_on(device: torch.device, function: Callable[..., Value]) -> Callable[..., Value]:
    """Returns the function, with help if the device is a GPU. It suits calls outside the steps."""
    return functools.partial(helped, function) if is_gpu(device) else function


def is_helped(function: object) -> bool:
    return isinstance(function, functools.partial) and function.func is helped


@contextlib.contextmanager
def returned_to_cpu() -> Iterator[None]:
    """Takes back what the block has moved, since the recipe may be used again in this process."""
    first = len(_moved)
    try:
        yield
    finally:
        own, _moved[first:] = _moved[first:], []
        with contextlib.suppress(RuntimeError):  # a GPU that has failed gives nothing back
            for tensor, _ in own:
                tensor.grad, tensor.data = None, tensor.data.cpu()


class _Help(TorchFunctionMode):
    def __init__(self, on_copy: Callable[[], object]) -> None:
        super().__init__()
        self._on_copy, self._modules = on_copy, list[nn.Module]()

    def enter_module(self, module: nn.Module, inputs: object) -> None:
        self._modules.append(module)
        # Its operations cannot be seen.
        if isinstance(module, torch.jit.ScriptModule) and (device := _gpu_among(inputs)):
            _move([*module.parameters(), *module.buffers()], device)

    def leave_module(self, *_call: object) -> None:
        del self._modules[-1:]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in TO_NUMPY and isinstance(args[0], Tensor) and is_gpu(args[0].device):
            self._on_copy()
            array = func(args[0].cpu(), *args[1:], **kwargs)
            array.flags.writeable = False  # type: ignore[attr-defined]  # a change would be lost
            return array
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            given = tree_leaves((args, kwargs))
            on_cpu = [each for each in given if isinstance(each, Tensor) and each.is_cpu]
            if not (on_cpu and (device := _gpu_among(given))):
                raise
        self._move_owned(on_cpu, device)
        copies = {id(each): send(each, device) for each in on_cpu if each.is_cpu}
        versions = {key: each._version for key, each in copies.items()}
        args, kwargs = tree_map_only(Tensor, lambda t: copies.get(id(t), t), (args, kwargs))
        result = func(*args, **kwargs)
        for tensor in (each for each in on_cpu if id(each) in copies):
            self._on_copy()
            if copies[id(tensor)]._version != versions[id(tensor)]:  # it was written to
                tensor.copy_(copies[id(tensor)])
                result = tensor if result is copies[id(tensor)] else result
        return result

    def _move_owned(self, on_cpu: list[Tensor], device: torch.device) -> None:
        """Moves those that a running Module holds. Its parameters and buffers go together."""
        for module in self._modules:
            plain = ([each] for each in vars(module).values() if _has_own_memory(each))
            for group in ([*module.parameters(), *module.buffers()], *plain):
                if set(map(id, group)) & set(map(id, on_cpu)):
                    _move(group, device)


def _gpu_among(values: object) -> torch.device | None:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return next((tensor.device for tensor in tensors if is_gpu(tensor.device)), None)


def _has_own_memory(value: object) -> bool:
    """Memory that numpy shares cannot be resized."""
    is_dense = isinstance(value, Tensor) and value.is_cpu and value.layout is torch.strided
    return is_dense and value._base is None and value.untyped_storage().resizable()  # type: ignore[attr-defined]


def _move(tensors: Sequence[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        if tensor.is_cpu:
            tensor.data = tensor.data.to(device)
            _moved.append((tensor, device))
