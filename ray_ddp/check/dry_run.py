"""A trial of the recipe before step 1, which finds its mistakes and habits and leaves no trace."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from ray_ddp.check.habits import Habits, changes_to, is_reentrant, lockstep_of
from ray_ddp.check.inexact import CUT
from ray_ddp.check.own_loss_probe import OwnLossProbe
from ray_ddp.check.probe import LossProbe, Probe, in_evaluation_mode
from ray_ddp.check.side_effects import Pass, carried_state, gradient_effects
from ray_ddp.config import Option
from ray_ddp.data import nested
from ray_ddp.data.arrays import is_batched
from ray_ddp.data.cpu_fallback import CpuFallback
from ray_ddp.data.loader import Collate, Loader
from ray_ddp.data.sampler import Batching, Lockstep, MicroBatch
from ray_ddp.data.seeding import derive, preserved_generators, seed_all
from ray_ddp.data.shards.dataset import probed_part
from ray_ddp.engine.advice import advice_for
from ray_ddp.engine.kernels import kernels_for
from ray_ddp.engine.metrics import MetricAccumulator
from ray_ddp.engine.objective import (
    NO_LABEL,
    Combine,
    Objective,
    OwnLoss,
    Supervised,
    Weighting,
    needs_whole_batch,
    objectives_of,
)
from ray_ddp.errors import InputError, RayDDPError, users_traceback
from ray_ddp.integrations.keywords import OwnLossForward, pretrained_in, targets_of
from ray_ddp.loop.evaluator import Evaluator, Validation
from ray_ddp.loop.whole_set import WholeSet
from ray_ddp.monitor import NullMonitor
from ray_ddp.parallel.checksum import checksum
from ray_ddp.parallel.running_stats import momenta_used, tracking_layers
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch, MapDataset, Recipe, collate_of, functions_of
from ray_ddp.utils.device import is_gpu
from ray_ddp.utils.snapshot import unchanged

PROBED_SAMPLES = 64
SAME_START = 50  # characters by which validation's warning is known to repeat training's
TRIED_SAMPLES = 16  # of the validation set
ELEMENTWISE = (
    nn.MSELoss,
    nn.L1Loss,
    nn.SmoothL1Loss,
    nn.HuberLoss,
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
)
VALIDATION_ADVICE = (
    "Validation runs in evaluation mode, and without gradients unless you use torch.enable_grad(). "
    "For other batches or outputs than training's, give the recipe a val_collate, or "
    "forward=lambda model, batch: (outputs, targets)."
)


@dataclass
class DryRun:
    """Every rank must make the same calls, inside `without_trace`, and gets the same answers."""

    recipe: Recipe
    options: Mapping[str, Option]
    trained: TrainedModules
    world: World
    precision: str
    seed: int
    notes: list[str] = field(default_factory=list)  # for the user
    strays: CpuFallback = field(default_factory=CpuFallback)

    @contextlib.contextmanager
    def without_trace(self, *datasets: MapDataset | None) -> Iterator[None]:
        with (
            preserved_generators(),
            kernels_for(self.world.device, "fp32"),  # TF32 would blur the comparisons
            unchanged(datasets, tensors=False),
            unchanged(self.trained, functions_of(self.recipe)),
            torch.compiler.set_stance("force_eager"),  # the probes' shapes never come again
            warnings.catch_warnings(action="ignore"),  # the real passes give them
        ):
            yield

    def place_strays(self, dataset: MapDataset, size: int, validation: bool) -> None:
        """Finds what of the recipe is on the CPU and meets a batch. Call it before the others."""
        recipe, device = self.recipe, self.world.device
        if not is_gpu(device):
            return
        collate = collate_of(recipe, self.options, validation)
        micro = MicroBatch(-1, -1, 0, np.arange(min(size, len(dataset))))
        with self.strays.trial(), self.without_trace(dataset), self.world.alone():
            phases = objectives_of(recipe, self.options, self.precision, device, self.strays)
            for objective in phases[validation].values():
                # The real trial raises it.
                with contextlib.suppress(Exception), torch.set_grad_enabled(not validation):
                    objective(
                        self.trained.model, next(iter(self._loader(dataset, collate, [micro])))[1]
                    )

    def training(
        self, train: MapDataset, batching: Batching
    ) -> tuple[dict[str, Objective], Habits]:
        """Returns the phases with their weighting, and the model's habits."""
        device = self.world.device
        phases, _ = objectives_of(self.recipe, self.options, self.precision, device, self.strays)
        collate = collate_of(self.recipe, self.options, validation=False)
        probe = self._probe(train, collate, batching, epoch=0)
        size = batching.size(0) // batching.micro_batches(batching.size(0))
        habits = self._habits(phases, probe, size)
        whole = None if self.recipe.step else self.recipe.whole_batch_loss
        phases = self._weighted(phases, probe, whole, train, collate, bool(habits.lockstep))
        accumulates = batching.micro_batches(batching.size(0)) > self.world.size
        self._look_for_side_effects(phases, probe, size, accumulates, habits)
        lockstep = self._lockstep(phases, probe, size)
        # Also for one in evaluation mode, which a callback may wake. It gathers only statistics.
        if lockstep is None and self.world.size > 1 and self._synchronized():
            lockstep = Lockstep.SPLIT
        return phases, dataclasses.replace(habits, lockstep=lockstep)

    def later_check(
        self, phases: Mapping[str, Objective], habits: Habits, train: MapDataset, cut: Batching
    ) -> Callable[[], bool] | None:
        """Returns a function that probes the loss again, or None if that could tell nothing."""
        loss = self.recipe.loss
        home = getattr(loss, "__module__", "")
        torchs_own = not self.recipe.step and (loss is None or home.startswith("torch.nn"))
        if isinstance(self.recipe.forward, OwnLossForward):
            torchs_own = all(each.weighting.count for each in phases.values())
        whole = needs_whole_batch(phases)
        settled = whole or self.recipe.whole_batch_loss is not None or habits.lockstep
        warned = self.world.broadcast(any(CUT in note for note in self.notes))
        if torchs_own or settled or warned or cut.micro_batches(cut.size(0)) == 1:
            return None
        probe = self._probe(train, collate_of(self.recipe, self.options, False), cut, epoch=0)

        def still_fits() -> bool:
            with self.without_trace(train), self.world.alone():
                fits = all(_probe_for(each, probe).still_fits(each) for each in phases.values())
            return self.world.broadcast(fits)

        return still_fits

    def validation(self, val: MapDataset, batching: Batching, whole: bool | None) -> Validation:
        """Returns how to score the set. The model must be in evaluation mode."""
        device = self.world.device
        phases = objectives_of(self.recipe, self.options, self.precision, device, self.strays)[1]
        collate = collate_of(self.recipe, self.options, validation=True)
        probe = self._probe(val, collate, batching, epoch=-1)
        size = min(batching.micro_batch_size, len(val))
        with torch.no_grad(), _in_validation():
            collective = bool(self._lockstep(phases, probe, size))
            phases = self._weighted(phases, probe, whole, val, collate, collective)
            lockstep = self._lockstep(phases, probe, size) if collective else None
        if probe.random_collate and _masks_tokens(probe):
            self.notes.append(
                "Note: collate masks tokens at random, so the masks go by --micro-batch-size, as "
                "dropout's do. Those of validation are the same at each evaluation."
            )
        elif probe.random_collate and not self.recipe.val_collate:
            raise InputError(
                "collate draws random numbers, as mixup does, and would change the validation "
                "samples too. Give the recipe a val_collate: torch.utils.data.default_collate, or "
                "that same function if it is meant."
            )
        first, whole_set = next(iter(phases.values())), None
        if isinstance(first, Supervised):
            whole_set = WholeSet(self.recipe, self.options, first, device)
        needed = whole_set if whole_set and whole_set.is_needed else None
        return Validation(phases, needed, batching, lockstep)

    def reader(
        self, dataset: MapDataset, cut: Batching, validation: bool
    ) -> Callable[[int, int], Batch]:
        """Returns a function that makes a batch of the probes' samples from one to another."""
        collate = collate_of(self.recipe, self.options, validation)
        return self._probe(dataset, collate, cut, epoch=-1 if validation else 0).read

    def layout(self, objective: Objective, dataset: MapDataset, cut: Batching) -> nested.Layout:
        """Returns how the outputs and targets of a set's micro-batches join."""
        collate = collate_of(self.recipe, self.options, validation=True)
        return self._probe(dataset, collate, cut, epoch=-1).layout(objective)

    def scores(
        self, val: MapDataset, validation: Validation, check: Callable[[dict[str, float]], object]
    ) -> dict[str, float]:
        """Returns the scores of a few samples, on which `check` must not raise."""

        def scores_of(dataset: MapDataset) -> dict[str, float]:
            collate = collate_of(self.recipe, self.options, validation=True)
            load = functools.partial(self._loader, dataset, collate)
            batching = dataclasses.replace(validation.batching, samples=len(dataset))
            tried = dataclasses.replace(validation, batching=batching)
            with _in_validation():
                found = Evaluator(tried, load, alone).evaluate(self.trained.model, lambda *_: None)
            assert isinstance(found, dict)  # nobody can ask for a stop
            check(found)
            return found

        alone = World(self.world.device, NullMonitor())
        part = probed_part(val)
        count = min(len(part), TRIED_SAMPLES)
        few: MapDataset = Subset(part, np.linspace(0, len(part) - 1, count, dtype=int).tolist())  # type: ignore[arg-type]
        with self.world.alone():
            try:
                return scores_of(few)
            except InputError:
                # A score may need every class, or an array that is as long as the set.
                if validation.whole_set is None or count == len(val):
                    raise
            return scores_of(val)

    def _habits(self, phases: Mapping[str, Objective], probe: Probe, size: int) -> Habits:
        """Takes a real micro-batch, so that any error in training is raised as it is."""
        habits, seen = Habits(), []
        for start, stop in ((0, size), (size, size + max(2, size - 1))):
            optional = contextlib.suppress(Exception) if start else contextlib.nullcontext()
            changed: dict[str, int] = {}
            with optional, unchanged(self.trained):
                _nudge_weights(self.trained)
                batch = probe.read(start, stop)
                norms = tracking_layers(self.trained)
                with changes_to(self.trained) as changed, momenta_used(norms) as used:
                    for objective in () if batch is None else phases.values():
                        seed_all("probe", device=self.world.device)
                        own = nested.map_tensors(torch.clone, batch)
                        found = nested.tensors(_pass(objective, probe.model, own))
                        habits.reentrant |= is_reentrant([tensor for _, tensor in found])
                habits.sets_momentum |= any({*used[each]} - {each.momentum} for each in norms)
            seen += self.world.all_gather(changed)
            if not any(seen):
                break
        written = {name for each in seen[: self.world.size] for name in each}
        habits.once_a_step = {n for n in written if len({each.get(n) for each in seen}) == 1}
        habits.own_buffers = written - habits.once_a_step
        habits.lockstep = self._lockstep(phases, probe, size)
        return habits

    def _lockstep(
        self, phases: Mapping[str, Objective], probe: Probe, size: int
    ) -> Lockstep | None:
        if self.world.size == 1 or (batch := probe.read(0, size)) is None:
            return None

        passes = _passes(phases, probe.model)
        with in_evaluation_mode(self._synchronized()):
            return lockstep_of(
                lambda: [run(nested.map_tensors(torch.clone, batch)) for run in passes]
            )

    def _synchronized(self) -> list[nn.SyncBatchNorm]:
        return [layer for layer in self.trained.modules() if isinstance(layer, nn.SyncBatchNorm)]

    def _look_for_side_effects(
        self,
        phases: Mapping[str, Objective],
        probe: Probe,
        size: int,
        accumulates: bool,
        habits: Habits,
    ) -> None:
        """Takes the loss on a real micro-batch too, so that an error in it is raised as it is."""
        if isinstance(self.recipe.forward, OwnLossForward) and [*pretrained_in(probe.model)]:
            size = min(size, 2)  # these take any size, and five passes of theirs take long
        read = [probe.read(n * size, (n + 1) * size) for n in range(1 + accumulates)]
        if batches := [batch for batch in read if batch is not None]:
            passes, roots = _passes(phases, probe.model), [self.trained, functions_of(self.recipe)]
            with self.world.alone(), unchanged(roots):
                self.notes += carried_state(passes, batches, self.trained, roots, habits)
                self.notes += gradient_effects(passes, batches[0], self.trained)

    def _weighted(
        self,
        phases: Mapping[str, Objective],
        probe: Probe,
        whole: bool | None,
        dataset: MapDataset,
        collate: Collate | None,
        has_collectives: bool,
    ) -> dict[str, Objective]:
        found = {}
        for name, objective in phases.items():
            with self.world.alone():
                weighting, notes = _probe_for(objective, probe).weigh(objective, whole)
            weighting, notes = self.world.broadcast((weighting, notes))
            # With collectives, the user has taken the coupling of samples in hand.
            said = {note[:SAME_START] for note in self.notes if CUT in note}
            self.notes += (
                [] if has_collectives else [n for n in notes if n[:SAME_START] not in said]
            )
            found[name] = objective = objective.weighted(weighting)
            if isinstance(objective, Supervised) and not (collate or self.recipe.forward or whole):
                objective.labels_all_count = _labels_all_count(self.recipe.loss, dataset)
                plain = objective.labels_all_count or type(self.recipe.loss) in ELEMENTWISE
                if plain and weighting.combine is Combine.COUNTED:
                    objective.weighting = Weighting(layout=weighting.layout)
        return found

    def _probe(
        self, dataset: MapDataset, collate: Collate | None, batching: Batching, epoch: int
    ) -> Probe:
        dataset = probed_part(dataset)
        order = np.random.default_rng(derive("probe")).choice(
            len(dataset), min(len(dataset), PROBED_SAMPLES), replace=False
        )

        def read(start: int, stop: int) -> Batch:
            micro = MicroBatch(epoch, -1, start, order.take(range(start, stop), mode="wrap"))
            return next(iter(self._loader(dataset, collate, [micro])))[1]

        reshapes = bool(collate or self.recipe.forward)
        random_collate = collate is not None and _is_random(collate, dataset)
        return Probe(self.trained.model, read, batching, reshapes, random_collate)

    def _loader(
        self, dataset: MapDataset, collate: Collate | None, micros: Sequence[MicroBatch]
    ) -> Loader:
        return Loader(dataset, micros, self.seed, self.world.device, collate)


