"""A workload: a model, its data and its update, as plain pieces that any trainer can use."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


@dataclass(frozen=True)
class Workload:
    data: Callable  # returns the training and the validation set
    model: Callable
    optimizer: Callable  # of the parameters, the learning rate and further settings
    lr: float
    batch_size: int  # of all workers together
    criterion: Callable = cross_entropy
    collate: Callable | None = None
    clip: float | None = None

    def loss(self, model, batch):
        return self.criterion(model(batch[0]), batch[1])

    def tuned(self, model):
        """Returns the model as an expert would call it."""
        return model

    def labels(self, batch):
        """Returns the number that the loss is a mean over, or None if that goes by the samples."""

    def new_model(self):
        torch.manual_seed(0)
        return self.model()

    @torch.no_grad()
    def val_loss(self, model, val):
        model, total, count = model.eval(), 0.0, 0
        for batch in DataLoader(val, self.batch_size // 2, collate_fn=self.collate):
            weight = int(self.labels(batch) or len(batch[1]))
            total += weight * self.loss(model, moved(batch, next(model.parameters()).device)).item()
            count += weight
        return total / count


def moved(batch, device):
    if isinstance(batch, dict):
        return {name: each.to(device, non_blocking=True) for name, each in batch.items()}
    return [each.to(device, non_blocking=True) for each in batch]
