"""Scores a model on a validation set: spread over the ranks, each sample exactly once."""

import collections
import heapq
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ray_ddp.data.describe import split_sample
from ray_ddp.data.loader import Loader
from ray_ddp.data.seeding import seed_all
from ray_ddp.engine.group import Group
from ray_ddp.engine.objective import Objective
from ray_ddp.engine.stepper import weight_of
from ray_ddp.engine.tally import Tally, means, merged
from ray_ddp.errors import InputError

WORST = 12

Mistake = tuple[float, int, int, int]  # margin of the wrong class, index, true, predicted


@dataclass
class Evaluation:
    scores: dict[str, float]  # val_loss, val_accuracy, ..., val_samples
    confusion: collections.Counter[tuple[int, int]]
    worst: list[Mistake]


@torch.no_grad()
def evaluate(
    model: nn.Module, objective: Objective, loader: Loader, group: Group
) -> Evaluation | None:
    """The same result on every rank; None if a rank was told to stop before it was through."""
    tally, samples, judged, complete = Tally(), 0, [], True
    model.eval()
    for micro, batch in loader:
        if group.link.stop:
            complete = False
            break
        outcome = objective(model, batch)
        samples += len(micro.indices)
        if weight := weight_of(outcome, micro):
            tally.add(0, outcome, weight)
        if outcome.scores is not None and outcome.labels is not None:
            top, predicted = outcome.scores.max(1)
            labels = outcome.labels.long()
            own = outcome.scores.gather(1, labels.clamp(0, outcome.scores.shape[1] - 1)[:, None])
            judged.append((top - own[:, 0], torch.from_numpy(micro.indices), labels, predicted))
        group.link.ticks += 1
    columns = [torch.cat(column).tolist() for column in zip(*judged, strict=True)]
    confusion = collections.Counter(zip(*columns[2:], strict=True))
    wrong = (row for row in zip(*columns, strict=True) if row[2] != row[3] and row[2] >= 0)
    parts = group.gather(
        (complete, samples, tally.drain()[0], confusion, heapq.nlargest(WORST, wrong))
    )
    completes, counts, sums, confusions, worsts = zip(*parts, strict=True)
    if not all(completes):
        return None
    return Evaluation(
        means(merged(sums), "val_") | {"val_samples": sum(counts)},
        sum(confusions, collections.Counter()),
        heapq.nlargest(WORST, (mistake for part in worsts for mistake in part)),
    )


def ranking(scores: dict[str, float], best: str | None) -> list[float] | None:
    """Higher is better, and the loss breaks ties. None if there is nothing finite to go by."""
    if "val_loss" not in scores:
        return None
    default = "max:accuracy" if "val_accuracy" in scores else "min:loss"
    direction, _, name = (best or default).partition(":")
    key = "val_" + name.removeprefix("val_")
    if key not in scores:
        raise InputError(f"Recipe(best={best!r}) names none of: {', '.join(scores)}.")
    values = [scores[key] if direction == "max" else -scores[key], -scores["val_loss"]]
    return values if all(map(math.isfinite, values)) else None


def mistaken_images(dataset: Any, worst: list[Mistake], seed: int) -> list[tuple]:
    """The inputs of the worst mistakes, if they are images."""
    found = []
    for _, index, true, predicted in worst:
        seed_all(seed, "sample", -1, index)
        inputs, _ = split_sample(dataset[index])
        image = inputs[0] if isinstance(inputs, tuple) and inputs else None
        if (
            isinstance(image, torch.Tensor | np.ndarray)
            and image.ndim == 3
            and len(image) in (1, 3)
        ):
            found.append((torch.as_tensor(image).float().cpu().numpy(), true, predicted))
    return found
