"""Both --shard modes on two ranks, against a plain loop on the CPU."""

import dataclasses
import os
import signal

import pytest
import torch
from torch import nn

import ray_ddp
from ray_ddp.parallel.sharding.fsdp import HAS_FSDP
from tests import runs
from tests.engine.plain import Plain
from tests.engine.workloads import awkward, points
from tests.gpu import machine
from tests.processes import wait_for

pytestmark = pytest.mark.gpu
needs_fsdp = pytest.mark.skipif(not HAS_FSDP, reason="--shard full needs torch 2.14")


def wide_layers(_info):
    """Their weights are large enough to go through files, and one of them is frozen."""
    wide = nn.Linear(400, 401), nn.Tanh(), nn.Linear(401, 400).requires_grad_(False)
    return nn.Sequential(nn.Linear(5, 400), *wide, nn.Linear(400, 3)).double()


class Dies(ray_ddp.Callback):
    def before_step(self, run):
        if run.rank == 1 and str(run.step) == os.environ.get("DIES_AT"):
            wait_for(lambda: runs.checkpoints("run"))  # which is written in the background
            os.kill(os.getpid(), signal.SIGKILL)


large = dataclasses.replace(
    awkward,
    data=lambda path: (points(51, dtype=torch.float64), None),
    model=wide_layers,
    optimizer=lambda parameters, lr: torch.optim.AdamW(parameters, lr),
    lr=1e-3,
    ema=0.8,
)


def fit_in_turn(*launches):
    if not machine.IS_REAL:
        from tests.gpu.stand_in import allow_fsdp

        allow_fsdp()
    recipe = dataclasses.replace(large, callbacks=[Dies()])
    for mode, last in launches:
        settings = {"shard": mode, "max_steps": last, "micro_batch_size": 6, "clip_grad_norm": 0.5}
        ray_ddp.fit(recipe, name="run", use_gpu=True, **settings)


@pytest.mark.parametrize("mode", ["optimizer", pytest.param("full", marks=needs_fsdp)])
def test_a_run_that_loses_a_rank_and_changes_its_mode_is_the_plain_loops(mode):
    survivor, killed = machine.start_ranks(2, fit_in_turn, (mode, None), DIES_AT=5)
    killed.wait(-signal.SIGKILL)
    assert f"rank 1 on host {os.uname().nodename} was lost" in survivor.wait(1)
    other = "none" if mode == "optimizer" else "optimizer"
    assert "Resuming at step 4 " in machine.run_ranks(2, fit_in_turn, (other, 6), (mode, None))
    torch.testing.assert_close(runs.weights("run"), Plain(large, 0.5).fit().model.state_dict())
