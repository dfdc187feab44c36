"""A trial of the recipe before step 1, which finds its mistakes and leaves no trace."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from ray_ddp.check.layout import layout_of
from ray_ddp.check.ranges import RangeChecks
from ray_ddp.check.samples import Samples
from ray_ddp.check.traits import takes_class_scores, traits_of
from ray_ddp.config import Option
from ray_ddp.data import nested
from ray_ddp.data.cpu_fallback import CpuFallback, helped_on
from ray_ddp.data.labels import NO_LABEL
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching
from ray_ddp.data.seeding import preserved_generators
from ray_ddp.data.shards.dataset import probed_part
from ray_ddp.engine.advice import advice_for, is_out_of_memory
from ray_ddp.engine.kernels import kernels_for
from ray_ddp.engine.objective import Objective, Supervised
from ray_ddp.engine.passes import Traits
from ray_ddp.errors import InputError, PeerLost, RayDDPError, users_traceback
from ray_ddp.integrations.huggingface import targets_of
from ray_ddp.loop.evaluator import Evaluator, Validation
from ray_ddp.loop.generation import Generation
from ray_ddp.loop.validator import Validator
from ray_ddp.loop.whole_set import WholeSet
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch, MapDataset, Recipe, collate_of, functions_of, with_options
from ray_ddp.startup.objectives import objectives_of
from ray_ddp.utils.checksum import checksum
from ray_ddp.utils.device import is_gpu
from ray_ddp.utils.snapshot import Snapshot, unchanged

TRIED_SAMPLES = 16  # of the validation set, for a score that is no mean
VALIDATION_ADVICE = (
    "Validation runs in evaluation mode, and without gradients unless you use torch.enable_grad(). "
    "For other batches or outputs than training's, give the recipe a val_collate, or "
    "forward=lambda model, batch: (outputs, targets)."
)


@dataclass
class DryRun:
    """Every rank must make the same calls, and gets the same answers."""

    recipe: Recipe
    options: Mapping[str, Option]
    trained: TrainedModules
    world: World
    precision: str
    seed: int
    batch_size: int
    micro_batch_size: int
    generate_samples: int | None = None
    compiles: bool = False
    notes: list[str] = field(default_factory=list)  # for the user
    fallback: CpuFallback = field(default_factory=CpuFallback)

    @property
    def least_samples(self) -> int:
        return min(2, self.micro_batch_size)

    @property
    def holders(self) -> list[object]:
        """The user's objects around the model, whose state a step may change."""
        return functions_of(self.recipe)

    @contextlib.contextmanager
    def without_trace(self, dataset: MapDataset, model: bool = True) -> Iterator[Snapshot]:
        """Undoes what the block does to the set and `collate`, and with `model` to all else."""
        snapshot = Snapshot(
            [self.trained, self.holders]
            if model
            else [self.recipe.collate, self.recipe.val_collate]
        )
        try:
            with (
                preserved_generators(),
                unchanged(dataset, tensors=False),
                kernels_for(self.world.device, self.precision),  # without autotuning
                torch.compiler.set_stance("force_eager"),  # these shapes never come again
                warnings.catch_warnings(action="ignore"),  # the real passes give them
                snapshot.watching(),
                RangeChecks() if is_gpu(self.world.device) else contextlib.nullcontext(),
            ):
                yield snapshot
        finally:
            snapshot.restore()

    @contextlib.contextmanager
    def trying(self, dataset: MapDataset) -> Iterator[None]:
        """Is `without_trace` for one rank by itself, and ends the block quietly at an error."""
        with self.world.alone(), self.without_trace(dataset), contextlib.suppress(Exception):
            yield

    def samples(self, dataset: MapDataset, validation: bool) -> Samples:
        collate = collate_of(self.recipe, self.options, validation)
        return Samples(dataset, collate, self.seed, self.world.device)

    def objectives(self, dataset: MapDataset, validation: bool) -> dict[str, Objective]:
        """Returns the phases. On a GPU it first finds what of them uses tensors on the CPU."""
        given = self.recipe, self.options, self.precision, self.world.device, self.fallback
        if is_gpu(self.world.device):
            with (
                self.fallback.trial(),
                self.trying(dataset),
                torch.set_grad_enabled(not validation),
            ):
                batch = self.samples(dataset, validation).batch(self.micro_batch_size)
                for objective in objectives_of(*given, dataset, validation).values():
                    objective(self.trained.model, nested.map_tensors(torch.clone, batch))
        return objectives_of(*given, dataset, validation)

    def traits(self, objectives: Mapping[str, Objective], train: MapDataset) -> Traits:
        """Takes a forward pass, and raises any error in it as it is."""
        samples = self.samples(train, validation=False)

        def on(size: int) -> Traits:
            with self.without_trace(train) as snapshot:
                return traits_of(objectives, self.trained, samples.batch(size), snapshot)

        try:
            return self.world.broadcast(on(self.least_samples))
        except Exception as error:
            if isinstance(error, RayDDPError | PeerLost) or is_out_of_memory(error):
                raise
        return self.world.broadcast(on(self.batch_size))  # some code takes only a full batch

    def takes_class_scores(self, objective: Objective, train: MapDataset) -> bool:
        """Is false if the loss takes what looks like class scores for something else."""
        found = True
        if isinstance(objective, Supervised) and objective.has_outputs and objective.is_users:
            with self.trying(train):
                samples = self.samples(train, validation=False)
                found = takes_class_scores(
                    objective, self.trained.model, samples, self.micro_batch_size
                )
        return self.world.broadcast(found)

    def validation(self, val: MapDataset) -> Validation:
        """Returns how to score the set, unchecked. The model must be in evaluation mode."""
        objectives, samples = self.objectives(val, True), self.samples(val, True)
        self._refuse_random_collate(samples)
        (first, *_), recipe = objectives.values(), self.recipe
        scorer, generation = WholeSet(recipe, self.options, self.world.device), None
        if recipe.generate and self.generate_samples != 0:
            generate = helped_on(self.world.device, with_options(recipe.generate, self.options))
            generation = Generation(generate, scorer, first.autocast, self.generate_samples)
        scores_outputs = isinstance(first, Supervised) and scorer.is_needed and not recipe.generate
        batching = Batching(len(val), self.batch_size, self.micro_batch_size)
        layout = functools.partial(self.layout, first, samples)
        whole_set = scorer if scores_outputs else None
        return Validation(objectives, whole_set, batching, layout, generation=generation)

    def layout(
        self, objective: Objective, samples: Samples, run: Callable[..., Batch]
    ) -> nested.Layout:
        """Returns how the outputs and targets of a set's micro-batches join."""
        with self.trying(samples.dataset), torch.no_grad():
            return layout_of(
                functools.partial(run, objective, self.trained.model), samples, self.least_samples
            )
        return {}

    def scores(
        self,
        vals: Mapping[str, MapDataset],
        validations: Mapping[str, Validation],
        check: Callable[[dict[str, float]], object],
    ) -> dict[str, float]:
        """Returns the scores of a few samples of each set, on which `check` must not raise."""
        alone = World.single(self.world.device)
        collate = collate_of(self.recipe, self.options, validation=True)
        has_scorers = bool(self.recipe.metrics or self.recipe.score)

        def scores_of(part_of: Callable[[MapDataset], MapDataset], size: int) -> dict[str, float]:
            evaluators = {}
            for name, validation in validations.items():
                part = part_of(vals[name])
                load = functools.partial(
                    Loader, part, seed=self.seed, device=alone.device, collate=collate
                )
                batching = Batching(len(part), self.batch_size, size)
                tried = dataclasses.replace(validation, batching=batching)
                evaluators[name] = Evaluator(tried, load, alone)
            with _in_validation(), self.world.alone(), self.without_trace([*vals.values()]):
                found = Validator(evaluators).evaluate(self.trained.model, lambda *_: None)
            assert isinstance(found, dict)  # nobody can ask for a stop
            check(found)
            return found

        def few(val: MapDataset) -> MapDataset:
            part, needs_more = probed_part(val), has_scorers and not self.recipe.generate
            count = min(len(part), TRIED_SAMPLES if needs_more else self.least_samples)
            return Subset(part, np.linspace(0, len(part) - 1, count, dtype=int).tolist())  # type: ignore[arg-type]

        def first(val: MapDataset) -> MapDataset:
            return Subset(val, range(min(len(val), self.batch_size)))  # type: ignore[arg-type]

        with contextlib.suppress(InputError):
            return scores_of(few, self.micro_batch_size)
        # A score may need every class, and a loss a full batch.
        if has_scorers:
            with contextlib.suppress(InputError):
                return scores_of(lambda val: val, self.micro_batch_size)
        return scores_of(first, self.batch_size)

    def _refuse_random_collate(self, samples: Samples) -> None:
        """Raises InputError if training's `collate` changes the validation samples at random."""
        if samples.collate is None or self.recipe.val_collate:
            return
        marks, batch = set(), None
        with self.without_trace(samples.dataset, model=False), contextlib.suppress(Exception):
            read = samples.draw(min(4, len(samples.dataset)))
            for seed in range(4):
                samples.seed(seed)
                batch = read(0, 4)
                marks.add(checksum(tensor for _, tensor in nested.tensors(batch)))
        labels = targets_of(batch) if isinstance(batch, Mapping) else None
        # A masked language model's draws set the task.
        sets_task = (
            isinstance(labels, Tensor) and labels.ndim > 1 and bool((labels == NO_LABEL).any())
        )
        if len(marks) > 1 and not sets_task:
            raise InputError(
                "collate draws random numbers, as mixup does, and would change the validation "
                "samples too. Give the recipe a val_collate: torch.utils.data.default_collate, or "
                "that same function if it is meant."
            )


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
