"""Scores a saved run on a data set, with the engine's own evaluation."""

import collections
from dataclasses import dataclass

import torch

from ray_ddp.data.images.folders import TRAIN
from ray_ddp.data.images.sets import decode_images
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import evaluation_batches
from ray_ddp.distributed.communicator import Communicator
from ray_ddp.engine.callbacks.classification import Predictions, accuracy_metrics
from ray_ddp.engine.evaluator import Evaluator
from ray_ddp.engine.loss import in_precision, make_loss_fn
from ray_ddp.engine.workload import load_sets
from ray_ddp.errors import InputError
from ray_ddp.inference.saved import SavedRun
from ray_ddp.monitor import NullMonitor
from ray_ddp.recipe import MapDataset, with_options
from ray_ddp.report.pictures import Confusion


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


def score(run: SavedRun, data: str | None, device: torch.device, skip_bad: bool) -> Evaluation:
    dataset, settings = _dataset(run, data, skip_bad), run.settings
    batches = evaluation_batches(len(dataset), settings["micro_batch_size"], 0, 1)
    collate = with_options(run.recipe.collate, run.options) if run.recipe.collate else None
    loader = Loader(dataset, batches, settings["seed"], device, collate)
    loss_fn = make_loss_fn(run.recipe, run.options, accuracy_metrics)
    loss_fn = in_precision(loss_fn, settings["precision"], device)
    evaluator = Evaluator(loss_fn, loader, Communicator(device, NullMonitor()))
    predictions = Predictions()
    scores = evaluator.evaluate(run.model.to(device), predictions.add)
    assert isinstance(scores, dict)  # nobody can ask for a stop
    return Evaluation(scores, predictions.summarize()[0])


def _dataset(run: SavedRun, data: str | None, skip_bad: bool) -> MapDataset:
    """Without `data`, the run's own validation set."""
    if data and run.settings["recipe"] == "images":
        decoded = decode_images(data, run.info.input_shape, skip_bad)
        rows = decoded.held_out() or decoded.rows(TRAIN)
        if not rows:
            raise InputError(f"{data} has no image that can be read.")
        return decoded.dataset(rows, run.info.classes, run.normalize)
    train, val = load_sets(
        run.recipe, data or run.settings["data"], run.options, run.settings["seed"]
    )
    dataset = train if val is None else val
    classes = tuple(map(str, getattr(dataset, "classes", ())))
    if classes and classes != run.info.classes:
        raise InputError(f"the data has the classes {classes}, and the run {run.info.classes}.")
    return dataset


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
