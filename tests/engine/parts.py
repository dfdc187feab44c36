"""Interchangeable parts of small float64 recipes, each written as in a plain script."""

import schedulefree
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset, default_collate
from torchmetrics.classification import MulticlassF1Score

from ray_ddp import Callback, Recipe
from tests.engine.workloads import Awkward, points, sgd

WEIGHTS = torch.tensor([1, 10, 0.2], dtype=torch.float64)


def data(path):
    inputs, labels = points(15, seed=1, dtype=torch.float64).tensors
    by_class = labels.argsort(stable=True)
    return points(51, dtype=torch.float64), TensorDataset(inputs[by_class], labels[by_class])


def mlp(first=None):
    return nn.Sequential(first or nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double()


def recipe(**fields):
    usual = {"model": lambda info: mlp(), "optimizer": sgd, "epochs": 2, "batch_size": 16}
    return Recipe(**{"data": data, "lr": 0.05} | usual | fields)


class Proxies(nn.Module):
    def __init__(self):
        super().__init__()
        self.proxies = nn.Parameter(torch.eye(3, dtype=torch.float64) + 0.1)

    def forward(self, outputs, labels):
        return F.cross_entropy(outputs @ self.proxies, labels)


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

    def forward(self, outputs, labels):
        similarity = self.scale * F.normalize(outputs) @ F.normalize(outputs).T
        return -similarity.log_softmax(1)[labels[:, None] == labels].mean()


def dice(outputs, labels):
    guess, truth = outputs.softmax(1), F.one_hot(labels, 3)
    return 1 - ((2 * (guess * truth).sum(0) + 1) / ((guess + truth).sum(0) + 1)).mean()


def ranking(outputs, labels):
    margins = outputs[:, :1] - outputs[:, 0]
    return (F.softplus(margins) * (labels[:, None] > labels)).sum() / len(labels)


def masked(outputs, labels):
    each = F.cross_entropy(outputs, labels, reduction="none")
    return (each * (labels > 0)).sum() / (labels > 0).sum().clamp(min=1)


def dropping(samples):
    return default_collate([each for each in samples if each[0][4] < 0.9])


def doubling(samples):
    return default_collate([*samples, *((-x, y) for x, y in samples if x[4] > 0)])


def weighted_step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], WEIGHTS), WEIGHTS[batch[1]].sum(), {}


LOSSES = {
    "default": lambda: {},
    "class weights": lambda: {"loss": nn.CrossEntropyLoss(WEIGHTS)},
    "class weights in a function": lambda: {"loss": lambda o, y: F.cross_entropy(o, y, WEIGHTS)},
    "ignore_index": lambda: {"loss": nn.CrossEntropyLoss(ignore_index=1, label_smoothing=0.1)},
    "sum": lambda: {"loss": nn.CrossEntropyLoss(reduction="sum"), "lr": 0.005},
    "two kinds of mean": lambda: {
        "loss": lambda o, y: F.cross_entropy(o, y, WEIGHTS) + o.square().mean()
    },
    "masked": lambda: {"loss": masked},
    "own weights": lambda: {"loss": Proxies()},
    "contrastive": lambda: {"loss": Contrastive()},
    "dice": lambda: {"loss": dice},
    "ranking": lambda: {"loss": ranking},
    "root of a mean": lambda: {"loss": lambda o, y: (o[:, 0] - y).square().mean().sqrt()},
    "step with a weight": lambda: {"step": weighted_step},
    "step without": lambda: {"step": lambda model, batch: weighted_step(model, batch)[0]},
}
COLLATES = {"none": None, "dropping": dropping, "doubling": doubling}


class Checkpointed(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(self[2], self[1](self[0](inputs)), use_reentrant=True)


def frozen_norm():
    norm = nn.BatchNorm1d(5).requires_grad_(False).eval()
    return mlp(nn.Sequential(norm, nn.Linear(5, 8)))


MODELS = {
    "plain": mlp,
    "unused layers": lambda: Awkward().double(),
    "frozen norm": frozen_norm,
    "spectral norm": lambda: mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 8).double())),
    "reentrant": lambda: Checkpointed(*mlp()),
}


def two_optimizers(parameters, lr, all_parameters):
    matrices = [p for p in all_parameters if p.ndim == 2]
    return {"sgd": sgd(matrices, lr), "adam": Adam([p for p in all_parameters if p.ndim < 2], lr)}


def groups(parameters, lr, all_parameters):
    return sgd([{"params": all_parameters[:3]}, {"params": all_parameters[3:], "lr": lr / 3}], lr)


OPTIMIZERS = {
    "sgd": sgd,
    "adam": lambda parameters, lr: Adam(parameters, lr, eps=1e-4),
    "groups": groups,
    "two": two_optimizers,
    "lbfgs": lambda parameters, lr, all_parameters: torch.optim.LBFGS(all_parameters, lr, 3),
    "schedule-free": lambda parameters, lr: schedulefree.SGDScheduleFree(parameters, lr),
    "plain sgd": lambda parameters, lr: SGD(parameters, lr),
}
SCHEDULERS = {
    "none": None,
    "one cycle": lambda optimizer, total: lr_scheduler.OneCycleLR(
        optimizer, 0.05, total_steps=total, cycle_momentum="betas" in optimizer.defaults
    ),
    "sequential": lambda optimizer, total: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, total)],
        [3],
    ),
    "plateau": lambda optimizer, total: lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=0, threshold=0.2
    ),
}


class Freeze(Callback):
    """Freezes the model's first trainable parameter in the steps from `start` to `stop`."""

    def __init__(self, start, stop):
        self.start, self.stop = start, stop

    def before_step(self, run):
        if run.step in (self.start, self.stop):
            first_matrix(run.model).requires_grad_(run.step == self.stop)


def first_matrix(model):
    named = model.named_parameters()
    return next(p for name, p in named if p.ndim == 2 and not name.startswith("frozen"))


def auroc(outputs, labels):
    return {"auroc": roc_auc_score(labels, outputs.softmax(1), multi_class="ovr")}


def whole_set_scores():
    return {"metrics": {"f1": MulticlassF1Score(3)}, "score": auroc}
