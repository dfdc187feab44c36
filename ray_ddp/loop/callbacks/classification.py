"""A classifier's confusion matrix and worst mistakes."""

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
from ray_ddp.data.shards.dataset import allows_random_access
from ray_ddp.engine.objective import StepOutput, is_classification
from ray_ddp.loop.evaluator import MAX_UNREAD
from ray_ddp.loop.run import BuiltInCallback, Run
from ray_ddp.recipe import MapDataset
from ray_ddp.report.pictures import confusion_picture, mistakes_picture
from ray_ddp.utils.snapshot import unchanged

SHOWN_MISTAKES = 12


class Mistake(NamedTuple):
    margin: float  # of the predicted class over the true one
    sample: int
    true: int
    predicted: int


class Predictions:
    """Counts a classifier's answers. It keeps no CPU tensor, which would pin freed memory."""

    def __init__(self) -> None:
        self._confusion: collections.Counter[tuple[int, int]] = collections.Counter()
        self._worst: list[Mistake] = []
        self._samples: list[int] = []
        self._unread: list[Tensor] = []  # a row of margins, of labels and of predictions

    def add(self, micro: MicroBatch, output: StepOutput) -> None:
        """Takes one batch, and ignores it if it is no classification."""
        scores, labels = output.outputs, output.targets
        if not is_classification(scores, labels):
            return
        top, predicted = scores.max(1)
        own = scores.gather(1, labels.long().clamp(0, scores.shape[1] - 1)[:, None])[:, 0]
        # A collate may drop or add rows, which then cannot be traced to their samples.
        is_traced = len(labels) == len(micro.indices)
        self._samples += micro.indices.tolist() if is_traced else [-1] * len(labels)
        known = labels.long().where(labels.long() < scores.shape[1], -1)
        self._unread.append(torch.stack([row.double() for row in (top - own, known, predicted)]))
        if scores.is_cpu or len(self._unread) >= MAX_UNREAD:
            self._read()

    def summarize(self) -> tuple[collections.Counter[tuple[int, int]], list[Mistake]]:
        """Returns the count of each (true, predicted) pair, and the worst mistakes."""
        if self._unread:
            self._read()
        return self._confusion, self._worst

    def _read(self) -> None:
        columns = zip(self._samples, *torch.cat(self._unread, 1).tolist(), strict=True)
        rows = [
            Mistake(margin, sample, int(true), int(predicted))
            for sample, margin, true, predicted in columns
            if true >= 0
        ]
        self._samples, self._unread = [], []
        self._confusion.update((row.true, row.predicted) for row in rows)
        wrong = (row for row in rows if row.predicted != row.true and row.sample >= 0)
        self._worst = heapq.nlargest(SHOWN_MISTAKES, [*self._worst, *wrong])


class ClassificationPictures(BuiltInCallback):
    """Logs a classifier's confusion matrix and worst mistakes at each evaluation."""

    def __init__(self, name: str, val: MapDataset, classes: Sequence[str], seed: int) -> None:
        self._name, self._val, self._classes, self._seed = name, val, classes, seed
        self._prefix = f"val/{name and name + '_'}"
        self._predictions = Predictions()
        self._shows_mistakes = allows_random_access(val)  # or else each would fetch a block

    def after_validation_batch(self, name: str, micro: MicroBatch, output: StepOutput) -> None:
        if name == self._name:
            self._predictions.add(micro, output)

    def after_evaluation(self, run: Run) -> None:
        parts = run.world.gather(self._predictions.summarize())
        self._predictions = Predictions()
        confusion = sum((part for part, _ in parts), collections.Counter[tuple[int, int]]())
        worst = heapq.nlargest(SHOWN_MISTAKES, (each for _, part in parts for each in part))
        if confusion:
            draw = functools.partial(confusion_picture, confusion, self._classes)
            run.records.picture(run.step, f"{self._prefix}confusion", draw)
        if self._shows_mistakes and (images := self._images_of(worst)):
            draw = functools.partial(mistakes_picture, images, self._classes)
            run.records.picture(run.step, f"{self._prefix}worst_mistakes", draw)

    def _images_of(self, mistakes: list[Mistake]) -> list[tuple[np.ndarray, int, int]]:
        found = []
        for mistake in mistakes:
            seed_all(self._seed, "sample", -1, mistake.sample)
            with unchanged(self._val, tensors=False):
                inputs, _ = split_sample(self._val[mistake.sample])
            image = inputs[0] if isinstance(inputs, tuple) and inputs else None
            if isinstance(image, Tensor | np.ndarray) and image.ndim == 3 and len(image) in (1, 3):
                pixels = torch.as_tensor(image).float().cpu().numpy()
                found.append((pixels, mistake.true, mistake.predicted))
        return found
