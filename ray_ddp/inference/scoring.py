"""Scores a saved run on a data set, with the engine's own evaluation."""

import collections
from dataclasses import dataclass
from typing import Any

import torch

from ray_ddp.data.images.folders import TRAIN
from ray_ddp.data.images.sets import decode_images
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import evaluation_batches
from ray_ddp.engine.evaluation import Evaluation, evaluate
from ray_ddp.engine.group import Group
from ray_ddp.engine.link import Link
from ray_ddp.engine.objective import make_objective
from ray_ddp.engine.stepper import in_precision
from ray_ddp.engine.workload import load_sets
from ray_ddp.errors import InputError
from ray_ddp.inference.saved import SavedRun
from ray_ddp.recipe import with_options
from ray_ddp.report.pictures import Confusion


@dataclass
class ClassScore:
    number: int
    precision: float | None  # None when the class was never predicted
    recall: float | None  # None when it has no samples
    samples: int


def score(run: SavedRun, data: str | None, device: torch.device, skip_bad: bool) -> Evaluation:
    dataset, settings = _dataset(run, data, skip_bad), run.settings
    batches = evaluation_batches(len(dataset), settings["micro_batch_size"], 0, 1)
    collate = run.recipe.collate and with_options(run.recipe.collate, run.options)
    loader = Loader(dataset, batches, settings["seed"], device, collate)
    objective = in_precision(make_objective(run.recipe, run.options), settings["precision"], device)
    result = evaluate(run.model.to(device), objective, loader, Group(device, Link(), timeout=0))
    assert result
    return result


def _dataset(run: SavedRun, data: str | None, skip_bad: bool) -> Any:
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
