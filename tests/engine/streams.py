"""Streams with the habits that real ones have, and a plain loop over one."""

import dataclasses
import itertools
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from ray_ddp import Recipe
from tests.engine.plain import Plain
from tests.engine.workloads import points, sgd

BATCH = 8


def samples(count, seed=0):
    return list(zip(*points(count, seed, torch.float64).tensors, strict=True))


class Made(IterableDataset):
    """Each pass is `make(self)`."""

    def __init__(self, make):
        self.make, self.epoch, self.passes = make, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.passes += 1
        return iter(self.make(self))

    def __len__(self):
        return 5  # and it is never right


def listed(count, seed=0):
    return Made(lambda _: samples(count, seed))


def shuffled_by(key, count=27):
    return Made(lambda stream: random.Random(key(stream)).sample(samples(count), count))


def endless(_):
    torch.manual_seed(7)
    while True:
        inputs = torch.randn(5, dtype=torch.float64)
        yield inputs, inputs[:3].argmax()


def split_by_rank(_):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return samples(27)[rank::size][:: int(os.environ.get("WORLD_SIZE", 1))]


def split_in_data():
    own = samples(27)[int(os.environ.get("RANK", 0)) :: int(os.environ.get("WORLD_SIZE", 1))]
    return Made(lambda _: own)


def refilled(_):
    """Yields the rows of one tensor, which it fills again for each batch."""
    memory = torch.empty(BATCH, 5, dtype=torch.float64)
    for number, (inputs, label) in enumerate(samples(27)):
        yield memory[number % BATCH].copy_(inputs), label


def one_shot():
    iterator = iter(samples(27))
    return Made(lambda _: iterator)


def failing():
    def rows(_):
        for number, sample in enumerate(samples(150)):
            if number == 100 and not Path("mended").exists():
                raise ValueError("a bad row")
            yield sample

    return Made(rows)


class Stateful(IterableDataset):
    """Notes in the file `reads` each sample that it reads. With `forgets` it loses a buffer."""

    def __init__(self, count=150, forgets=False):
        self.samples, self.forgets, self.next = samples(count), forgets, 0

    def __iter__(self):
        while self.next < len(self.samples):
            self.next += 1
            with Path("reads").open("a") as file:
                print(self.next - 1, file=file)
            yield self.samples[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next + 3 * self.forgets}

    def load_state_dict(self, state):
        self.next = state["next"]


def network(_info=None):
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double()


def recipe_of(make, **fields):
    base = Recipe(lambda path: (make(), listed(11, 1)), network, sgd, epochs=2, batch_size=BATCH)
    return dataclasses.replace(base, **fields)


def batches(recipe, stream):
    for epoch in range(recipe.steps or recipe.epochs):
        getattr(stream, "set_epoch", int)(epoch)
        loader = DataLoader(stream, recipe.batch_size, collate_fn=list, drop_last=recipe.drop_last)
        lists = list(itertools.islice((batch for batch in loader), recipe.steps))
        if len(lists[-1]) == 1 < recipe.batch_size:
            lists[-2:] = [lists[-2] + lists[-1]]
        yield from map(recipe.collate or torch.utils.data.default_collate, lists)


def plain_loop(recipe, stream=None):
    """Returns a `Plain` that has taken the steps of a DataLoader over the stream."""
    plain = Plain(recipe)
    for batch in itertools.islice(batches(recipe, stream or plain.train), recipe.steps):
        plain.step(batch)
    if plain.val is not None:
        plain.scores = plain.evaluate([sample for sample in plain.val])  # noqa: C416
    return plain
