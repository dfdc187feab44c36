"""Splits the calls of row-wise modules: each rank computes its rows, and gets all outputs."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ray_ddp.data import nested
from ray_ddp.data.sampler import run_of
from ray_ddp.data.seeding import bookmark, seed_all
from ray_ddp.engine import rows
from ray_ddp.engine.compiled import compiled
from ray_ddp.engine.method import Axes, Method, Signature
from ray_ddp.parallel.batchnorm import SyncBatchNorm
from ray_ddp.parallel.buffers import copies, put_back
from ray_ddp.parallel.patching import aliased, replaced_forwards, trainable_places
from ray_ddp.parallel.running_stats import RunningStatistics, statistics_in
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch

Forward = Callable[..., Batch]


class Span(NamedTuple):
    """The rows of a call that one pass computes."""

    slot: int
    start: int
    stop: int
    rows: int  # of the whole call


class Randomness(Protocol):
    def of_call(self) -> Callable[[Span], contextlib.AbstractContextManager[object]]:
        """Begins a split call. Returns what sets the random draws of a part, the same each time."""


class SeededBySlot:
    """Gives each part draws of its own, and leaves those outside the call as they would be."""

    def __init__(self, device: torch.device, key: int | None = None) -> None:
        self._device, self._key = device, key

    def of_call(self) -> Callable[[Span], contextlib.AbstractContextManager[object]]:
        # Drawn, so that a user's checkpoint repeats it.
        key = int(torch.randint(1 << 62, (), device="cpu")) if self._key is None else self._key

        @contextlib.contextmanager
        def seeded(span: Span) -> Iterator[None]:
            rewind = bookmark(self._device)
            seed_all("call", key, span.slot, device=self._device)
            try:
                yield
            finally:
                rewind()

        return seeded


class Splitter(Protocol):
    def splitting(self, rows: int) -> contextlib.AbstractContextManager["SplitCalls | None"]:
        """Yields what splits a function's call on so many rows, or None if it is to stay whole."""


splitters: list[Splitter] = []  # the last is in charge of `per_sample` functions


