"""Both --shard modes on two GPUs, against a plain loop on the CPU."""

import pytest
import torch

import ray_ddp
from tests import runs
from tests.engine.plain import Plain
from tests.engine.test_sharding import large
from tests.gpu import machine

pytestmark = [pytest.mark.gpu, machine.two_gpus]


def each_mode_in_turn():
    if not machine.IS_REAL:
        from tests.gpu.stand_in import allow_fsdp

        allow_fsdp()
    for mode, last in (("full", 2), ("optimizer", 4), ("full", None)):
        settings = {"shard": mode, "max_steps": last, "micro_batch_size": 6, "clip_grad_norm": 0.5}
        ray_ddp.fit(large(), name="run", use_gpu=True, **settings)


def test_a_run_in_both_modes_is_the_plain_loops():
    machine.run_ranks(2, each_mode_in_turn)
    torch.testing.assert_close(runs.weights("run"), Plain(large(), 0.5).fit().model.state_dict())
