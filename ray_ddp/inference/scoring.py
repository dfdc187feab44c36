"""Scores a saved run on a data set, with the engine's own evaluation."""

import collections
import dataclasses
import functools
import logging
from dataclasses import dataclass

import torch

from ray_ddp.check.ladder import Ladder, Wishes
from ray_ddp.check.trial import Subject
from ray_ddp.checkpoint.migrations import migrate_attributes, migrate_buffers
from ray_ddp.checkpoint.weights import saved_parts
from ray_ddp.data.classes import class_conflict
from ray_ddp.data.loader import Loader
from ray_ddp.engine.extra_state import ExtraState
from ray_ddp.engine.kernels import kernels_for
from ray_ddp.errors import InputError
from ray_ddp.inference.forward import dry_run_of
from ray_ddp.inference.saved import SavedRun
from ray_ddp.loop.callbacks.classification import Predictions
from ray_ddp.loop.evaluator import Evaluator
from ray_ddp.monitor import NullMonitor
from ray_ddp.parallel.buffers import Buffers
from ray_ddp.parallel.trained import Extras, TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.recipe import MapDataset, collate_of
from ray_ddp.report.pictures import Confusion
from ray_ddp.startup.notes import uses_class_scores
from ray_ddp.startup.optimizer import build_optimizers

logger = logging.getLogger(__name__)


@dataclass
class Evaluation:
    scores: dict[str, float]  # val_loss, val_accuracy, ..., val_samples
    confusion: Confusion  # empty unless the model is a classifier


@dataclass
class ClassScore:
    number: int
    precision: float | None  # None when the class was never predicted
    recall: float | None  # None when it has no samples
    samples: int


def score(run: SavedRun, dataset: MapDataset, device: torch.device) -> Evaluation:
    """Scores the set as the run scored its validation set."""
    conflict = class_conflict(run.info.classes, dataset, "scored")
    try:
        evaluation, notes = _score(run, dataset, device)
    except Exception as error:  # as the loss raises for a label beyond the model's classes
        if conflict:
            raise InputError(conflict) from error
        raise
    if conflict and uses_class_scores(run.recipe, evaluation.scores):
        raise InputError(conflict)
    for note in [*notes, f"Note: {conflict}"] if conflict else notes:
        logger.warning("%s", note)
    return evaluation


def _score(
    run: SavedRun, dataset: MapDataset, device: torch.device
) -> tuple[Evaluation, list[str]]:
    recipe, settings = run.recipe, run.settings
    alone = World(device, NullMonitor())
    trained = _trained(run, alone)
    dry = dry_run_of(trained, recipe, run.options, settings, device)
    validation = dry.validation(dataset)
    sizes = settings["micro_batch_size"], settings["batch_size"]
    subject = Subject(trained, dry.holders, dry.samples(dataset, True), alone, *sizes, trains=False)
    ladder = Ladder(validation.objectives, subject, Wishes(recipe.whole_batch_loss), is_cut=True)
    validation = dataclasses.replace(
        validation, ladder=ladder, allows_inexact=settings["allow_inexact"]
    )
    collate = collate_of(recipe, run.options, validation=True)
    load = functools.partial(Loader, dataset, seed=settings["seed"], device=device, collate=collate)
    predictions = Predictions()
    with kernels_for(device, settings["precision"]):
        scores = Evaluator(validation, load, alone).evaluate(run.model, predictions.add)
    assert isinstance(scores, dict)  # nobody can ask for a stop
    return Evaluation(scores, predictions.summarize()[0]), dry.notes


def _trained(run: SavedRun, alone: World) -> TrainedModules:
    """Gives the loss and the model what the checkpoint has of them besides model.pt."""
    device, parts = alone.device, saved_parts(run.folder, run.weights_file)
    trained = TrainedModules(run.model, run.recipe.loss).to(device)
    if extras := parts.get("extras"):
        optimizers = build_optimizers(run.recipe, run.options, run.settings["lr"], trained)
        trained.adopt(optimizers.parameters(), device)
        Extras(trained).load_state_dict(extras)
    migrate_attributes(parts)
    if extra := parts.get("extra_state"):
        roots = {name: getattr(run.recipe, name) for name in ("loss", "step", "forward")}
        state = ExtraState({"model": run.model} | roots, [], [trained], device)
        state.load_state_dict(extra)
    migrate_buffers(parts)
    Buffers(trained, alone).load_state_dict(parts.get("buffers", {}))
    return trained.eval()


def per_class(confusion: Confusion, classes: int) -> list[ClassScore]:
    actual: collections.Counter[int] = collections.Counter()
    predicted: collections.Counter[int] = collections.Counter()
    for (true, guess), count in confusion.items():
        actual[true] += count
        predicted[guess] += count
    scores = []
    for number in sorted({*range(classes), *actual, *predicted}):
        right = confusion.get((number, number), 0)
        precision = right / predicted[number] if predicted[number] else None
        recall = right / actual[number] if actual[number] else None
        scores.append(ClassScore(number, precision, recall, actual[number]))
    return scores
