"""Splits the calls of a script's modules. Each kind of call is checked when it first comes."""

import contextlib
import copy
import enum
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ray_ddp.check.call import Verdict, is_cache, verdict_on
from ray_ddp.check.ladder import LATER_SAMPLES, SMALL_BATCH_BYTES
from ray_ddp.data import nested
from ray_ddp.data.sampler import run_of
from ray_ddp.data.seeding import derive
from ray_ddp.data.streams.digest import digest_of
from ray_ddp.engine import rows
from ray_ddp.engine.calls import Forward, SeededBySlot, Span, SplitCalls, count_rows
from ray_ddp.engine.shared import SharedParameters
from ray_ddp.errors import InputError
from ray_ddp.parallel.batchnorm import BatchNorm, SyncBatchNorm, batch_norms
from ray_ddp.parallel.lockstep import LockstepWorld
from ray_ddp.parallel.patching import replaced_forwards
from ray_ddp.parallel.running_stats import RunningStatistics
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.recipe import Batch
from ray_ddp.script.switches import ChangingNumbers, Findings, Switches, number, switch

MAX_VALUES = 3  # in a list among the arguments, beyond which it may have one for each sample
SETTINGS = (*rows.PLAIN, torch.dtype, torch.device)


class Scope(enum.Enum):
    """Which calls are split."""

    NONE = enum.auto()
    TRAINING = enum.auto()  # those with gradients, so that one rank may evaluate by itself
    ALL = enum.auto()


