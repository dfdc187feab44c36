"""`per_sample`: a function that the user declares row-wise, and whose calls are split."""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ray_ddp.data import nested
from ray_ddp.data.cutting import count_samples, samples_at
from ray_ddp.engine import rows
from ray_ddp.engine.calls import SplitCalls, splitters
from ray_ddp.errors import InputError
from ray_ddp.parallel.buffers import copies
from ray_ddp.parallel.running_stats import statistics_in
from ray_ddp.recipe import Batch
from ray_ddp.utils.reachable import walk

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def per_sample(
    function: Callable[Arguments, Returned], *, padding_value: float | None = None
) -> Callable[Arguments, Returned]:
    """Declares that a function treats each sample by itself, so that workers can share its calls.

    The first tensor, array or list among the arguments gives the number of samples. Each worker
    gets its rows of those that are so long, and all get the whole result, with its gradients.

    Args:
        function: Returns tensors, arrays or lists with a row for each sample, in any nesting.
        padding_value: Fills up tensors that are narrower on one worker than on another. The default
            is the pad token of a Hugging Face model for whole numbers, and else 0.
    """

    @functools.wraps(function)
    def split(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        return call_per_sample(function, padding_value, (args, kwargs))

    return split


def call_per_sample(function: Callable[..., Batch], padding: float | None, call: Batch) -> Batch:
    count = count_samples(call, lists_are_samples=True)
    if splitters and count:
        with splitters[-1].splitting(count) as calls:
            if calls:
                return _Call(function, padding, call, count, calls).run()
    return function(*call[0], **call[1])


class _Column(NamedTuple):
    """One part's share of a tensor, array or list that the function returns."""

    shape: Sequence[int]  # of a tensor
    items: Batch  # of an array or a list; of a tensor, its type
    shapes: Sequence[torch.Size]  # of the tensors in those items that have a gradient


class _Call:
    def __init__(
        self,
        function: Callable[..., Batch],
        padding: float | None,
        call: Batch,
        count: int,
        calls: SplitCalls,
    ) -> None:
        self._function, self._padding, self._call = function, padding, call
        self._count, self._calls = count, calls
        self._name = getattr(function, "__name__", "the function")

    def run(self) -> Batch:
        calls, count = self._calls, self._count
        # Only tensors with a gradient are scattered. All else is cut by the samples' places.
        found = (tensor for _, tensor in nested.tensors(self._call) if tensor.requires_grad)
        self._given = list(dict.fromkeys(found))
        fields = {id(each) for each in _leaves(self._call) if count_samples(each, True) == count}
        axes = [0, *(0 if id(tensor) in fields else None for tensor in self._given)]
        given: Batch = (torch.arange(count, device="cpu"), *self._given), {}
        by_key = dict(zip(rows.keys_of(given), axes, strict=True))
        at_start = copies(calls.trained, [*calls.advancing, *statistics_in(calls.trained)])
        settings = by_key, count, at_start, calls.advancing, self._join
        return calls.in_parts(calls.trained, self._part, given, *settings)

    def _part(self, places: Tensor, *tensors: Tensor) -> Batch:
        own = range(int(places[0]), int(places[-1]) + 1)
        scattered = dict(zip(self._given, tensors, strict=True))

        def cut(leaf: Batch) -> Batch:
            if isinstance(leaf, Tensor) and leaf in scattered:
                return scattered[leaf]
            part = samples_at(leaf, self._count, own, lists_are_samples=True)
            return nested.map_tensors(lambda t: scattered.get(t, t), part) if scattered else part

        args, kwargs = _map_leaves(cut, self._call)
        returned = self._function(*args, **kwargs)
        for leaf in _leaves(returned):
            if leaf is not None and count_samples(leaf, True) != len(own):
                raise InputError(
                    f"{self._name} is declared per_sample, and has returned a "
                    f"{type(leaf).__name__} without a row for each of its {len(own)} samples. "
                    "Take sums and means outside it."
                )
        aliases = (alias for each in self._calls.aliases.values() for alias in each.values())
        others = _reached([t for _, t in nested.tensors(returned)], [*tensors, *aliases])
        if others is None or (others and self._has_older(others)):
            raise InputError(
                f"{self._name} is declared per_sample, and has a gradient for a tensor that is "
                "neither an argument nor taken from the model. Pass it as an argument, and give "
                "activation checkpoints use_reentrant=False."
            )
        return returned

    def _has_older(self, leaves: Collection[Tensor]) -> bool:
        """A leaf that the function makes itself, as peft does, needs no other rank's rows."""
        layers = set(map(id, self._calls.trained.modules()))
        older = {*map(id, walk([self._function], False, skipped=layers))}
        older.update(map(id, self._calls.trained.extras))
        return any(isinstance(each, nn.Parameter) or id(each) in older for each in leaves)

    def _join(self, parts: Sequence[rows.Part], inputs: Sequence[Tensor]) -> Batch:
        world, leaves = self._calls.world, [list(_leaves(part.tree)) for part in parts]
        own = [(p.slot, list(map(_column, each))) for p, each in zip(parts, leaves, strict=True)]
        everyone = [pair for rank in rows.exchange(world, self._name, own) for pair in rank]
        real = [columns for _, columns in sorted(p for p in everyone if p[0] is not None)]
        if len({tuple(len(each.shape) for each in columns) for columns in real}) > 1:
            raise InputError(f"{self._name} must return the same kind of result for all samples.")

        def joined(number: int) -> Batch:
            columns, first = [each[number] for each in real], leaves[0][number]

            def gathered(prepare: Callable[[Batch], Tensor]) -> Tensor:
                pairs = zip(parts, leaves, strict=True)
                prepared = [rows.Part(part.slot, prepare(each[number])) for part, each in pairs]
                return rows.gather(prepared, world, self._name, inputs=inputs)

            if isinstance(first, Tensor):
                dtype = functools.reduce(torch.promote_types, (each.items for each in columns))
                widths = np.max([column.shape[1:] for column in columns], axis=0).tolist()
                return gathered(lambda tensor: self._padded(tensor.to(dtype), widths))
            if not isinstance(first, list):
                return first if first is None else np.concat([each.items for each in columns])
            items = [item for column in columns for item in column.items]
            shapes = [shape for column in columns for shape in column.shapes]
            flat = gathered(self._flattened).split([s.numel() for s in shapes]) if shapes else ()
            return _filled(items, map(Tensor.view, flat, shapes), world.device)

        numbers = itertools.count()
        return _map_leaves(lambda _: joined(next(numbers)), parts[0].tree)

    def _flattened(self, items: list[Batch]) -> Tensor:
        found = [t.flatten() for _, t in nested.tensors(items) if t.requires_grad]
        return torch.cat(found) if found else torch.zeros(0, device=self._calls.world.device)

    def _padded(self, tensor: Tensor, widths: Sequence[int]) -> Tensor:
        if list(tensor.shape[1:]) == widths:
            return tensor
        value = self._padding
        if value is None:
            value = _pad_token(self._calls.trained) if tensor.dtype is torch.long else 0
        padded = tensor.new_full((len(tensor), *widths), value)
        padded[tuple(map(slice, tensor.shape))] = tensor
        return padded


class _Held(NamedTuple):
    """A tensor in a list, on its way to the other ranks."""

    values: Tensor | None  # None if it has a gradient, and so is gathered
    is_cpu: bool


def _column(leaf: Batch) -> _Column:
    if isinstance(leaf, Tensor):
        return _Column(tuple(leaf.shape), leaf.dtype, ())

    def held(tensor: Tensor) -> Batch:
        return _Held(None if tensor.requires_grad else tensor.to("cpu", copy=True), tensor.is_cpu)

    shapes = [tensor.shape for _, tensor in nested.tensors(leaf) if tensor.requires_grad]
    return _Column((), nested.map_tensors(held, leaf), shapes)


def _filled(tree: Batch, gathered: Iterator[Tensor], device: torch.device) -> Batch:
    if isinstance(tree, _Held):
        values = next(gathered) if tree.values is None else tree.values
        return values if tree.is_cpu else values.to(device)
    if (members := nested.members_of(tree)) is None:
        return tree
    return nested.rebuilt(tree, {k: _filled(each, gathered, device) for k, each in members.items()})


def _members(tree: Batch) -> dict[Hashable, Batch] | None:
    """A list is a leaf, since it has an item for each sample."""
    return None if isinstance(tree, list) else nested.members_of(tree)


def _leaves(tree: Batch) -> Iterator[Batch]:
    if (members := _members(tree)) is None:
        yield tree
    for member in (members or {}).values():
        yield from _leaves(member)


def _map_leaves(function: Callable[[Batch], Batch], tree: Batch) -> Batch:
    if (members := _members(tree)) is None:
        return function(tree)
    return nested.rebuilt(tree, {key: _map_leaves(function, m) for key, m in members.items()})


def _pad_token(trained: nn.Module) -> int:
    """Returns what `generate` fills finished rows with."""
    for layer in trained.modules():
        settings = getattr(layer, "generation_config", None)
        for name in ("pad_token_id", "eos_token_id"):
            if (token := getattr(settings, name, None)) is not None:
                return token[0] if isinstance(token, list) else token
    return 0


def _reached(outputs: Sequence[Tensor], ends: Collection[Tensor]) -> set[Tensor] | None:
    """Returns the leaves that a gradient comes to other than by the `ends`.

    It is None if the gradient passes an earlier split call or a reentrant checkpoint.
    """
    leaves, waiting = set[Tensor](), [each.grad_fn for each in outputs]
    seen = {each.grad_fn for each in ends}
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if node.name() in ("_GatherBackward", "CheckpointFunctionBackward"):
                return None
            leaves.update([node.variable] if hasattr(node, "variable") else ())
            waiting += [earlier for earlier, _ in node.next_functions]
    return leaves - set(ends)
