"""Small recipes, and the plain PyTorch loop that the engine is checked against."""

import dataclasses

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DistributedSampler, TensorDataset

from ray_ddp import Recipe


def points(count, seed=0, dtype=torch.float32):
    inputs = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


class Awkward(nn.Module):
    """Has a frozen layer, one that is never used, and one that only some samples use."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(5, 8).requires_grad_(False)
        self.hidden, self.rare, self.never = (nn.Linear(8, 8) for _ in range(3))
        self.output = nn.Linear(8, 3)

    def forward(self, inputs):
        features = self.hidden(self.frozen(inputs)).tanh()
        if (chosen := inputs[:, 0] > 1.5).any():
            features = features + chosen[:, None] * self.rare(features)
        return self.output(features)


def sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr, momentum=0.9, weight_decay=0.01)


# The last batch of an epoch has 3 samples: too few for every rank.
awkward = Recipe(
    data=lambda path: (points(51), points(2, seed=1)),
    model=lambda info: Awkward(),
    optimizer=sgd,
    epochs=2,
    batch_size=16,
    lr=0.1,
)


def token_step(model, batch):
    real = batch["next"] >= 0
    return cross_entropy(model(batch["tokens"])[real], batch["next"][real]), real.sum(), {}


def sentences(count):
    generator = torch.Generator().manual_seed(0)
    found = []
    for _ in range(count):
        tokens = torch.randint(7, (6,), generator=generator)
        length = torch.randint(4, (), generator=generator) ** 2  # some have no target at all
        found.append({"tokens": tokens, "next": tokens.roll(1).where(torch.arange(6) < length, -1)})
    return found


def tied(_info):
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
    model[1].weight = model[0].weight
    return model


tokens = dataclasses.replace(
    awkward, data=lambda path: (sentences(50), None), model=tied, step=token_step
)


def plain_loop(recipe, clip=None, schedule=None):
    """One process, whole batches, and nothing of ray_ddp's."""
    dataset, _ = recipe.data(None)
    torch.manual_seed(0)
    model = recipe.model(None)
    optimizer = recipe.optimizer([p for p in model.parameters() if p.requires_grad], recipe.lr)
    scheduler = schedule and schedule(optimizer)
    sampler = DistributedSampler(dataset, num_replicas=1, rank=0)
    for epoch in range(recipe.epochs):
        sampler.set_epoch(epoch)
        for batch in torch.utils.data.DataLoader(dataset, recipe.batch_size, sampler=sampler):
            optimizer.zero_grad()
            if recipe.step:
                recipe.step(model, batch)[0].backward()
            else:
                (recipe.loss or cross_entropy)(model(batch[0]), batch[1]).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            if scheduler:
                scheduler.step()
    return model
