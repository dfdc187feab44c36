"""What the dry run settles for a launch."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ray_ddp.check.dry_run import DryRun
from ray_ddp.check.habits import Habits
from ray_ddp.data.arrays import is_batched
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching
from ray_ddp.data.shards.dataset import allows_random_access
from ray_ddp.engine.dummy_batch import DummyBatch
from ray_ddp.engine.metrics import UnknownScore, chosen_score
from ray_ddp.engine.modes import Modes
from ray_ddp.engine.objective import Objective, Supervised, needs_whole_batch
from ray_ddp.errors import InputError
from ray_ddp.integrations.fitting import for_training
from ray_ddp.loop.callbacks.users import overrides
from ray_ddp.loop.evaluator import Validation
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.parallel.world import World
from ray_ddp.recipe import MapDataset, Recipe, collate_of
from ray_ddp.startup.fsdp_trials import Trials
from ray_ddp.startup.notes import listed, notes_on, uses_class_scores
from ray_ddp.startup.padding import keeps_rows, measure_lengths, padding_note
from ray_ddp.startup.workload import Workload
from ray_ddp.utils.device import is_gpu

VALIDATION_FACTOR, SMALL_BYTES = 4, 1 << 20  # how far a pass of validation may grow on a GPU


@dataclass
class Plan:
    batching: Batching
    phases: Mapping[str, Objective]
    habits: Habits
    modes: Modes
    validation: Validation | None
    best: str | None  # None: the default score; "": no score
    direction: str | None  # of that score
    notes: list[str]
    still_fits: Callable[[], bool] | None = None  # probes the loss again; all ranks must call it
    folds_statistics: bool = True  # false in a run that began with rank 0's norm statistics
    groups_by_length: bool = False  # in training
    tuned: bool = True  # false in a run that began without fused updates and the step's graph
    filler: DummyBatch | None = None  # for training, if the strategy's passes are collectives
    lazy: bool = True  # false in a run that began with every shuffle listed in full

    @property
    def whole_batch_loss(self) -> bool:
        return needs_whole_batch(self.phases)

    def is_classifier(self, recipe: Recipe) -> bool:
        """Is false if the loss does not take the outputs for class scores, as an embedding's."""
        scored = self.validation.phases.values() if self.validation else ()
        by_loss = all(each.weighting.scores_classes for each in (*self.phases.values(), *scored))
        return by_loss or "accuracy" in recipe.metrics or uses_class_scores(recipe, {})


def make_plan(workload: Workload, batching: Batching, strategy: Strategy, world: World) -> Plan:
    """Runs the dry run. Call it on the recipe's own weights, so that a resume plans the same.

    It gives the workload's recipe any `collate` and `forward` that its dict batches need.
    Every rank must call it. Raises InputError for a recipe that cannot be trained or scored.
    """
    recipe, config, val = workload.recipe, workload.config, workload.val
    modes = Modes(strategy.trained)
    dry = DryRun(recipe, config.options, strategy.trained, world, config.precision, config.seed)
    # The losses of phases that work against each other say nothing about the model.
    best = recipe.best or ("" if isinstance(recipe.step, Mapping) and not recipe.forward else None)
    best = "" if workload.val_is_test else best
    may_add = any(overrides(callback, "after_evaluation") for callback in recipe.callbacks)

    def check_best(scores: dict[str, float]) -> None:
        try:
            chosen_score(scores, best)
        except UnknownScore as error:
            if not may_add:
                raise
            if "Did you mean" in str(error):
                dry.notes.append(f"Warning: unless a callback adds it, {error}")

    validation, scores = None, {}
    workload.recipe = dry.recipe = for_training(dry, workload.train, val, batching.micro_batch_size)
    dry.place_strays(workload.train, batching.micro_batch_size, validation=False)
    if val is not None and is_gpu(world.device):
        with modes.evaluating():
            dry.place_strays(val, batching.micro_batch_size, validation=True)
    with dry.without_trace(workload.train, val):
        phases, habits = dry.training(workload.train, batching)
        plan = Plan(batching, phases, habits, modes, None, best, None, dry.notes)
        plan.still_fits = dry.later_check(phases, habits, workload.train, batching)
        if val is not None:
            cut = Batching(len(val), batching.batch_size, batching.micro_batch_size)
            with modes.evaluating():
                validation = dry.validation(
                    val, cut, plan.whole_batch_loss or recipe.whole_batch_loss
                )
                scores = dry.scores(val, validation, check_best)
            if is_gpu(world.device) and not config.micro_batch_size:
                validation = _in_larger_passes(validation, val)
        validation = _against_padding(workload, plan, validation, dry)
        if strategy.in_step:
            validation = _for_splitting(workload, plan, validation, Trials(strategy, dry, habits))
    if best and (scores or may_add):
        direction: str | None = best.partition(":")[0]
    else:
        direction = (chosen_score(scores, best) or [None])[0]
    plan.direction = direction
    if config.early_stop_patience and direction is None:
        raise InputError(
            "--early-stop-patience needs a validation set and a score to follow. Give the recipe "
            "one, and name the score in `best`."
        )
    written = [n for n, p in strategy.trained.named_parameters() if n in habits.own_buffers]
    if written and world.size > 1:
        raise InputError(
            f"forward changes the parameter {listed(written)} by its samples, as max_norm does, "
            "so the workers would drift apart. Do that in model() or a callback, or use one worker."
        )
    notes = notes_on(plan, workload, strategy, dry, scores)
    return dataclasses.replace(plan, validation=validation, notes=notes)


