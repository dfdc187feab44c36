"""Recipes with odd optimizers, models and data, for the CPU tests and the GPU tests."""

import copy
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

import ray_ddp
from tests.engine import parts
from tests.engine.parts import mlp, recipe


class NoRate(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": None, "size": np.float64(0.01)})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= self.param_groups[0]["size"] * parameter.grad.tanh()


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter += 0.01 * torch.randn_like(parameter)


class Optimistic(torch.optim.Optimizer):
    """Keeps the last gradient without a copy, which a plain loop allows."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            before = self.state[parameter].get("before", 0)
            parameter -= self.param_groups[0]["lr"] * (2 * parameter.grad - before)
            self.state[parameter]["before"] = parameter.grad


class Odd(nn.Sequential):
    """Has an expanded buffer, a mask of -inf that is made late, and a cache as long as a batch."""

    def __init__(self):
        super().__init__(*mlp())
        self.register_buffer("grid", torch.arange(3.0).expand(2, -1))
        self.register_buffer("cache", torch.zeros(0), persistent=False)

    def forward(self, inputs):
        if not hasattr(self, "mask"):
            self.register_buffer("mask", torch.tensor([0, -torch.inf], device=inputs.device))
        if len(self.cache) < len(inputs):
            self.cache = torch.ones(len(inputs), 1, device=inputs.device)
        return super().forward(inputs) * self.cache[: len(inputs)] + self.mask.max() + self.grid[1]


class Centred(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        self.register_buffer("centre", torch.zeros(5, dtype=torch.float64))

    def forward(self, inputs):
        if self.training:
            totals = torch.cat([inputs.sum(0), inputs.new_tensor([len(inputs)])])
            if dist.is_initialized():
                dist.all_reduce(totals)
            self.centre = 0.9 * self.centre + 0.1 * totals[:5] / totals[5]
        return super().forward(inputs - self.centre)


class OwnCentre(Centred):
    def forward(self, inputs):
        if self.training:
            self.centre.lerp_(inputs.mean(0), 0.1)
        return nn.Sequential.forward(self, inputs - self.centre)


class Jittered(Dataset):
    """Keeps unseeded generators, as albumentations does."""

    def __init__(self):
        self.samples, self.generators = (
            parts.data(None)[0],
            [np.random.default_rng(), random.Random()],
        )

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, label = self.samples[index]
        return inputs + 0.1 * sum(each.random() for each in self.generators), label


class Batched(TensorDataset):
    def __getitems__(self, indices):
        return self[indices]


def rarely_ignored(path):
    inputs, labels = parts.points(402, dtype=torch.float64).tensors
    labels[[5, 200, 333]] = -100
    return list(zip(inputs, labels, strict=True)), TensorDataset(inputs[:9], labels[:9])


def unlabelled_first(path):
    train, val = parts.data(None)
    train.tensors[1][:8] = -100
    return train, val


def first_batch_of_class_0(path):
    train, val = parts.data(None)
    train.tensors[1][:16] = 0
    return train, val


def mixup(model, batch):
    inputs, targets = batch[0], F.one_hot(batch[1], 3).double()
    if model.training:
        share = torch.rand(())
        inputs, targets = (each.lerp(each.roll(1, 0), share.item()) for each in (inputs, targets))
    return model(inputs), targets


def with_dropout(info):
    return mlp(nn.Sequential(nn.Linear(5, 8), nn.Dropout()))


def unfreezing_step(model, batch):
    if (batch[0][:, 0] > 2).any() and model.training:
        model.requires_grad_(True)
    return F.cross_entropy(model(batch[0]), batch[1])


def phases():
    def optimizers(parameters, lr, model):
        return {
            "a": parts.sgd(model[0].parameters(), lr),
            "b": parts.sgd(model[2].parameters(), lr),
        }

    steps = {"a": parts.weighted_step, "b": lambda model, batch: model(batch[0]).square().mean()}
    return recipe(step=steps, optimizer=optimizers)


def two_views(model, batch):
    return model(torch.cat([batch[0], batch[0].flip(1)])), None


def simclr(outputs, _):
    one, other = outputs.chunk(2)
    return F.cross_entropy(one @ other.T, torch.arange(len(one), device=one.device))


def hardest(outputs, labels):
    each = F.cross_entropy(outputs, labels, reduction="none")
    return each.topk(min(len(each), 100)).values.mean()


def confident(outputs, labels):
    sure = outputs.softmax(1).amax(1) > 0.6
    return F.cross_entropy(outputs, labels) + (outputs[sure].var(1).mean() if sure.any() else 0)


class Tempered(nn.Sequential):
    temperature = 1.0

    def forward(self, inputs):
        return super().forward(inputs) / self.temperature


class Cools(ray_ddp.Callback):
    def before_step(self, run):
        if run.step == 1:
            run.model.temperature = 0.5


class Moco(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = mlp()
        self.key = copy.deepcopy(self.query).requires_grad_(False)

    def forward(self, inputs):
        for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
            key.data.lerp_(query.data, 0.5 * self.training)
        return self.query(inputs) + self.key(inputs)


class Wrapper(torch.optim.Optimizer):
    """As the usual SAM does, it leaves the inner optimizer's momentum out of its state."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.inner = parts.sgd(self.param_groups, lr)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


def many(path):
    return parts.points(600, dtype=torch.float64), None


def rare_class(path):
    inputs, labels = parts.points(400, dtype=torch.float64).tensors
    return TensorDataset(inputs, torch.zeros_like(labels).index_fill(0, torch.tensor([7]), 1)), None


def exact():
    return {
        "no-rate": (recipe(optimizer=NoRate), {}),
        "kept-gradient": (recipe(optimizer=Optimistic), {}),
        "odd-buffers": (recipe(model=lambda info: Odd()), {}),
        "collective": (recipe(model=lambda info: Centred()), {}),
        "own-buffers": (recipe(model=lambda info: OwnCentre()), {}),
        "getitems": (
            recipe(data=lambda path: (Batched(*parts.data(None)[0].tensors), None), collate=tuple),
            {},
        ),
        "rarely-ignored": (recipe(data=rarely_ignored, epochs=1), {}),
        "all-ignored-on-a-rank": (recipe(data=unlabelled_first, shuffle=False), {}),
        "nothing-in-a-mask": (
            recipe(data=first_batch_of_class_0, loss=parts.masked, shuffle=False),
            {},
        ),
        "two-views": (recipe(forward=two_views, loss=simclr), {"micro_batch_size": 4}),
        "hardest-of-many": (recipe(data=many, loss=hardest, batch_size=150, epochs=1), {}),
        "confident-later": (recipe(loss=confident, lr=0.3), {}),
        "rare-class-in-a-step": (
            recipe(data=rare_class, epochs=1, **parts.LOSSES["step without"]()),
            {},
        ),
        "attribute": (recipe(model=lambda info: Tempered(*mlp()), callbacks=[Cools()]), {}),
        "momentum-encoder": (recipe(model=lambda info: Moco()), {"micro_batch_size": 4}),
        "wrapped-optimizer": (
            recipe(optimizer=Wrapper, scheduler=parts.SCHEDULERS["sequential"]),
            {},
        ),
        "phases": (phases(), {"micro_batch_size": 3}),
    }


def cases():
    return exact() | {
        "noise": (recipe(optimizer=Langevin), {}),
        "own-generators": (recipe(data=lambda path: (Jittered(), None)), {}),
        "mixup": (recipe(forward=mixup), {}),
        "replayed-dropout": (recipe(model=with_dropout, loss=parts.dice), {"micro_batch_size": 4}),
        "gathered-mean": (
            recipe(model=with_dropout, whole_batch_loss=True),
            {"micro_batch_size": 4},
        ),
        "heavy-weights": (
            recipe(
                data=lambda path: (parts.points(51), None),
                model=lambda info: mlp().float(),
                step=lambda m, b: (F.cross_entropy(m(b[0]), b[1]), len(b[0]) * 1024**2, {}),
            ),
            {"sync": "fp16"},
        ),
    }
