"""All that training knows of classes: accuracy, the confusion matrix and the worst mistakes."""

import collections
import functools
import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_ddp.data.describe import split_sample
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.seeding import seed_all
from ray_ddp.engine.loss import StepOutput
from ray_ddp.engine.run import Run
from ray_ddp.hooks import Callback
from ray_ddp.recipe import MapDataset
from ray_ddp.report.pictures import confusion_picture, mistakes_picture

SHOWN_MISTAKES = 12


class Mistake(NamedTuple):
    margin: float  # of the predicted class over the true one
    sample: int
    true: int
    predicted: int


def is_classification(outputs: Tensor, targets: Tensor) -> bool:
    """Tells whether they are a row of class scores and a label for each sample."""
    labels = targets.ndim == 1 and not targets.is_floating_point()
    return labels and outputs.ndim == 2 and outputs.shape[1] > 1


def accuracy_metrics(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Returns the accuracy of a classifier, and nothing for another model."""
    if not is_classification(outputs, targets):
        return {}
    return {"accuracy": (outputs.argmax(1) == targets).mean(dtype=torch.float64)}


class Predictions:
    """Collects a classifier's answers without waiting for the device until `summarize`."""

    def __init__(self) -> None:
        self._batches: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

    def add(self, micro: MicroBatch, output: StepOutput) -> None:
        """Takes one batch, and ignores it if it is no classification."""
        scores, labels = output.outputs, output.targets
        if scores is None or labels is None or not is_classification(scores, labels):
            return
        top, predicted = scores.max(1)
        labels = labels.long()
        own = scores.gather(1, labels.clamp(0, scores.shape[1] - 1)[:, None])[:, 0]
        # A collate may drop or add rows, which then cannot be traced to their samples.
        traceable = len(labels) == len(micro.indices)
        samples = torch.from_numpy(micro.indices) if traceable else torch.full((len(labels),), -1)
        self._batches.append((top - own, samples, labels, predicted))

    def summarize(self) -> tuple[collections.Counter[tuple[int, int]], list[Mistake]]:
        """Returns the count of each (true, predicted) pair, and the worst mistakes."""
        columns = [torch.cat(column).tolist() for column in zip(*self._batches, strict=True)]
        rows = map(Mistake._make, zip(*columns, strict=True))
        wrong = (row for row in rows if row.predicted != row.true >= 0 and row.sample >= 0)
        confusion = collections.Counter(zip(*columns[2:], strict=True))
        return confusion, heapq.nlargest(SHOWN_MISTAKES, wrong)


class ClassificationPictures(Callback):
    """Logs a classifier's confusion matrix and worst mistakes at each evaluation."""

    def __init__(self, val: MapDataset, classes: Sequence[str], seed: int) -> None:
        self._val, self._classes, self._seed = val, classes, seed
        self._predictions = Predictions()

    def after_validation_batch(self, run: Run, micro: MicroBatch, output: StepOutput) -> None:
        self._predictions.add(micro, output)

    def after_evaluation(self, run: Run) -> None:
        parts = run.communicator.gather(self._predictions.summarize())
        self._predictions = Predictions()
        confusion = sum((part for part, _ in parts), collections.Counter[tuple[int, int]]())
        worst = heapq.nlargest(SHOWN_MISTAKES, (each for _, part in parts for each in part))
        if confusion:
            draw = functools.partial(confusion_picture, confusion, self._classes)
            run.records.picture(run.step, "val/confusion", draw)
        if images := self._images_of(worst):
            draw = functools.partial(mistakes_picture, images, self._classes)
            run.records.picture(run.step, "val/worst_mistakes", draw)

    def _images_of(self, mistakes: list[Mistake]) -> list[tuple[np.ndarray, int, int]]:
        found = []
        for mistake in mistakes:
            seed_all(self._seed, "sample", -1, mistake.sample)
            inputs, _ = split_sample(self._val[mistake.sample])
            image = inputs[0] if isinstance(inputs, tuple) and inputs else None
            if isinstance(image, Tensor | np.ndarray) and image.ndim == 3 and len(image) in (1, 3):
                pixels = torch.as_tensor(image).float().cpu().numpy()
                found.append((pixels, mistake.true, mistake.predicted))
        return found
