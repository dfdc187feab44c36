"""Lets a callback use split weights as it would whole ones.

Left to themselves they would mislead it: `weight.norm().item()` gives the norm of a rank's rows,
a random fill gives every rank the same rows, and new `.data` is ignored.
"""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ray_ddp.parallel.dtensors import is_dtensor, local, own_rows

# What needs no values.
DESCRIBING = {
    "__get__", "__set__", "__hash__", "__len__", "data_ptr", "detach", "dim", "element_size",
    "is_complex", "is_contiguous", "is_floating_point", "ndimension", "nelement", "numel",
    "register_hook", "register_post_accumulate_grad_hook", "requires_grad_", "size", "stride",
    "untyped_storage",
}  # fmt: skip
TRANSPOSING = [getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH")]


class _Copy:
    def __init__(self, split: Tensor) -> None:
        self.split = split
        self.whole: Tensor = split.detach().full_tensor().clone()  # type: ignore[attr-defined]
        self._version = self.whole._version

    def write_back(self) -> None:
        if self.whole._version != self._version:
            local(self.split).copy_(own_rows(self.whole.detach(), self.split))
            self._version = self.whole._version


class Gathering(TorchFunctionMode):
    """Runs each operation on a whole copy, and writes changes back to the rank's rows.

    `agree` is called before each gather, which is a collective.
    """

    def __init__(self, agree: Callable[[], None]) -> None:
        super().__init__()
        self._agree = agree
        self._viewed: list[_Copy] = []  # through whose views a weight may yet be changed

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func == Tensor.data.__set__ and is_dtensor(args[0]):  # type: ignore[attr-defined]
            func, args = Tensor.copy_, (args[0].detach(), args[1].detach())  # type: ignore[attr-defined]
        if getattr(func, "__name__", "") in DESCRIBING and func not in TRANSPOSING:
            return func(*args, **kwargs)
        copies: dict[int, _Copy] = {}
        for each in tree_leaves((args, kwargs)):
            if is_dtensor(each) and id(each) not in copies:
                self._agree()
                copies[id(each)] = _Copy(each)
        if copies:
            wholes = {key: copy.whole for key, copy in copies.items()}
            args, kwargs = tree_map_only(Tensor, lambda t: wholes.get(id(t), t), (args, kwargs))
        result = func(*args, **kwargs)
        for copy in (*self._viewed, *copies.values()):
            copy.write_back()
        made = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        for copy in copies.values():
            if result is copy.whole and getattr(func, "__name__", "").endswith("_"):
                return copy.split
            if any(copy.whole is each or copy.whole is each._base for each in made):
                self._viewed.append(copy)
        return result
