"""Under autocast, --shard full gathers half the bytes and changes no bit."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import ray_ddp
from ray_ddp.parallel.sharding import casts, collectives
from tests import runs
from tests.engine.workloads import points
from tests.processes import run_ranks

pytestmark = pytest.mark.slow
WIDTH = 256


class Block(nn.Module):
    def __init__(self, exact):
        super().__init__()
        self.norm, self.layer, self.exact = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), exact

    def forward(self, features):
        with torch.autocast(
            "cpu", torch.bfloat16, torch.is_autocast_enabled("cpu") and not self.exact
        ):
            return self.layer(self.norm(features.float())).tanh().float()


recipe = ray_ddp.Recipe(
    data=lambda path: (points(32), points(8)),
    model=lambda info: nn.Sequential(
        nn.Linear(5, WIDTH), Block(exact=False), Block(exact=True), nn.Linear(WIDTH, 3)
    ),
    batch_size=8,
    epochs=1,
    lr=0.1,
)


def train_both():
    gather, sent = collectives._all_gather, set()

    def noting(whole, *rest, **named):
        sent.add((name, str(whole.dtype), whole.numel() // WIDTH**2))
        return gather(whole, *rest, **named)

    collectives._all_gather = noting
    for name, share in ("rounded", casts.EXACT_SHARE), ("whole", 0):
        casts.EXACT_SHARE = share
        ray_ddp.fit(recipe, name=name, shard="full", precision="bf16")
    Path(f"sent-{os.environ['RANK']}").write_text(json.dumps(list(sent)))


def test_only_weights_that_autocast_would_round_are_gathered_rounded():
    run_ranks(2, target=train_both)
    sent = json.loads(Path("sent-0").read_text())
    assert sorted((name, kind) for name, kind, is_block in sent if is_block) == [
        ("rounded", "torch.bfloat16"),
        ("rounded", "torch.float32"),
        ("whole", "torch.float32"),
    ]
    runs.assert_same_bits("rounded", "whole")
    assert runs.summary("rounded")["val_loss"] == runs.summary("whole")["val_loss"]