class ModuleSplitter:
    """Every rank must call the modules alike, within `installed` and the `scope`."""

    def __init__(
        self,
        trained: TrainedModules,
        world: LockstepWorld,
        micro: int | None,
        compiles: bool,
        changing: ChangingNumbers,
    ) -> None:
        self.changing, self._names = changing, {m: name for name, m in trained.named_modules()}
        self._trained, self._world, self._micro, self._compiles = trained, world, micro, compiles
        self.least_rows = min(2, micro or 2)
        self.scope, self.is_inside = Scope.NONE, False
        self.calls = 0  # from outside, so far
        self.verifies = True  # whether the ranks compare what they pass to a split call
        self.shared = SharedParameters(world)
        self.split: set[nn.Module] = set()  # so far
        self.is_large = False  # whether a call has gathered much for a backward pass
        self._key: tuple[int | str, ...] = ()
        self._drawn, self._thread = 0, threading.get_ident()
        self._known: dict[nn.Module, tuple[Switches, Findings[Verdict | None]]] = {}
        self.norms = SyncBatchNorm(batch_norms(trained) if world.size > 1 else [], world)
        self._no_norms, self._statistics = SyncBatchNorm([], world), RunningStatistics([], world)
        layers = [each for each in trained.model.modules() if each is not trained.model]
        self._forwards: dict[nn.Module, _Forward] = {
            layer: _Forward(self, layer, layer.forward)
            for layer in layers
            if isinstance(layer, BatchNorm) or next(layer.parameters(), None) is not None
            if not isinstance(layer, torch.jit.ScriptModule)
        }

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return replaced_forwards(self._forwards)

    def move_to(self, *position: int | str) -> None:
        """Begins a stretch of the loop, whose random draws in split work follow from this."""
        self._key, self._drawn = position, 0
        self.shared.forget()

    def check_again(self) -> None:
        self._known.clear()

    def switches_of(self, root: object) -> Switches:
        return Switches([root], set(map(id, self._forwards.values())))

    def next_key(self) -> int:
        """Returns a seed for split work, and takes nothing from the script's generators."""
        self._drawn += 1
        return derive(*self._key, self._drawn)

    def slots_for(self, count: int, least: int | None = None) -> int | None:
        """Returns the number of parts for so many rows, or None if they stay whole."""
        size, most = self._world.size, count // (least or self.least_rows)
        slots = min(most, max(size, math.ceil(count / (self._micro or count or 1))))
        return slots if slots >= max(2, size) else None

    def rows_of(self, rank: int, count: int) -> range:
        """Returns the samples of a batch that a rank reads, which are those that it computes."""
        if (slots := self.slots_for(count)) is None:
            return run_of(rank, self._world.size, count)
        own = run_of(rank, self._world.size, slots)
        return range(own.start * count // slots, own.stop * count // slots)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Splits nothing in the block."""
        before, self.is_inside = self.is_inside, True
        try:
            yield
        finally:
            self.is_inside = before

    @contextlib.contextmanager
    def splitting(self, rows: int) -> Iterator[SplitCalls | None]:
        """Is `Splitter.splitting`."""
        slots = None if self.is_inside else self.slots_for(rows, least=1)
        norms = [each for each in batch_norms(self._trained) if each.training] if slots else []
        if not slots or (norms and slots > self._world.size):
            yield None
            return
        self.calls += 1
        randomness = SeededBySlot(self._world.device, self.next_key())
        if torch.is_grad_enabled():
            self.split.add(self._trained)
        with self._calls(self._trained, slots, randomness, None, False) as calls, self.suspended():
            yield calls

    def call(self, own: "_Forward", call: Batch, compiles: bool) -> Batch:
        """Runs a call that comes from outside all split calls."""
        module, (args, kwargs) = own.module, call
        in_backward = torch._C._current_graph_task_id() != -1
        if in_backward and own.was_inside:  # an activation checkpoint takes it again
            with self.suspended(), self.norms.applied():
                forward = module.forward if module in self.norms.layers else own.__wrapped__
                return forward(*args, **kwargs)
        own.was_inside, self.calls = False, self.calls + 1
        is_ours = in_backward or threading.get_ident() == self._thread
        is_traced = torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
        in_scope = self.scope is Scope.ALL or (
            self.scope is Scope.TRAINING and torch.is_grad_enabled()
        )
        is_cut = self._world.size > 1 or self._micro
        if not (is_ours and in_scope and is_cut) or is_traced or isinstance(module, BatchNorm):
            return own.__wrapped__(*args, **kwargs)
        if (arguments := _kind_of(call)) is None or kwargs.get("use_cache"):
            # Decoding token by token would pay for a collective at each layer.
            with contextlib.nullcontext() if torch.is_grad_enabled() else self.suspended():
                return own.__wrapped__(*args, **kwargs)
        verdict = self._verdict(module, call, arguments)
        count = verdict and count_rows(call, verdict.signature.inputs)
        if not (verdict and count and (slots := self.slots_for(count))):
            return own.__wrapped__(*args, **kwargs)
        if self.verifies:
            self.require_same(call)
        randomness = SeededBySlot(self._world.device) if verdict.draws else _NoDraws()
        with self._calls(module, slots, randomness, verdict, compiles) as calls:
            outputs = calls.call("model", module, own.inside, *args, **kwargs)
        if calls.gathered and torch.is_grad_enabled():
            self.split.add(module)
            size = sum(shape.numel() * dtype.itemsize for shape, dtype in calls.gathered)
            self.is_large |= size > SMALL_BATCH_BYTES
        return outputs

    def require_same(self, values: Batch) -> None:
        """Raises InputError unless all ranks have these tensors, as the one loop would."""
        ranks = self._world.all_gather_small(digest_of([t for _, t in nested.tensors(values)]))
        for rank, (exact, level) in enumerate(ranks):
            if exact != ranks[0].exact or not math.isclose(level, ranks[0].level, rel_tol=1e-4):
                raise InputError(
                    f"at {self._world.place and self._world.place()} rank {rank} has other values "
                    "than rank 0. Each worker runs the loop on the whole batch, so its data must "
                    "not depend on the rank, the clock or the order of a set."
                )

    @contextlib.contextmanager
    def _calls(
        self,
        module: nn.Module,
        slots: int,
        randomness: "SeededBySlot | _NoDraws",
        verdict: Verdict | None,
        compiles: bool,
    ) -> Iterator[SplitCalls]:
        norms = self.norms if slots == self._world.size else self._no_norms
        aliases = self.shared.aliases_of([p for p in module.parameters() if p.requires_grad])
        calls = SplitCalls(
            self._trained,
            {"model": [verdict.signature]} if verdict else {},
            verdict.advancing if verdict else (),
            self._world,
            slots,
            self.least_rows,
            randomness,
            norms,
            self._statistics.of,
            compiles=compiles or self._compiles,
            aliases={0: aliases},
            anchors=list(aliases.values())[:1],
        )
        with norms.applied(), norms.seeing(is_whole=True):
            yield calls

    def _verdict(self, module: nn.Module, call: Batch, arguments: Hashable) -> Verdict | None:
        world = self._world
        first = next((t.shape[:2] for _, t in nested.tensors(call) if t.ndim), torch.Size())
        # By each axis on which the rows may lie: is it cut, and into one pass for each rank?
        cuts = tuple(slots and slots == world.size for slots in map(self.slots_for, first))
        if all(each is None for each in cuts):
            return None
        if module not in self._known:
            self._known[module] = (
                self.switches_of(module),
                Findings(self._names[module], self.changing),
            )
        switches, findings = self._known[module]
        flags, numbers = switches.read()
        given = tuple(map(number, tree_leaves(call))) if switches.has_users_code else ()

        def check() -> Verdict | None:
            norms = batch_norms(module) if False not in cuts else []
            marks = {each: each.was_inside for each in self._forwards.values()}
            with world.monitor.extend_timeout(), self.suspended():
                settings = module, call, LATER_SAMPLES, self.least_rows, norms, world
                found = verdict_on(*settings) if world.rank == 0 else None
                for each, was_inside in marks.items():  # which rank 0's passes have set
                    each.was_inside = was_inside
                return world.all_gather_small(found)[0]

        return findings.get((arguments, cuts, flags), (numbers, given), check)


class _Forward:
    """Stands in for a module's `forward`. A copy of the module gets one that splits nothing."""

    def __init__(
        self, splitter: ModuleSplitter | None, module: nn.Module, forward: Forward
    ) -> None:
        self._splitter, self.module, self.__wrapped__ = splitter, module, forward
        self.was_inside = False  # at its last call

    def __call__(self, *args: Batch, **kwargs: Batch) -> Batch:
        splitter, is_compiling = self._splitter, torch.compiler.is_compiling()
        if splitter is None or splitter.is_inside:
            if not is_compiling:
                self.was_inside = True
            return self.__wrapped__(*args, **kwargs)
        call = _call_outside_graph if is_compiling else ModuleSplitter.call
        return call(splitter, self, (args, kwargs), is_compiling)

    def inside(self, *args: Batch, **kwargs: Batch) -> Batch:
        """Is the module's own `forward`, on a rank's rows."""
        assert self._splitter
        with self._splitter.suspended():
            return _without_caches(self.__wrapped__(*args, **kwargs))

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("__wrapped__"), name)

    def __deepcopy__(self, memo: dict[int, object]) -> "_Forward":
        return _Forward(None, *copy.deepcopy((self.module, self.__wrapped__), memo))

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial, (self.__wrapped__,)


