"""--reproducible on 1 to 4 workers, and BatchNorm's statistics without it."""

import contextlib
import functools
import operator
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy

import ray_ddp
from ray_ddp import InputError
from ray_ddp.data.sampler import Batching
from ray_ddp.parallel.local import UnixSocketGroup
from ray_ddp.parallel.reducers.tree import Node, push, tree_sum
from tests import runs, troubled
from tests.engine import parts
from tests.engine.plain import batches
from tests.processes import run_ranks


class Norms(nn.Module):
    """One layer runs twice, one keeps a plain average, one counts nothing and one is frozen."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 8), nn.Linear(8, 3)
        self.twice, self.average = nn.BatchNorm1d(8, momentum=0.3), nn.BatchNorm1d(8, momentum=None)
        self.instance = nn.InstanceNorm1d(2, track_running_stats=True)
        self.frozen = nn.BatchNorm1d(8).eval()

    def forward(self, inputs):
        hidden = self.average(self.twice(self.twice(self.first(inputs)).tanh()) + 1)
        return self.last(self.frozen(self.instance(hidden.view(-1, 2, 4)).flatten(1) + hidden))


class SecondLook(Norms):
    """Keeps a second pass out of the statistics, as code for SAM and mixup does."""

    def forward(self, inputs):
        self.twice.momentum = 0.3
        outputs = super().forward(inputs)
        self.twice.momentum = 0.0
        return outputs + super().forward(inputs + 1)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.unused = nn.EmbeddingBag(9, 3, sparse=True), nn.Linear(1, 1)

    def forward(self, inputs):
        return self.table((2 * inputs.abs()).long().clamp(max=8))


def cases():
    return {
        "images": (troubled.recipe, {"clip_grad_norm": 0.5, "ema": 0.9, "epochs": 2}),
        "five parts": (troubled.recipe, {"batch_size": 23, "micro_batch_size": 5, "width": 300}),
        "norms": (parts.recipe(model=lambda info: Norms().double()), {}),
        "momentum": (
            parts.recipe(model=lambda info: SecondLook().double()),
            {"micro_batch_size": 4},
        ),
        "sparse": (
            parts.recipe(model=lambda info: Sparse().double(), optimizer=torch.optim.SGD),
            {},
        ),
        "whole batch": (parts.recipe(loss=parts.Contrastive()), {}),
        "weights": (parts.recipe(loss=nn.CrossEntropyLoss(parts.WEIGHTS / 7)), {}),
        "closure": (parts.recipe(optimizer=lambda p, lr: torch.optim.LBFGS(p, lr, 3)), {}),
    }


QUICK = ("images", "norms")
OTHERS = tuple(name for name in cases() if name not in QUICK)


def train_all(workers, names):
    """Each case whole, and a run that moves on by two steps on each number of workers."""
    for name in names:
        recipe, settings = cases()[name]
        settings |= {"log_every": 2, "eval_every": 2}
        ray_ddp.fit(recipe, name=f"{name}-{workers}", reproducible=True, **settings)
        flag = {"reproducible": True} if workers == 1 else {}  # a resume keeps it
        stop = None if workers == 4 else 2 * workers
        ray_ddp.fit(recipe, name=f"{name}-moved", max_steps=stop, **settings, **flag)
    if "norms" in names:
        ray_ddp.fit(cases()["norms"][0], name=f"plain-{workers}", micro_batch_size=4)
    if "norms" in names and workers in (1, 4):
        ray_ddp.fit(parts.recipe(), name="began-alone", max_steps=workers)
        finer = {"micro_batch_size": 4} if workers > 1 else {}
        ray_ddp.fit(parts.recipe(), name="recut", max_steps=workers, **finer)
    if "five parts" in names and workers == 3:
        UnixSocketGroup.connect = lambda *_: None  # as between hosts
        recipe, settings = cases()["five parts"]
        ray_ddp.fit(recipe, name="gloo", reproducible=True, log_every=2, eval_every=2, **settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A function that gives the folder of a case's runs, which are trained on first use."""

    @functools.cache
    def train(names):
        with contextlib.chdir(folder := tmp_path_factory.mktemp("reproducible")):
            for workers in (1, 2, 3, 4):
                output = run_ranks(workers, workers, names, target=train_all)
                Path(f"{workers}.log").write_text(output)
        return folder / "runs"

    return lambda name: train(QUICK if name in QUICK else OTHERS)


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_any_number_of_workers_gives_the_same_bits(trained, name):
    for workers in (2, 3, 4, "moved"):
        runs.assert_same_run(trained(name) / f"{name}-{workers}", trained(name) / f"{name}-1")


@pytest.mark.slow
def test_gloo_sums_as_shared_memory_does(trained):
    runs.assert_same_run(trained("five parts") / "gloo", trained("five parts") / "five parts-1")


def plain_loop(recipe, micro_batch_size):
    train = recipe.data(None)[0]
    torch.manual_seed(0)
    model, steps = recipe.model(None), recipe.epochs * -(-len(train) // recipe.batch_size)
    optimizer = recipe.optimizer(model.parameters(), recipe.lr)
    for _, (inputs, labels) in zip(range(steps), batches(recipe, train), strict=False):
        optimizer.zero_grad()
        size, count = len(labels), min(-(-len(labels) // micro_batch_size), len(labels) // 2)
        for part in (slice(n * size // count, (n + 1) * size // count) for n in range(count)):
            (cross_entropy(model(inputs[part]), labels[part], reduction="sum") / size).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    "run",
    [
        *(f"plain-{n}" for n in (1, 2, 3, 4)),
        "norms-3",
        pytest.param("momentum-3", marks=pytest.mark.slow),
    ],
)
def test_norm_statistics_are_a_plain_loops(trained, run):
    name = "momentum" if "momentum" in run else "norms"
    recipe, folder = cases()[name][0], trained(name) / run
    expected = plain_loop(recipe, recipe.batch_size if run == "norms-3" else 4)
    torch.testing.assert_close(runs.weights(folder), expected, rtol=1e-8, atol=1e-9)


def test_idle_workers_are_named_with_the_fix(trained):
    output = (trained("norms").parent / "4.log").read_text()
    assert "1 micro-batch, so 3 of the 4 workers will sit idle. Add --micro-batch-size" in output
    assert output.count("will sit idle. Add") == 1  # and not for the run that took the advice
    assert runs.summary(trained("norms") / "recut")["steps"] == 4


def test_a_run_cannot_become_reproducible_or_sum_in_another_way():
    settings = {"launcher": "inline", "name": "run"}
    ray_ddp.fit(troubled.recipe, max_steps=1, **settings)
    with pytest.raises(InputError, match="--reproducible: was off, now on"):
        ray_ddp.fit(troubled.recipe, reproducible=True, **settings)
    with pytest.raises(InputError, match="Drop --sync"):
        ray_ddp.fit(troubled.recipe, reproducible=True, sync="ddp", launcher="inline")


@given(st.integers(1, 70), st.integers(1, 12))
def test_the_tree_is_the_same_whichever_ranks_hold_its_leaves(slots, ranks):
    def sum_on(ranks):
        cut, nodes = Batching(slots, slots, 1, consecutive=True), []
        for rank in range(ranks):
            stack = []
            for share in cut.shares(slots, rank, ranks):
                push(stack, Node(share.slot, 1, share.slot), lambda *pair: pair)
            nodes += stack
        return tree_sum(nodes, lambda *pair: pair)

    assert sum_on(ranks) == sum_on(1)
    assert tree_sum((Node(n, 1, [n]) for n in range(slots)), operator.add) == list(range(slots))
