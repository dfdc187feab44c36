"""`per_sample` in a recipe's step."""

import os

import pytest
import torch

import ray_ddp
from tests import runs
from tests.engine import parts
from tests.engine.plain import Plain
from tests.processes import run_ranks


@ray_ddp.per_sample
def log_probabilities(model, inputs, labels):
    if "RANK" in os.environ and not torch.utils._python_dispatch.is_in_torch_dispatch_mode():
        with open(f"rows-{os.environ['RANK']}", "a") as file:
            print(
                len(inputs) * (torch.is_grad_enabled() and os.path.exists("runs/run/config.json")),
                file=file,
            )
    return model(inputs).log_softmax(1).gather(1, labels[:, None])[:, 0]


def advantage_weighted(model, batch):
    rewards = torch.tensor(
        ray_ddp.per_sample(lambda rows: [row[0] for row in rows])(batch[0].tolist())
    )
    return -((rewards - rewards.mean()) / rewards.std() * log_probabilities(model, *batch)).mean()


def recipe():
    return parts.recipe(step=advantage_weighted, drop_last=True)


def fit(settings):
    ray_ddp.fit(recipe(), name="run", **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"micro_batch_size": 3}, marks=pytest.mark.slow),
        pytest.param({"micro_batch_size": 16}, marks=pytest.mark.slow),
        pytest.param({"reproducible": True}, marks=pytest.mark.slow),
        pytest.param({"shard": "full"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_coupled_step_shares_its_declared_calls(settings):
    run_ranks(2, settings, target=fit)
    last = ray_ddp.load_model(runs.folder("run"), "last", recipe())
    torch.testing.assert_close(last.state_dict(), Plain(recipe()).fit().model.state_dict())
    if not settings:
        with open("rows-1") as file:
            assert set(map(int, file)) - {0} == {8}
