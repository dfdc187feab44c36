"""What the dry run settles for a launch, and what the user is told of it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from torch import nn

from ray_ddp.data.arrays import is_batched
from ray_ddp.data.classes import class_conflict
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching, default_micro_batch_size
from ray_ddp.device import is_gpu
from ray_ddp.distributed.communicator import Communicator
from ray_ddp.distributed.strategy import Strategy
from ray_ddp.engine.callbacks.users import HOOKS, overrides, unknown_hooks
from ray_ddp.engine.dry_run import DryRun, collate_of
from ray_ddp.engine.evaluator import Validation
from ray_ddp.engine.fitting import for_training
from ray_ddp.engine.habits import Habits
from ray_ddp.engine.loss import Objective, Supervised, needs_whole_batch
from ray_ddp.engine.metrics import UnknownScore, chosen_score
from ray_ddp.engine.modes import Modes
from ray_ddp.engine.padding import keeps_rows, measure_lengths, padding_note
from ray_ddp.engine.workload import Workload
from ray_ddp.errors import InputError
from ray_ddp.recipe import MapDataset, Recipe
from ray_ddp.wording import count, some_of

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

    @property
    def whole_batch_loss(self) -> bool:
        return needs_whole_batch(self.phases)


def make_plan(
    workload: Workload, batching: Batching, strategy: Strategy, communicator: Communicator
) -> Plan:
    """Runs the dry run. Call it on the recipe's own weights, so that a resume plans the same.

    It gives the workload's recipe any `collate` and `forward` that its dict batches need.
    Every rank must call it. Raises InputError for a recipe that cannot be trained or scored.
    """
    recipe, config, val = workload.recipe, workload.config, workload.val
    modes = Modes(strategy.trained)
    dry = DryRun(
        recipe, config.options, strategy.trained, communicator, config.precision, config.seed
    )
    # The losses of phases that work against each other say nothing about the model.
    best = recipe.best or ("" if isinstance(recipe.step, Mapping) and not recipe.forward else None)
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
    if val is not None and is_gpu(communicator.device):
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
            if is_gpu(communicator.device) and not config.micro_batch_size:
                validation = _in_larger_passes(validation, val)
        validation = _against_padding(workload, plan, validation, dry)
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
    if written and communicator.size > 1:
        raise InputError(
            f"forward changes the parameter {_listed(written)} by its samples, as max_norm does, "
            "so the workers would drift apart. Do that in model() or a callback, or use one worker."
        )
    notes = [*dry.notes, *_class_notes(workload, scores), *_notes(workload, plan, strategy)]
    if needy := some_of(dry.strays.needy):
        notes.append(
            f"Note: tensors are copied between the CPU and the GPU at each use in {needy}. It is "
            "faster to make them on the batch's device, or to keep them as a Module's buffers."
        )
    notes += _worker_notes(workload.config.reproducible, plan, communicator.size)
    notes = list(dict.fromkeys(notes))
    return dataclasses.replace(plan, validation=validation, notes=notes)


def _against_padding(
    workload: Workload, plan: Plan, validation: Validation | None, dry: DryRun
) -> Validation | None:
    """Settles where the samples are grouped by length, and returns the validation."""
    recipe, val, communicator = workload.recipe, workload.val, dry.communicator
    if recipe.length is None:
        collate = collate_of(recipe, dry.options, validation=False)
        note = padding_note(workload.train, collate, plan.batching.micro_batch_size)
        dry.notes += [note] if note and not plan.habits.lockstep else []
        return validation

    def can_group(phases: Mapping[str, Objective], dataset: MapDataset, validates: bool) -> bool:
        (objective, *_), collate = phases.values(), collate_of(recipe, dry.options, validates)
        load = functools.partial(
            Loader, dataset, seed=dry.seed, device=communicator.device, collate=collate
        )
        with communicator.alone():
            found = keeps_rows(objective, dry.trained.model, load, len(dataset))
        return communicator.broadcast(found)

    unused = "Note: `length` is not used in {}, since {}."
    no_rows = "the outputs must stay in order, and have no row for each sample"
    if plan.habits.lockstep:
        dry.notes.append(unused.format("training", "the workers take their passes in step"))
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
    lengths = measure_lengths(workload, val, np.arange(len(val)), communicator)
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


def _class_notes(workload: Workload, scores: Mapping[str, float]) -> list[str]:
    """Other classes are no mistake in retrieval, whose outputs are not scores of classes."""
    classes = workload.info.classes
    conflict = class_conflict(classes, workload.train, "training")
    conflict = conflict or class_conflict(classes, workload.val, "validation")
    if conflict and uses_class_scores(workload.recipe, scores):
        raise InputError(conflict)
    return [f"Warning: {conflict}"] if conflict else []


def uses_class_scores(recipe: Recipe, scores: Mapping[str, float]) -> bool:
    by_class = isinstance(recipe.loss, nn.CrossEntropyLoss | nn.NLLLoss)
    by_class |= recipe.loss in (nn.functional.cross_entropy, nn.functional.nll_loss)
    return by_class or (recipe.loss is None and (not recipe.step or "val_accuracy" in scores))


def _notes(workload: Workload, plan: Plan, strategy: Strategy) -> list[str]:
    habits = plan.habits
    extras = sum(tensor.numel() for tensor in strategy.trained.extras if tensor.requires_grad)
    groups = [g for each in strategy.optimizers.named.values() for g in each.param_groups]
    varying = [name for name, each in workload.fingerprints.items() if each and each.get("varies")]
    is_embedding = any(not each.weighting.scores_classes for each in plan.phases.values())
    recipe, cut = workload.recipe, plan.batching
    parts = cut.micro_batches(cut.size(0))
    norms = [m for m in strategy.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    normalises = not workload.config.sync_batchnorm and any(m.training for m in norms)
    unknown = [name for callback in recipe.callbacks for name in unknown_hooks(callback)]
    # peft puts each frozen linear layer into a new one, which starts in training mode.
    kept = [name for name in plan.modes.kept if not name.endswith(".base_layer")]
    cases = [
        (
            unknown,
            f"Warning: a callback's {some_of(unknown)} is never called. The hooks are "
            f"{', '.join(HOOKS)}.",
        ),
        (
            recipe.best and workload.val is None and plan.direction is None,
            "Warning: there is no validation set for `best` to score, so the last weights count.",
        ),
        (
            normalises and plan.groups_by_length,
            "Warning: with `length`, BatchNorm normalises samples of like length together, which "
            "changes what the model learns. Drop `length`, or use LayerNorm or GroupNorm.",
        ),
        (
            normalises and parts > 1 and not plan.groups_by_length,
            f"Note: BatchNorm normalises each of a batch's {parts} micro-batches by itself.",
        ),
        (
            cut.size(cut.steps_per_epoch - 1) > cut.batch_size,
            "Note: an epoch's last sample joins the batch before, and is no step by itself.",
        ),
        (
            is_embedding and plan.best is None and "accuracy" not in recipe.metrics,
            "Warning: the loss does not take the outputs for class scores, so `accuracy` means "
            "nothing, yet it picks the best weights. Set best='min:loss', or name another score.",
        ),
        (
            plan.whole_batch_loss,
            "Note: the loss is no mean over samples, so it is taken on each whole batch's outputs.",
        ),
        (
            extras,
            f"Note: {count(extras, 'weight')} outside the model will be trained and saved too.",
        ),
        (
            kept,
            f"Note: these layers stay in evaluation mode, as model() left them: {_listed(kept)}.",
        ),
        (
            habits.own_buffers,
            f"Note: forward updates {_listed(habits.own_buffers)} from its samples, once for each "
            "micro-batch and on each worker, so the run depends on how a batch is cut. Rank 0's "
            "values are scored and go into model.pt.",
        ),
        (
            habits.lockstep,
            "Note: forward uses collectives, so the workers take their passes in step. Samples "
            "that cannot be shared out evenly are computed by each worker alone, in one pass.",
        ),
        (
            varying,
            f"Warning: the {' and '.join(varying)} set draws from a generator that it makes "
            "afresh. Its samples, and so the run, will not repeat; use a global one.",
        ),
        (
            any("initial_lr" in group for group in groups),
            "Warning: optimizer() makes a scheduler, whose state is not saved, so a resume would "
            "start it again. Move it to scheduler=lambda optimizer, total_steps: ...",
        ),
    ]
    return [text for applies, text in cases if applies]


def _worker_notes(reproducible: bool, plan: Plan, workers: int) -> Iterator[str]:
    cut, habits = plan.batching, plan.habits
    parts = cut.micro_batches(cut.size(0))
    if parts < workers and not habits.lockstep:
        smaller = default_micro_batch_size(cut.size(0), workers)
        if -(-cut.size(0) // smaller) < workers:
            smaller = max(2, smaller - 1)
        can_be_cut = smaller < cut.micro_batch_size and cut.size(0) // 2 > parts
        fix = f"Add --micro-batch-size {smaller}" if can_be_cut else "Use fewer"
        yield (
            f"Warning: a step has {count(parts, 'micro-batch')}, so {workers - parts} of the "
            f"{workers} workers will sit idle. {fix}."
        )
    if reproducible and (habits.own_buffers or habits.lockstep):
        cause = "uses collectives" if habits.lockstep else f"updates {_listed(habits.own_buffers)}"
        yield (
            f"Warning: forward {cause} on each worker, so even with --reproducible the run "
            "depends on their number."
        )


def _listed(names: Iterable[str]) -> str:
    return some_of(name.removeprefix("model.") for name in names)