def _for_splitting(
    workload: Workload, plan: Plan, validation: Validation | None, trials: Trials
) -> Validation | None:
    """Settles the units and the fillers of --shard full, and returns the validation."""
    plan.still_fits = None  # a rank can then no longer run the model by itself
    plan.filler = trials.add(plan.phases, workload.train, plan.batching)
    if validation and workload.val is not None:
        passes = validation.phases, workload.val, validation.batching, plan.modes.evaluating
        validation = dataclasses.replace(validation, filler=trials.add(*passes))
    trials.settle()
    return validation


def _against_padding(
    workload: Workload, plan: Plan, validation: Validation | None, dry: DryRun
) -> Validation | None:
    """Settles where the samples are grouped by length, and returns the validation."""
    recipe, val, world = workload.recipe, workload.val, dry.world
    if recipe.length is None:
        collate = collate_of(recipe, dry.options, validation=False)
        note = padding_note(workload.train, collate, plan.batching.micro_batch_size)
        dry.notes += [note] if note and not plan.habits.lockstep else []
        return validation

    def can_group(phases: Mapping[str, Objective], dataset: MapDataset, validates: bool) -> bool:
        (objective, *_), collate = phases.values(), collate_of(recipe, dry.options, validates)
        load = functools.partial(
            Loader, dataset, seed=dry.seed, device=world.device, collate=collate
        )
        with world.alone():
            found = keeps_rows(objective, dry.trained.model, load, len(dataset))
        return world.broadcast(found)

    unused = "Note: `length` is not used in {}, since {}."
    no_rows = "the outputs must stay in order, and have no row for each sample"
    if plan.habits.lockstep:
        dry.notes.append(unused.format("training", "the workers take their passes in step"))
    elif not allows_random_access(workload.train):
        dry.notes.append(unused.format("training", "measuring would fetch all the shards"))
    elif plan.whole_batch_loss and not can_group(plan.phases, workload.train, False):
        dry.notes.append(unused.format("training", no_rows))
    else:
        plan.groups_by_length = True
    if validation is None or val is None or validation.lockstep:
        return validation
    with plan.modes.evaluating():
        if validation.whole_set and not can_group(validation.phases, val, True):
            dry.notes.append(unused.format("validation", no_rows))
            return validation
    lengths = measure_lengths(workload, val, np.arange(len(val)), world)
    return dataclasses.replace(validation, lengths=lengths)


def _in_larger_passes(validation: Validation, val: MapDataset) -> Validation:
    """A GPU takes a few small images no faster than many, and validation keeps no activations."""
    cut, (objective, *_) = validation.batching, validation.phases.values()
    is_classifier = isinstance(objective, Supervised) and objective.labels_all_count
    if not (is_classifier and is_batched(val)) or validation.whole_set or validation.lockstep:
        return validation
    size = min(
        VALIDATION_FACTOR * cut.micro_batch_size, SMALL_BYTES * len(val) // (val.nbytes or 1)
    )
    cut = dataclasses.replace(cut, micro_batch_size=max(size, cut.micro_batch_size))
    return dataclasses.replace(validation, batching=cut)