_call_outside_graph = torch.compiler.disable(ModuleSplitter.call)


class _NoDraws:
    def of_call(self) -> Callable[[Span], contextlib.AbstractContextManager[object]]:
        return lambda _: contextlib.nullcontext()


class _CacheLeftOut(str):
    """Takes the place of a language model's cache, which holds only one rank's rows."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise InputError("a split call returns no cache. Give that call use_cache=True.")


def _without_caches(tree: Batch) -> Batch:
    if isinstance(tree, Tensor) or (members := nested.members_of(tree)) is None:
        return _CacheLeftOut("left out") if is_cache(tree) else tree
    return nested.rebuilt(tree, {key: _without_caches(each) for key, each in members.items()})


def _kind_of(tree: Batch) -> Hashable:
    """Returns what may steer a call. It is None for arguments that could hide rows."""
    if isinstance(tree, Tensor):
        return (tree.ndim,) if tree.layout is torch.strided and not tree.is_nested else None
    if (members := nested.members_of(tree)) is None:
        return switch(tree) if isinstance(tree, SETTINGS) else None
    is_values = isinstance(tree, Sequence) and all(isinstance(each, SETTINGS) for each in tree)
    kinds = {key: _kind_of(each) for key, each in members.items()}
    if None in kinds.values() or (is_values and len(members) > MAX_VALUES):
        return None
    return tuple(kinds.items())
