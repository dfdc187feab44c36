"""`run.backward`: one loss by the ladder, so that no worker needs the whole batch's outputs."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ray_ddp.check.ladder import Ladder, Wishes
from ray_ddp.check.samples import RowsOf
from ray_ddp.check.traits import traits_of
from ray_ddp.check.trial import Subject
from ray_ddp.config import Config
from ray_ddp.data import nested
from ray_ddp.data.cutting import count_samples, samples_at
from ray_ddp.data.sampler import MicroBatch, run_of
from ray_ddp.data.seeding import bookmark, seed_all
from ray_ddp.data.source import StepBatches
from ray_ddp.engine.accumulate import accumulate
from ray_ddp.engine.batches import StepData
from ray_ddp.engine.kernels import Shapes
from ray_ddp.engine.method import DoesNotFit, Rung
from ray_ddp.engine.metrics import MetricAccumulator
from ray_ddp.engine.objective import StepLoss
from ray_ddp.engine.passes import Passes, Traits
from ray_ddp.errors import InputError
from ray_ddp.parallel.batchnorm import SyncBatchNorm
from ray_ddp.parallel.lockstep import LockstepWorld
from ray_ddp.parallel.patching import DeferredHooks
from ray_ddp.parallel.running_stats import RunningStatistics
from ray_ddp.parallel.strategy import Replicated
from ray_ddp.recipe import Batch
from ray_ddp.script.registry import Registry
from ray_ddp.script.scattered import ScatteredTensor, gathered, is_scattered
from ray_ddp.script.splitting import ModuleSplitter
from ray_ddp.script.switches import Findings, Switches
from ray_ddp.utils.logs import warn_once
from ray_ddp.utils.snapshot import Snapshot

CHANGING = (
    "Note: the function of run.backward reads a number that keeps changing, and may do something "
    "else at any step. So it runs on each whole batch. --allow-inexact splits it all the same."
)


@dataclass
class _Known:
    """What the check has found of one function."""

    ladder: Ladder
    objective: StepLoss
    traits: Traits
    step: int = -1  # at which it was last asked to check


class _Held(NamedTuple):
    """The rows of a batch that this rank has."""

    batch: Batch
    rows: range


class Backward:
    """Every rank must make the same calls."""

    def __init__(
        self, registry: Registry, splitter: ModuleSplitter, config: Config, world: LockstepWorld
    ) -> None:
        self._registry, self._splitter, self._config, self._world = (
            registry,
            splitter,
            config,
            world,
        )
        self._findings: dict[Hashable, Findings[_Known]] = {}
        self._strategy: Replicated | None = None
        self._shapes, self._of_model = Shapes(world.device), splitter.switches_of(registry.trained)
        self._no_scaler = torch.amp.GradScaler(world.device.type, enabled=False)
        self._no_statistics = RunningStatistics([], world)
        self._layers = set(map(id, registry.trained.modules()))

    @property
    def sync(self) -> str | None:
        """The name of the reducer, once there is one."""
        return self._strategy.reducer.name if self._strategy else None

    def __call__(self, function: Callable[..., Tensor], batch: Batch, step: int) -> Tensor:
        """Adds the whole batch's gradients to the parameters', and returns the loss."""
        takes_model = _takes_model(function)

        def loss_of(_: nn.Module, part: Batch) -> Tensor:
            loss = function(self._registry.model, part) if takes_model else function(part)
            if not isinstance(loss, Tensor):
                raise InputError("the function of run.backward must return the loss, as a tensor.")
            return loss

        count = count_samples(batch) or 0
        is_leaf = not any(tensor.requires_grad for _, tensor in nested.tensors(batch))
        slots = (
            self._splitter.slots_for(count) if is_leaf and not self._splitter.is_inside else None
        )
        if slots:
            tensors = [tensor for _, tensor in nested.tensors(batch)]
            if self._splitter.verifies:
                self._splitter.require_same([each for each in tensors if not is_scattered(each)])
            held = self._held(batch, count) if any(map(is_scattered, tensors)) else None
            held = held or _Held(gathered(batch), range(count))
            rewind, before = bookmark(self._world.device), self._take_gradients()
            try:
                with self._splitter.suspended():
                    loss = self._by_ladder(function, loss_of, held, count, slots, step)
            finally:
                rewind()
            self._add_gradients(before, keeps_new=loss is not None)
            self._splitter.calls += 1
            if loss is not None:
                return loss
        loss = loss_of(self._registry.model, gathered(batch))
        loss.backward()
        return loss.detach()

    def _by_ladder(
        self,
        function: Callable[..., Tensor],
        loss_of: Callable[[nn.Module, Batch], Tensor],
        held: _Held,
        count: int,
        slots: int,
        step: int,
    ) -> Tensor | None:
        """Returns None if the loss must be taken on the whole batch."""
        world, trained = self._world, self._registry.trained
        norms = self._splitter.norms if slots == world.size else SyncBatchNorm([], world)
        samples, size = RowsOf(held.batch, len(held.rows), world.device), -(-count // slots)
        subject = Subject(
            trained, [function], samples, world, size, count, True, norms.layers, True
        )
        known = self._checked(function, StepLoss(loss_of, "fp32", world.device), subject, step)
        if known is None:
            return None
        passes = self._passes(known.traits, norms)
        while (method := known.ladder.method).rung is Rung.ACCUMULATE:
            hooks = DeferredHooks(passes.strategy.reducer.parameters)
            data = StepData(step, self._share(held, count, slots), world, 0, self._shapes, False)
            settings = method.weightings[""], method.advancing, data, 0, MetricAccumulator(), None
            world.meet()
            try:
                with world.together(), hooks, norms.applied():
                    loss = accumulate(passes, known.objective, *settings)
            except DoesNotFit:
                passes.strategy.zero_grad()
                known.ladder.climb(step)
                continue
            finally:
                norms.counts = True
            hooks.run()
            terms = (term.double() * share for term, share in loss.terms)
            total = sum(terms, torch.zeros((), dtype=torch.float64, device=world.device))
            whole = world.all_reduce(total.view(1))[0] * loss.factor
            self._splitter.split.add(trained)
            return whole.to(torch.promote_types(next(trained.parameters()).dtype, torch.float32))
        return None

    def _checked(
        self, function: Callable[..., Tensor], objective: StepLoss, subject: Subject, step: int
    ) -> _Known | None:
        """A function that is written once counts as one, however often a `lambda` makes it."""
        inner = getattr(function, "func", function)
        code: Batch = getattr(inner, "__code__", type(inner))
        if code not in self._findings:
            name = f"run.backward {len(self._findings)}"
            self._findings[code] = Findings(name, self._splitter.changing)
        flags, numbers = zip(
            self._of_model.read(), Switches([function], self._layers).read(), strict=True
        )
        kind, allows_inexact = (bool(subject.norms), flags), self._config.allow_inexact

        def check() -> _Known:
            snapshot = Snapshot([subject.trained, function])
            with subject.without_trace(), snapshot.watching():
                try:
                    small = subject.samples.batch(subject.micro_batch_size)
                    traits = traits_of({"": objective}, subject.trained, small, snapshot)
                except (RuntimeError, ValueError, IndexError):  # the check will see that too
                    traits = Traits()
                finally:
                    snapshot.restore()
            ladder = Ladder({"": objective}, subject, Wishes(False, allows_inexact), is_cut=True)
            return _Known(ladder, objective, traits)

        known = self._findings[code].get(kind, () if allows_inexact else numbers, check)
        if known is None:
            warn_once(CHANGING)
            return None
        known.objective.step, known.ladder.subject = objective.step, subject
        if known.step != step:
            known.step = step
            known.ladder.check_if_due(step, has_switched=False)
        return known

    def _passes(self, traits: Traits, norms: SyncBatchNorm) -> Passes:
        world, held = self._world, self._registry.strategy
        with world.together():
            if self._strategy is None:  # a second one, since only these passes need a reducer
                settings = dataclasses.replace(self._config, shard="none", precision="native")
                given = held.model, None, lambda _: held.optimizers, settings, False, world
                self._strategy = Replicated(*given)
            self._strategy.follow_freezing()
        return Passes(
            strategy=self._strategy,
            world=world,
            scaler=self._no_scaler,
            seed=0,
            traits=traits,
            norms=norms,
            statistics=self._no_statistics,
            dummy=None,
            pools_metrics=False,
            micro_batch_size=self._config.micro_batch_size,
            least_rows=self._splitter.least_rows,
            same_bits=False,
            compiles=False,
        )

    def _held(self, batch: Batch, count: int) -> _Held | None:
        """Returns this rank's rows, if those are what it has of each scattered tensor."""
        own = self._splitter.rows_of(self._world.rank, count)
        scattered = [each for _, each in nested.tensors(batch) if isinstance(each, ScatteredTensor)]
        if not all(each.is_scattered and len(each) == count for each in scattered):
            return None
        # Empty ones stand in while the rest is cut.
        rest = nested.map_tensors(lambda t: torch.empty(count, 0) if is_scattered(t) else t, batch)
        given = (tensor for _, tensor in nested.tensors(batch))
        part = nested.map_tensors(
            lambda t: whole.own if isinstance(whole := next(given), ScatteredTensor) else t,
            samples_at(rest, count, own),
        )
        return _Held(part, own)

    def _share(self, held: _Held, count: int, slots: int) -> StepBatches:
        world, key = self._world, self._splitter.next_key()
        own = run_of(world.rank, world.size, slots)

        def read(_uncollated: bool) -> Iterator[tuple[MicroBatch, Batch]]:
            for slot in own:
                places = range(slot * count // slots, (slot + 1) * count // slots)
                seed_all(key, slot, device=world.device)
                within = range(places.start - held.rows.start, places.stop - held.rows.start)
                part = samples_at(held.batch, len(held.rows), within)
                yield MicroBatch(0, 0, slot, np.array(places)), part

        return StepBatches(count, slots, len(own), False, read, lambda parts: parts[0])

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        taken: dict[Tensor, Tensor] = {}
        for parameter in self._registry.trained.parameters():
            if parameter.grad is not None:  # which may lie in the reducer's own memory
                taken[parameter], parameter.grad = parameter.grad.clone(), None
        return taken

    def _add_gradients(self, before: dict[Tensor, Tensor], keeps_new: bool) -> None:
        for parameter, gradient in before.items():
            new = parameter.grad if keeps_new else None
            parameter.grad = gradient if new is None else gradient.add_(new)


def _takes_model(function: Callable[..., Tensor]) -> bool:
    """Tells a function of `(model, batch)`, as a recipe's step is, from one of the batch alone."""
    parameters = inspect.signature(function).parameters.values()
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return sum(each.kind in kinds and each.default is each.empty for each in parameters) == 2