def _probe_for(objective: Objective, probe: Probe) -> LossProbe:
    return OwnLossProbe(probe) if isinstance(objective, OwnLoss) else probe


def _is_random(collate: Collate, dataset: MapDataset) -> bool:
    def mark(tree: Batch) -> int:
        return checksum(tensor for _, tensor in nested.tensors(tree))

    marks = set()
    for seed in range(4):
        with contextlib.suppress(Exception):
            seed_all("probe")
            samples = [dataset[index] for index in range(min(len(dataset), 4))]
            seed_all("probe", seed)
            marks.add((mark(samples), mark(collate(samples))))
    return len({samples for samples, _ in marks}) == 1 and len(marks) > 1


def _masks_tokens(probe: Probe) -> bool:
    """Tells whether the collate function's draws set the task, as for a masked language model."""
    batch = probe.read(0, 2)
    labels = targets_of(batch) if isinstance(batch, Mapping) else None
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return False
    return labels.ndim > 1 and bool((labels == NO_LABEL).any())


@torch.no_grad()
def _nudge_weights(trained: TrainedModules) -> None:
    """A copy that follows the weights, as MoCo's does, shows no change while it equals them."""
    for parameter in trained.parameters():
        if parameter.requires_grad:
            parameter.mul_(1.02)


def _passes(phases: Mapping[str, Objective], model: nn.Module) -> list[Pass]:
    """Returns what each phase does with a micro-batch. A whole batch's loss is no part of that."""

    def run(objective: Objective, batch: Batch) -> Batch:
        if objective.weighting.combine is Combine.WHOLE:
            return _pass(objective, model, batch)
        return objective(model, batch).loss

    return [functools.partial(run, objective) for objective in phases.values()]


