"""A large table's gradient adds up in place, and is a plain loop's."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ray_ddp import Recipe
from ray_ddp.parallel import embeddings
from tests.engine.groups import train_on_two_workers
from tests.engine.plain import Plain


class Words(nn.Module):
    def __init__(self, use="once", **settings):
        super().__init__()
        self.use, self.words = use, nn.Embedding(9, 4, **settings).double()
        self.head = nn.Linear(4, 9).double()
        if use == "tied":
            self.head.weight = self.words.weight
        if use == "hooked":
            self.words.weight.register_hook(doubled)

    def forward(self, tokens):
        if self.use == "checkpointed":
            return self.head(checkpoint(self.words, tokens, use_reentrant=False).mean(1))
        features = self.words(tokens).mean(1)
        return self.head(features * self.words(tokens[:, 0]) if self.use == "twice" else features)


def doubled(gradient):
    return 2 * gradient


def sentences(count):
    tokens = torch.randint(9, (count, 5), generator=torch.Generator().manual_seed(count))
    return torch.utils.data.TensorDataset(tokens, tokens[:, 1])


MODELS = {
    **{use: {"use": use} for use in ("once", "twice", "tied", "hooked", "checkpointed")},
    "padded": {"padding_idx": 2},
    "sparse": {"sparse": True},
}
base = Recipe(data=lambda path: (sentences(35), None), model=Words, batch_size=16, epochs=2, lr=0.3)
RUNS = {
    "twice": {},
    "padded": {"sync": "ddp"},
    "tied": {"sync": "ddp"},
    "once": {"reproducible": True},
    "checkpointed": {"shard": "optimizer"},
}


def recipe_of(name):
    return dataclasses.replace(base, model=lambda info: Words(**MODELS[name]))


def cases():
    embeddings.LEAST_BYTES = 0
    return {name: (recipe_of(name), {"micro_batch_size": 3} | RUNS[name]) for name in RUNS}


@pytest.mark.parametrize("name", [*MODELS, "by frequency"])
def test_two_passes_give_autograds_gradient(name):
    model = Words(**MODELS.get(name, {"scale_grad_by_freq": True}))
    tokens, table = sentences(8).tensors[0], model.words.weight
    for part in tokens.chunk(2):
        model(part).square().sum().backward()
    right, table.grad = table.grad, None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for part in tokens.chunk(2):
            with embeddings.adding_rows(
                loss := model(part).square().sum(), {table}, torch.zeros_like
            ):
                loss.backward()
    torch.testing.assert_close(table.grad, right)
    made_a_table = any(event.name == "aten::embedding_backward" for event in profile.events())
    assert made_a_table == (name not in ("once", "twice", "tied", "padded"))


def test_two_workers_give_a_plain_loops_weights_with_each_kind_of_sum(tmp_path):
    trained = train_on_two_workers(tmp_path, cases)
    for name in RUNS:
        trained.assert_gives(name, Plain(recipe_of(name)).fit().model)
