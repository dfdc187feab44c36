import dataclasses
import signal

import pytest
import torch

import ray_ddp
from ray_ddp.launch import worker
from tests import runs, troubled
from tests.engine.test_exactness import assert_close, fit_each, normed
from tests.engine.workloads import awkward, plain_loop
from tests.processes import run_as_main, run_ranks, start_ranks, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def test_one_gpu_matches_a_plain_loop_on_the_cpu():
    ray_ddp.fit(awkward, launcher="inline", use_gpu=True, micro_batch_size=5, name="run")
    assert_close("run", plain_loop(awkward))


@pytest.mark.parametrize(
    "settings", [{}, {"precision": "bf16"}, {"precision": "fp16"}, {"compile": True}]
)
def test_digits_learns_from_resident_data(settings):
    assert ray_ddp.fit("digits", launcher="inline", use_gpu=True, **settings).val_accuracy > 0.96


def test_a_deterministic_run_resumes_bit_for_bit():
    flags = ["--launcher", "inline", "--use-gpu", "--deterministic", "--loader-workers", 1]
    train(*troubled.flags("whole", *flags)).wait()
    train(*troubled.flags("parts", *flags, "--max-steps", 13)).wait()
    train(*troubled.flags("parts", *flags)).wait()
    runs.assert_same_bits("whole", "parts")


@two_gpus
def test_each_strategy_over_nccl():
    cases = {
        sync: {"sync": sync, "use_gpu": True} for sync in ("ddp", "all-reduce", "gather-scatter")
    }
    run_ranks(2, "awkward", cases, target=fit_each)
    for name in cases:
        assert_close(name, plain_loop(awkward))


@two_gpus
def test_sync_batchnorm_matches_one_whole_batch():
    case = {"use_gpu": True, "sync_batchnorm": True, "batch_size": 17}
    run_ranks(2, "normed", {"run": case}, target=fit_each)
    assert_close("run", plain_loop(dataclasses.replace(normed, batch_size=17)))


def test_a_reproducible_run_that_fails_within_a_step_ends_in_the_same_bits():
    flags = ["--launcher", "inline", "--use-gpu", "--reproducible"]
    train(*troubled.flags("whole", *flags)).wait()
    troubled.order("bug-0-13")
    assert "step, 13, is saved" in train(*troubled.flags("parts", *flags)).wait(1)
    train(*troubled.flags("parts", *flags)).wait()
    runs.assert_same_run("whole", "parts")


def on_the_first_gpu(*flags):
    own_gpu = worker._gpu
    worker._gpu = lambda config, env, position, sharing: own_gpu(config, env, 0, 1)
    run_as_main("ray_ddp.train", *flags, "--use-gpu", "--backend", "gloo")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_ranks_that_share_a_gpu_die_change_in_number_and_end_in_the_same_bits(precision):
    more = ["--recipe", f"{troubled.FILE}:exposed", "--reproducible", "--clip-grad-norm", 1]
    more += ["--precision", precision, "--log-every", 3]
    run_ranks(1, *troubled.flags("whole", *more), target=on_the_first_gpu)
    for workers, place, dead, step in [(3, "forward", 0, 7), (4, "backward", 2, 14)]:
        troubled.order(f"{place}-{dead}-{step}")
        ranks = start_ranks(workers, *troubled.flags("run", *more), target=on_the_first_gpu)
        ranks.pop(dead).wait(-signal.SIGKILL)
        assert f"step, {step}, is saved" in "".join(rank.wait(1) for rank in ranks)
    run_ranks(2, *troubled.flags("run", *more), target=on_the_first_gpu)
    runs.assert_same_run("run", "whole")
