"""What the dry run settles for a launch."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import nn

from ray_ddp.check.ladder import Ladder, Wishes
from ray_ddp.check.trial import Subject
from ray_ddp.data.arrays import is_batched
from ray_ddp.data.sampler import Batching
from ray_ddp.data.shards.dataset import allows_random_access
from ray_ddp.engine.metrics import UnknownScore, chosen_score
from ray_ddp.engine.modes import Modes
from ray_ddp.engine.objective import Supervised
from ray_ddp.engine.passes import Traits
from ray_ddp.errors import InputError
from ray_ddp.integrations.causal.losses import packing_of
from ray_ddp.loop.callbacks.users import overrides
from ray_ddp.loop.evaluator import Validation
from ray_ddp.parallel.batchnorm import batch_norms
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch, MapDataset
from ray_ddp.startup.adapting import adapted
from ray_ddp.startup.dry_run import DryRun
from ray_ddp.startup.fsdp_trials import choose_units
from ray_ddp.startup.notes import check_classes, notes_on, uses_class_scores
from ray_ddp.startup.padding import find_length, measure_lengths, with_token_lengths
from ray_ddp.startup.utilization import LeastSeconds, least_seconds
from ray_ddp.startup.workload import Workload
from ray_ddp.store.run import Document
from ray_ddp.utils.device import is_gpu

VALIDATION_FACTOR, SMALL_BYTES = 4, 1 << 20  # how far a pass of validation may grow on a GPU
DUMMY_DRAWS = 8


class Findings(NamedTuple):
    """What the dry run has seen. It is stored, so that a resume need not look again."""

    traits: Traits
    scores: list[str]  # the names of validation's
    is_classifier: bool  # false if the loss takes the outputs for something else, as embeddings
    had_workers: bool  # whether collectives could show

    def stored(self) -> Document:
        return self._asdict() | {"traits": self.traits._asdict()}

    @classmethod
    def from_stored(cls, stored: Document) -> "Findings":
        named = (stored[name] for name in cls._fields[1:])
        return cls(Traits(**stored["traits"]), *named)


@dataclass
class Plan:
    batching: Batching
    ladder: Ladder
    findings: Findings
    modes: Modes
    synchronized: list[nn.Module]  # the BatchNorm layers whose statistics span the workers
    dummy: Batch
    validations: dict[str, Validation]  # by the name of the set
    best: str | None  # None: the default score; "": no score
    direction: str | None  # of that score
    groups_by_length: bool  # in training
    least_seconds: LeastSeconds
    notes: list[str]


def make_plan(
    workload: Workload,
    batching: Batching,
    whole_batch_norms: bool,
    strategy: Strategy,
    world: World,
    known: Findings | None,
) -> Plan:
    """Runs the dry run, but for what is `known`. Every rank must call it.

    It gives the workload's recipe any `collate` and `forward` that its dict batches need. Raises
    InputError for a recipe that cannot be trained or scored.
    """
    config, train, vals, trained = workload.config, workload.train, workload.vals, strategy.trained
    modes, sizes = Modes(trained), (batching.batch_size, batching.micro_batch_size)
    dry = DryRun(
        workload.recipe, config.options, trained, world, config.precision, config.seed, *sizes
    )
    dry.generate_samples, dry.compiles = config.generate_samples, config.compile
    dry.recipe = adapted(dry, train, workload.val, validation=False)
    recipe = workload.recipe = dry.recipe = with_token_lengths(dry, train)
    # The losses of phases that work against each other say nothing about the model.
    best = recipe.best or ("" if isinstance(recipe.step, Mapping) and not recipe.forward else None)
    best = "" if workload.val_is_test else best
    may_add = any(overrides(callback, "after_evaluation") for callback in recipe.callbacks)

    def check_best(scores: Mapping[str, float]) -> None:
        try:
            chosen_score(scores, best)
        except UnknownScore:
            if not may_add:
                raise

    objectives = dry.objectives(train, validation=False)
    is_known = known is not None and (known.had_workers or world.size == 1)
    traits = known.traits if known and is_known else dry.traits(objectives, train)
    scores = dict.fromkeys(known.scores if known else (), 0.0)
    with modes.evaluating() if vals else contextlib.nullcontext():
        validations = {name: dry.validation(val) for name, val in vals.items()}
        for name, each in validations.items():
            validations[name] = dataclasses.replace(each, allows_inexact=config.allow_inexact)
        scores = scores or (dry.scores(vals, validations, check_best) if vals else {})
    check_best(scores)
    check_classes(workload, scores)
    is_classifier = (
        known.is_classifier
        if known
        else (
            "accuracy" in recipe.metrics
            or uses_class_scores(recipe, {})
            or dry.takes_class_scores(next(iter(objectives.values())), train)
        )
    )
    findings = Findings(
        traits, list(scores), is_classifier, world.size > 1 or bool(known and known.had_workers)
    )
    direction = (
        best.partition(":")[0]
        if best and (scores or may_add)
        else (chosen_score(scores, best) or [None])[0]
    )
    if config.early_stop_patience and direction is None:
        raise InputError(
            "--early-stop-patience needs a validation set and a score to follow. Give the recipe "
            "one, and name the score in `best`."
        )
    if recipe.best and not vals and direction is None:
        dry.notes.append("Note: there is no validation set for `best`, so the last weights count.")

    norms = batch_norms(trained)
    spans_workers = whole_batch_norms and not config.reproducible
    synchronized = [
        layer
        for layer in (norms if world.size > 1 else ())
        if spans_workers
        or config.sync_batchnorm
        or (isinstance(layer, nn.SyncBatchNorm) and not config.reproducible)
    ]
    groups_by_length = _groups_by_length(workload, dry, norms, bool(synchronized))
    sharded = strategy if strategy.requires_equal_passes else None
    has_asked = groups_by_length and recipe.length is not None
    wishes = Wishes(recipe.whole_batch_loss, config.allow_inexact, has_asked)

    is_steered = bool(recipe.callbacks or recipe.scheduler) or callable(recipe.schedule)

    def subject_of(dataset: MapDataset, trains: bool) -> Subject:
        samples = dry.samples(dataset, validation=not trains)
        # Under --reproducible no sum over workers may depend on their number, so there the check
        # finds that the layers must see the whole batch.
        taken_care_of = norms if trains and (spans_workers or not whole_batch_norms) else ()
        given = batching.micro_batch_size, batching.batch_size, trains, taken_care_of, spans_workers
        return Subject(trained, dry.holders, samples, world, *given, sharded, is_steered)

    is_cut = world.size > 1 or batching.micro_batches(batching.batch_size) > 1
    # Beside a step, `forward` and `loss` are validation's, and so is what is said of the loss.
    training = wishes._replace(couples_samples=None) if recipe.step and recipe.forward else wishes
    ladder = Ladder(objectives, subject_of(train, True), training, is_cut or groups_by_length)
    for name, val in vals.items():
        validation = validations[name]
        checked = Ladder(validation.objectives, subject_of(val, False), wishes, is_cut=True)
        validations[name] = dataclasses.replace(
            validation,
            batching=validation.batching
            if config.micro_batch_size
            else _larger(validation, val, world),
            ladder=checked,
            lengths=measure_lengths(workload, val, np.arange(len(val)), world)
            if recipe.length
            else None,
            strategy=sharded,
            dummy=_dummy(dry, val, True) if sharded else None,
        )
    if sharded:
        scored = [(each.objectives, vals[name]) for name, each in validations.items()]
        choose_units(dry, sharded, traits.written, [(objectives, train), *scored], modes)
    dummy = _dummy(dry, train, False) if ladder.is_cut else None
    plan = Plan(
        batching,
        ladder,
        findings,
        modes,
        synchronized,
        dummy,
        validations,
        best,
        direction,
        groups_by_length,
        least_seconds(dry, objectives, train),
        [],
    )
    plan.notes = notes_on(plan, workload, strategy, dry)
    return plan


def _dummy(dry: DryRun, dataset: MapDataset, validation: bool) -> Batch:
    """Returns a small batch, for a rank that must take a pass and has no samples."""
    with dry.without_trace(dataset, model=False):
        samples = dry.samples(dataset, validation)
        drawn = (samples.batch(dry.micro_batch_size, "dummy", n) for n in range(DUMMY_DRAWS))
        return next((batch for batch in drawn if batch is not None), None)


def _groups_by_length(
    workload: Workload, dry: DryRun, norms: list[nn.Module], in_step: bool
) -> bool:
    """Tells whether training groups a step's samples by length, and notes why not."""
    recipe, unused = workload.recipe, "Note: `length` is not used in training, since {}."
    has_norms = in_step or any(layer.training for layer in norms)
    if recipe.length is None and (packing := packing_of(recipe)) and packing.longest_row:
        return False  # and its passes have no padding
    if recipe.length is None:
        config = workload.config
        # Under FSDP each further pass gathers all the weights again.
        pays = config.shard != "full" or config.reproducible
        may_group = pays and not config.allow_inexact  # under which a failed check changes nothing
        workload.found_length = None if has_norms else find_length(workload, dry, may_group)
        return workload.found_length is not None
    if has_norms:
        dry.notes.append(unused.format("it would change BatchNorm's statistics"))
    elif not allows_random_access(workload.train):
        dry.notes.append(unused.format("measuring would fetch all the shards"))
    else:
        return True
    return False


def _larger(validation: Validation, val: MapDataset, world: World) -> Batching:
    """Returns a cut into larger passes where a GPU would take a few small images no faster."""
    cut, (objective, *_) = validation.batching, validation.objectives.values()
    is_classifier = isinstance(objective, Supervised) and objective.labels_all_count
    if not (is_gpu(world.device) and is_classifier and is_batched(val)) or validation.whole_set:
        return cut
    size = min(
        VALIDATION_FACTOR * cut.micro_batch_size, SMALL_BYTES * len(val) // (val.nbytes or 1)
    )
    return dataclasses.replace(cut, micro_batch_size=max(size, cut.micro_batch_size))
