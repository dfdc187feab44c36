"""Stops and failures of two ranks under NCCL, for which the stand-in has gloo."""

import dataclasses
import os
import signal

import pytest
import torch
import torch.distributed as dist

import ray_ddp
from tests import runs, troubled
from tests.engine.test_exactness import assert_close
from tests.engine.workloads import awkward, plain_loop
from tests.gpu import machine

pytestmark = pytest.mark.gpu
TRAIN = "ray_ddp.train"
VARIABLES = {
    "NCCL_RUNTIME_CONNECT": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
}


def test_a_stop_between_logging_steps_and_a_killed_rank_change_no_bit():
    flags = ["--use-gpu", "--deterministic", "--log-every", 1000, "--eval-every", 1000]
    machine.run_ranks(2, TRAIN, *troubled.flags("whole", *flags))
    parts = troubled.flags("parts", *flags)
    troubled.order("stop-1-12", "slow")
    shown = machine.run_ranks(2, TRAIN, *parts, expected=143)
    stopped = runs.summary("parts")["steps"]
    assert 12 < stopped < 28, shown

    troubled.order("kill-1-28")
    survivor, killed = machine.start_ranks(2, TRAIN, *parts)
    killed.wait(-signal.SIGKILL)
    assert f"rank 1 on host {os.uname().nodename} was lost" in survivor.wait(1)
    assert f"Resuming at step {stopped} " in machine.run_ranks(2, TRAIN, *parts)
    runs.assert_same_run("whole", "parts")


class Fails(ray_ddp.Callback):
    def on_end(self, run):
        assert {name: os.environ[name] for name in VARIABLES} == VARIABLES
        raise KeyError("a bug of the user's")


def fail_and_fit_again():
    before, settings = dict(os.environ), {"use_gpu": True, "precision": "fp32"}
    with pytest.raises(ray_ddp.TrainingError, match="a bug of the user's"):
        ray_ddp.fit(dataclasses.replace(awkward, callbacks=[Fails()]), name="failed", **settings)
    assert not dist.is_initialized()
    assert [os.environ.get(name) for name in VARIABLES] == [before.get(name) for name in VARIABLES]
    ray_ddp.fit(awkward, name="run", **settings)


def test_ranks_that_pose_as_hosts_share_a_gpu_and_a_failed_fit_leaves_no_group():
    as_under_torchrun = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
    variables = machine.one_gpu() | machine.AS_HOSTS | as_under_torchrun
    assert "2 workers share 1 GPU" in machine.run_ranks(2, fail_and_fit_again, **variables)
    assert_close("run", plain_loop(awkward))


class IndexesWrongly(ray_ddp.Callback):
    def after_step(self, run):
        if run.rank == 1 and run.step == 6:
            torch.zeros(3, device=run.device)[torch.tensor([7], device=run.device)].item()


indexing_wrongly = dataclasses.replace(awkward, callbacks=[IndexesWrongly()])


@machine.real_only
def test_a_cuda_error_is_reported_as_the_recipes_and_not_as_a_lost_rank():
    ranks = machine.start_ranks(2, TRAIN, "--use-gpu", "--recipe", f"{__name__}:indexing_wrongly")
    shown = ranks[0].wait(1)
    assert "device-side assert" in shown and "Fix: a kernel met a value out of range" in shown
    assert "was lost" not in shown