def _pass(objective: Objective, model: nn.Module, batch: Batch) -> Batch:
    """Leaves out a `loss`, which may need more samples than a micro-batch has."""
    if isinstance(objective, OwnLoss):
        return objective.forward(model, batch)[0].loss
    if isinstance(objective, Supervised):
        return objective.forward(model, batch)
    output, metrics = objective(model, batch), MetricAccumulator()
    metrics.add(0, output, 1)
    metrics.take()  # it refuses what is no number
    return output.loss


def _labels_all_count(loss: object, dataset: MapDataset) -> bool:
    """Tells whether the loss is plain cross-entropy, and the set in view has no ignored label."""
    plain = type(loss) is nn.CrossEntropyLoss and loss.weight is None and loss.ignore_index < 0
    if not (loss is None or loss is nn.functional.cross_entropy or plain):
        return False
    if type(dataset) is TensorDataset:
        return dataset.tensors[-1].ndim == 1 and bool(dataset.tensors[-1].min() >= 0)
    if not (is_batched(dataset) and dataset.targets.ndim == 1):
        return False
    return bool(dataset.targets[dataset.rows].min() >= 0)


@contextlib.contextmanager
def _in_validation() -> Iterator[None]:
    try:
        yield
    except RayDDPError:
        raise
    except Exception as error:
        if advice_for(error, None):  # which fits better
            raise
        raise InputError(
            f"the recipe failed in a trial of validation:\n{users_traceback(error)}\n"
            f"{VALIDATION_ADVICE}"
        ) from None