@dataclass(eq=False)
class SplitCalls:
    """Splits the calls of `modules` into `slots` parts, for one forward and backward pass."""

    trained: TrainedModules
    modules: Mapping[str, Sequence[Signature]]
    advancing: Collection[str]
    world: World
    slots: int
    least_rows: int  # of a part
    randomness: Randomness
    norms: SyncBatchNorm
    statistics: Callable[[nn.Module], RunningStatistics]  # of a module's layers
    # Under FSDP each pass is a collective, and a parameter can have no alias.
    is_sharded: bool = False
    by_slot: bool = False  # whether each slot's gradients are kept apart
    compiles: bool = False
    # Gradients from inside the calls are partial, so they must not mix with those from outside.
    aliases: dict[int, dict[Tensor, Tensor]] = field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    anchors: Sequence[Tensor] = ()  # which get a backward pass even if no own row uses them
    gathered: list[tuple[torch.Size, torch.dtype]] = field(default_factory=list)
    has_loss: bool = False  # whether the step has returned
    _is_inside: bool = False

    @classmethod
    def alone(
        cls,
        trained: TrainedModules,
        method: Method,
        slots: int,
        least_rows: int,
        randomness: Randomness,
        device: torch.device,
    ) -> "SplitCalls":
        """Returns one in which this rank computes all parts."""
        world = World.single(device)
        norms = SyncBatchNorm([], world), RunningStatistics([], world).of
        return cls(
            trained, method.modules, method.advancing, world, slots, least_rows, randomness, *norms
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Splits the calls in the block, which must span the backward pass too."""
        named = ((name, self.trained.get_submodule(name)) for name in self.modules)
        splitters.append(self)
        try:
            with replaced_forwards(
                {each: functools.partial(self.call, n, each, each.forward) for n, each in named}
            ):
                yield
        finally:
            splitters.remove(self)

    def splitting(self, rows: int) -> contextlib.AbstractContextManager["SplitCalls | None"]:
        # Under FSDP the ranks must run the same layers, which a function need not.
        stays_whole = self._is_inside or self.is_sharded or rows < self.slots
        return contextlib.nullcontext(None if stays_whole else self)

    def slots_of(self, rank: int) -> range:
        return run_of(rank, self.world.size, self.slots)

    def call(
        self, name: str, module: nn.Module, forward: Forward, /, *args: Batch, **kwargs: Batch
    ) -> Batch:
        """Stands in for the `forward` of one of the `modules`."""
        call = args, kwargs
        keys = [] if self._is_inside else rows.keys_of(call)
        signature = next((each for each in self.modules[name] if [*each.inputs] == keys), None)
        count = signature and count_rows(call, signature.inputs)
        if not (signature and count and count >= self.least_rows * self.slots):
            return forward(*args, **kwargs)
        names = [n.removeprefix(f"{name}.") for n in self.advancing if n.startswith(f"{name}.")]
        at_start = copies(module, [*names, *statistics_in(module)])
        run = _compiled(forward) if self.compiles else forward

        def join(parts: Sequence[rows.Part], inputs: Sequence[Tensor]) -> Batch:
            shown = name.removeprefix("model.")
            return rows.gather(parts, self.world, shown, signature.outputs, inputs)

        try:
            return self.in_parts(module, run, call, signature.inputs, count, at_start, names, join)
        except nested.Unjoinable:
            put_back(module, at_start, resize=False)
            return forward(*args, **kwargs)

    def in_parts(
        self,
        module: nn.Module,
        run: Forward,
        call: Batch,
        axes: Axes,
        count: int,
        at_start: Mapping[str, Tensor],
        advancing: Collection[str],
        join: Callable[[Sequence[rows.Part], Sequence[Tensor]], Batch],
    ) -> Batch:
        """Has `run`, which uses the module, take this rank's rows. Returns all ranks' outputs.

        `at_start` has copies of the module's tensors that a pass changes.
        """
        world, own = self.world, self.slots_of(self.world.rank)
        edges = [slot * count // self.slots for slot in range(self.slots + 1)]
        spans = [Span(n, *ends, count) for n, ends in enumerate(itertools.pairwise(edges))]
        equal = self.is_sharded or self.norms.layers
        passes = len(self.slots_of(0)) if equal else max(1, len(own))
        columns, scattered = self._cut(call, axes, spans, passes)
        places = [] if self.is_sharded else trainable_places(module)
        statistics, drawing = self.statistics(module), self.randomness.of_call()
        modes = {layer: layer.training for layer in module.modules()} if passes > 1 else {}

        def compute(span: Span, is_own: bool, calls: Iterator[int], *tensors: Tensor) -> Batch:
            with contextlib.ExitStack() as stack:
                if next(calls):  # computed again, in the backward pass
                    stack.enter_context(_as_before(module, at_start, modes))
                group = span.slot if self.by_slot else 0
                stack.enter_context(aliased(places, self.aliases[group if is_own else -1]))
                stack.enter_context(self.norms.seeing(counts=is_own))
                stack.enter_context(drawing(span))
                stack.callback(setattr, self, "_is_inside", False)
                self._is_inside = True
                fresh = (tensor.clone() for tensor in tensors)  # a module may work in place
                args, kwargs = nested.map_tensors(functools.partial(next, fresh), call)
                return run(*args, **kwargs)

        statistics.begin(self.slots)
        parts = []
        for number, tensors in enumerate(columns):
            is_own = number < len(own)
            span = spans[own[number] if is_own else 0]
            part = functools.partial(compute, span, is_own, itertools.count())
            if number:
                put_back(module, {each: at_start[each] for each in advancing}, resize=False)
            if number + 1 < passes and torch.is_grad_enabled():  # one graph at a time
                with set_checkpoint_early_stop(False):
                    tree = checkpoint(part, *tensors, use_reentrant=False, preserve_rng_state=False)
            else:
                tree = part(*tensors)
            parts.append(rows.Part(span.slot if is_own else None, self._scaled(tree, world.size)))
            statistics.record(span.slot if is_own else None)
            world.monitor.advance()
        whole = join(parts, [*scattered, *self.anchors])
        statistics.fold()
        self.gathered += [(tensor.shape, tensor.dtype) for _, tensor in nested.tensors(whole)]
        return whole

    def _cut(
        self, call: Batch, axes: Axes, spans: Sequence[Span], passes: int
    ) -> tuple[list[tuple[Tensor, ...]], list[Tensor]]:
        """Returns the tensors of each of this rank's passes, and what was scattered for them."""
        world, own = self.world, self.slots_of(self.world.rank)
        columns, scattered = [], []
        for (_, tensor), axis in zip(nested.tensors(call), axes.values(), strict=True):
            wants_gradient = tensor.requires_grad and torch.is_grad_enabled()
            if axis is None and not wants_gradient:
                columns.append([tensor] * passes)
                continue
            # A shared input is one row for each part, so that its gradient is their sum.
            whole = (
                tensor.expand(len(spans), *tensor.shape)
                if axis is None
                else tensor.movedim(axis, 0)
            )
            sizes = [1 if axis is None else span.stop - span.start for span in spans]
            counts = [sum(sizes[n] for n in self.slots_of(rank)) for rank in range(world.size)]
            if wants_gradient:
                scattered.append(rows.scatter(whole, world, counts))
                mine = self._scaled(scattered[-1], 1 / world.size)
            else:
                mine = whole.narrow(0, sum(counts[: world.rank]), counts[world.rank])
            pieces = list(mine.split([sizes[n] for n in own])) if own else []
            spare = whole[: sizes[0]].detach()
            spare = torch.cat([spare, mine[:0]]) if wants_gradient else spare
            pieces += [spare] * (passes - len(own))
            columns.append([p[0] if axis is None else p.movedim(0, axis) for p in pieces])
        return list(zip(*columns, strict=True)), scattered

    def _scaled(self, tree: Batch, factor: float) -> Batch:
        """Scales the gradient under FSDP, which sums over the ranks also what they all computed."""
        if not self.is_sharded or factor == 1:
            return tree
        return nested.map_tensors(
            lambda t: _ScaleGradient.apply(t, factor, self) if t.requires_grad else t, tree
        )


class _ScaleGradient(torch.autograd.Function):
    """Scales the loss's gradient, and no gradient that the step takes itself."""

    @staticmethod
    def forward(context: Batch, tensor: Tensor, factor: float, calls: SplitCalls) -> Tensor:
        context.factor, context.calls = factor, calls
        return tensor.clone()

    @staticmethod
    def backward(context: Batch, gradient: Tensor) -> tuple[Tensor, None, None]:
        if context.calls.has_loss:
            return gradient * context.factor, None, None
        # The loss's gradient will cross this one in reverse.
        return _ScaleGradient.apply(gradient, 1 / context.factor, context.calls), None, None


def count_rows(call: Batch, axes: Axes) -> int | None:
    """Returns the number of rows of a call, or None unless its tensors agree on one."""
    pairs = zip(nested.tensors(call), axes.values(), strict=True)
    lengths = {tensor.shape[axis] for (_, tensor), axis in pairs if axis is not None}
    return lengths.pop() if len(lengths) == 1 else None


@contextlib.contextmanager
def _as_before(
    module: nn.Module, tensors: Mapping[str, Tensor], modes: Mapping[nn.Module, bool]
) -> Iterator[None]:
    """Gives the module these tensors and modes for the block."""
    now = copies(module, tensors), {layer: layer.training for layer in modes}

    def put(values: Mapping[str, Tensor], flags: Mapping[nn.Module, bool]) -> None:
        put_back(module, values, resize=False)
        for layer, training in flags.items():
            layer.training = training

    put(tensors, modes)
    try:
        yield
    finally:
        put(*now)


@functools.lru_cache(maxsize=256)
def _compiled(forward: Forward) -> Forward:
    return compiled(forward, dynamic=None)
