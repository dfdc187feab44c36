"""Lets the dry run use a GPU for a model that is too large for it, and not yet split."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only


class Offloaded(Tensor):
    """Counts as a tensor on the device. Its values stay on the CPU, and each use copies them.

    Its views and casts are offloaded too, so a graph that saves them keeps nothing on the device.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    values_on_cpu: Tensor

    @staticmethod
    def __new__(cls, values: Tensor, device: torch.device, dtype: torch.dtype) -> "Offloaded":
        layout = values.shape, values.stride(), values.storage_offset()
        made = Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=device)
        made.values_on_cpu = values
        return made

    def data_ptr(self) -> int:
        return self.values_on_cpu.data_ptr()

    def copied(self) -> Tensor:
        return self.values_on_cpu.to(self.device, self.dtype, copy=True)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch._ops.OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        first, kwargs = args[0], dict(kwargs or {})
        if isinstance(first, Offloaded) and func.is_view:
            views = func(first.values_on_cpu, *args[1:], **kwargs)

            def offloaded(view: Tensor) -> Offloaded:
                is_same_type = view.dtype == first.values_on_cpu.dtype
                return Offloaded(view, first.device, first.dtype if is_same_type else view.dtype)

            result = tree_map_only(Tensor, offloaded, views)
            return return_and_correct_aliasing(func, tuple(args), kwargs, result)
        if isinstance(first, Offloaded) and func is torch.ops.aten._to_copy.default:
            dtype = kwargs.get("dtype")
            is_cast = isinstance(dtype, torch.dtype) and dtype.itemsize < first.itemsize
            if is_cast and kwargs.get("device") in (None, first.device):  # as autocast's are
                return Offloaded(first.values_on_cpu, first.device, dtype)  # type: ignore[arg-type]
        lent_ones = {
            id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, Offloaded)
        }
        copies = {key: each.copied() for key, each in lent_ones.items()}
        args, kwargs = tree_map_only(Offloaded, lambda each: copies[id(each)], (args, kwargs))
        result = func(*args, **kwargs)
        if func._schema.is_mutable:
            for key, each in lent_ones.items():
                if each.dtype == each.values_on_cpu.dtype:
                    each.values_on_cpu.copy_(copies[key])
                result = each if result is copies[key] else result
        return result


@contextlib.contextmanager
def offloading(model: nn.Module, large: Collection[Tensor], device: torch.device) -> Iterator[None]:
    """Has the model hold `Offloaded` parameters in place of these, which are on the CPU."""
    others: dict[Tensor, nn.Parameter] = {
        p: nn.Parameter(Offloaded(p.detach(), device, p.dtype), p.requires_grad) for p in large
    }
    places = [
        (layer, name, parameter)
        for layer in model.modules()
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
        if parameter in others
    ]
    for layer, name, parameter in places:
        setattr(layer, name, others[parameter])
    try:
        yield
    finally:
        for layer, name, parameter in places:
            setattr(layer, name, parameter)
