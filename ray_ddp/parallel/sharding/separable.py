"""Makes sure that an optimizer takes the same step when each rank updates only its share.

Torch's own are known. The real steps of any other are watched for values that cross a share.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, optim
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from ray_ddp.errors import InputError, refuse_inexact
from ray_ddp.parallel.optimizers import Optimizers, has_hooks, optimizers_in, parameters_of
from ray_ddp.parallel.world import World

BY_ELEMENT = (
    optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adagrad,
    optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD, optim.SparseAdam,
)  # fmt: skip
BY_PARAMETER = (optim.Adafactor, optim.Muon)
# Operators that go element by element, without torch's tag for that.
ELEMENTWISE = {
    "alias", "detach", "view", "_unsafe_view", "view_as_real", "view_as_complex", "clone", "copy",
    "_to_copy", "zero", "fill", "zeros_like", "ones_like", "full_like", "empty_like", "new_zeros",
    "new_ones", "new_full", "new_empty", "masked_fill", "where", "floor_divide",
}  # fmt: skip
REDUCING_LISTS = {"_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm"}
LEAVING_TORCH = {Tensor.numpy, Tensor.tolist, Tensor.data_ptr, Tensor.__array__}
MEASURING = {Tensor.size, Tensor.numel, Tensor.__len__, torch.numel, Tensor.shape.__get__}  # type: ignore[attr-defined]


def is_known(optimizer: Optimizer) -> bool:
    return type(optimizer) in (*BY_ELEMENT, *BY_PARAMETER)


def refuse_inseparable(optimizers: Optimizers, by_rows: bool) -> None:
    """Raises InputError for an optimizer that is known not to work on a share."""
    for optimizer in optimizers.named.values():
        name = type(optimizer).__name__
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if optimizers_in(optimizer) or (closure and closure.default is closure.empty):
            raise InputError(
                f"--shard cannot split {name}, whose step goes by all parameters together or by "
                "another optimizer. Drop --shard, or use one such as AdamW or SGD."
            )
        _refuse_hooks(optimizer)
        if by_rows and isinstance(optimizer, BY_PARAMETER):
            raise InputError(
                f"--shard full cannot split {name}, whose step needs each parameter whole. Use "
                "--shard optimizer, or one that goes element by element, as AdamW does."
            )


def _refuse_hooks(optimizer: Optimizer) -> None:
    if has_hooks(optimizer):
        raise InputError(
            f"--shard cannot split {type(optimizer).__name__}, since a hook on its step would see "
            "only a rank's share of the gradients. Drop the hook, or --shard."
        )


@contextlib.contextmanager
def watching(
    optimizers: Iterable[Optimizer],
    shares: Collection[Tensor],
    by_element: bool,
    world: World,
    allow_inexact: bool,
) -> Iterator[None]:
    """Watches the optimizers' steps in the block, and then raises InputError on all ranks or none.

    No value may pass from one of the `shares` to another, nor `by_element` within one.
    """
    watches = []
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            _refuse_hooks(optimizer)  # which a callback may add
            if not (is_known(optimizer) or allow_inexact or world.size == 1):
                watches.append(watch := _Watch(optimizer, shares, by_element))
                for method in (m for m in ("step", "train", "eval") if hasattr(optimizer, m)):
                    stack.enter_context(watch.around(optimizer, method))
        yield
    own = [watch.fault for watch in watches if watch.fault]
    for faults in filter(None, world.all_gather_small(own) if watches else ()):
        refuse_inexact(
            allow_inexact,
            f"--shard cannot split {faults[0]}. Drop --shard, or use an optimizer such as AdamW. "
            "One that only needs each parameter whole works under --shard optimizer.",
        )


class _Watch(TorchDispatchMode):
    """Follows which share each tensor of a step comes from, and notes the first `fault`."""

    def __init__(self, optimizer: Optimizer, shares: Collection[Tensor], by_element: bool) -> None:
        super().__init__()
        self._name, self.by_element, self.fault = type(optimizer).__name__, by_element, ""
        self.origins = WeakTensorKeyDictionary()  # tensor -> the numbers of its shares
        for number, parameter in enumerate(parameters_of(optimizer)):
            if parameter in shares:
                state = _tensors(optimizer.state.get(parameter))
                for tensor in _tensors([parameter, parameter.grad, [t for t in state if t.ndim]]):
                    self.origins[tensor] = {number}

    @contextlib.contextmanager
    def around(self, optimizer: Optimizer, name: str) -> Iterator[None]:
        """Is active, during the block, in the optimizer's method of that name."""
        method, was_own = getattr(optimizer, name), name in vars(optimizer)

        @functools.wraps(method)
        def watched(*args: object, **kwargs: object) -> object:
            with _Reads(self), self:
                return method(*args, **kwargs)

        setattr(optimizer, name, watched)
        try:
            yield
        finally:
            delattr(optimizer, name)
            if was_own:  # a scheduler's wrapper
                setattr(optimizer, name, method)

    def note(self, fault: str) -> None:
        self.fault = self.fault or f"{self._name}, whose step {fault}"

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        name, given = func.overloadpacket.__name__, [*args, *(kwargs or {}).values()]
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.note("draws random numbers")
        elif name.startswith(("_foreach_", "_fused_")):  # one operation for each list's n-th item
            for number, made in enumerate(_tensors(args[0] if result is None else result)):
                own = [a[number : number + 1] if isinstance(a, list | tuple) else a for a in given]
                self._pass_on(name, name not in REDUCING_LISTS, _tensors(own), made)
        else:
            is_elementwise = torch.Tag.pointwise in func.tags or name.rstrip("_") in ELEMENTWISE
            self._pass_on(name, is_elementwise, _tensors(given), result)
        return result

    def _pass_on(self, name: str, is_elementwise: bool, given: list[Tensor], made: object) -> None:
        origins = set[int]().union(*(self.origins.get(tensor, ()) for tensor in given))
        if not origins:
            return
        if len(origins) > 1:
            self.note(f"takes several parameters together (in {name})")
        elif type(made) in (float, int) or (self.by_element and not is_elementwise):
            self.note(f"takes a parameter's elements together (in {name})")
        for tensor in _tensors(made):
            self.origins[tensor] = origins
            if (base := tensor._base) is not None and any(tensor is each for each in given):
                self.origins[base] = origins | self.origins.get(base, set())  # written through


class _Reads(TorchFunctionMode):
    """Notes what a step learns of a share without any operator."""

    def __init__(self, watch: _Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if args and isinstance(args[0], Tensor) and args[0] in self._watch.origins:
            if func in LEAVING_TORCH:
                self._watch.note("computes outside torch")
            elif self._watch.by_element and func in MEASURING:
                self._watch.note("goes by a parameter's size")
        return func(*args, **(kwargs or {}))


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
