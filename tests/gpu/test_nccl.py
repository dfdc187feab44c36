"""Stops and failures of two ranks under NCCL, for which the stand-in has gloo."""

import dataclasses
import math
import os
import signal
import threading
import types

import pytest
import torch
import torch.distributed as dist

import ray_ddp
from ray_ddp.engine import sum_wait
from tests import runs, troubled
from tests.engine.test_exactness import assert_close
from tests.engine.workloads import awkward, plain_loop
from tests.gpu import machine
from tests.processes import run_as_main

pytestmark = pytest.mark.gpu
TRAIN = "ray_ddp.train"
VARIABLES = {
    "NCCL_RUNTIME_CONNECT": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "20",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
}


def train_waiting_for(seconds, *flags):
    """The wait for each sum may cost that long, whatever the machine's speed."""
    sum_wait.FREE_SECONDS = seconds
    run_as_main(TRAIN, *flags)


def test_a_stop_between_logging_steps_and_killed_ranks_change_no_bit():
    flags = ["--use-gpu", "--deterministic", "--log-every", 1000, "--eval-every", 1000]
    flags += ["--recipe", f"{troubled.FILE}:exposed"]
    machine.run_ranks(2, TRAIN, *troubled.flags("whole", *flags))
    parts = troubled.flags("parts", *flags)
    troubled.order("stop-1-3", "slow")
    shown = machine.run_ranks(2, train_waiting_for, -1, *parts, expected=143)
    stopped = runs.summary("parts")["steps"]
    assert 3 < stopped < 18, shown
    os.unlink("orders/slow")

    for seconds, place, dead, step, saved in [
        (-1, "kill", 1, 20, stopped),  # where the wait costs too much
        (math.inf, "backward", 1, 22, 22),
        (math.inf, "update", 0, 25, 26),
    ]:
        troubled.order(f"{place}-{dead}-{step}")
        ranks = machine.start_ranks(2, train_waiting_for, seconds, *parts)
        ranks.pop(dead).wait(-signal.SIGKILL)
        shown = ranks[0].wait(1)
        assert "was lost" in shown and (f"step, {saved}, is saved" in shown) == (seconds > 0)
        assert runs.checkpoints("parts")[-1] == saved
    machine.run_ranks(2, TRAIN, *parts)
    runs.assert_same_run("whole", "parts")


def lose_rank_1_as_nccl_would(*flags):
    """A sum without the dead rank raises nothing, and ends with wrong values at the abort."""
    all_reduce, aborted = dist.all_reduce, threading.Event()

    def until_aborted(tensor, *rest, async_op=False, **options):
        try:
            all_reduce(tensor, *rest, **options)
        except RuntimeError:
            aborted.wait()
            tensor.fill_(1)
        return types.SimpleNamespace(wait=lambda: None)

    dist.all_reduce, dist.ProcessGroup.abort = until_aborted, lambda group: aborted.set()
    train_waiting_for(math.inf, *flags)


@machine.stand_in_only
def test_a_sum_that_an_abort_has_ended_never_reaches_the_weights():
    flags = ["--use-gpu", "--deterministic", "--micro-batch-size", 6]
    machine.run_ranks(2, TRAIN, *troubled.flags("whole", *flags))
    troubled.order("kill-1-14")
    survivor, _ = machine.start_ranks(2, lose_rank_1_as_nccl_would, *troubled.flags("run", *flags))
    assert "step, 14, is saved" in survivor.wait(1)
    machine.run_ranks(2, TRAIN, *troubled.flags("run", *flags))
    runs.assert_same_run("whole", "run")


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
