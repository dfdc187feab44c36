"""One run through both modes of --shard. test_sharding.py has the rest, and is slow."""

from pathlib import Path

import torch

import ray_ddp
from tests import runs
from tests.engine import parts
from tests.engine import sharded_models as models
from tests.engine.plain import Plain
from tests.processes import run_ranks

large = parts.recipe(model=lambda info: models.Large(), optimizer=models.adamw, lr=1e-3)


def split_in_both_ways():
    for mode, last in (("full", 3), ("optimizer", 6)):
        ray_ddp.fit(large, name="run", shard=mode, max_steps=last, keep_checkpoints=9)


def test_a_sharded_run_that_ends_on_one_worker_is_the_plain_loops():
    run_ranks(2, target=split_in_both_ways)
    for step in (3, 6):
        assert len(list(Path(f"runs/run/checkpoints/step-{step:08}").glob("rank-*.pt"))) == 2
    ray_ddp.fit(large, name="run", launcher="inline")
    torch.testing.assert_close(runs.weights("run"), Plain(large).fit().model.state_dict())
