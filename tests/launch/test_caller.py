"""`fit` and `load_model` leave the process that calls them as they found it."""

import dataclasses
import gc
import logging
import os
import random
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ray_ddp
from tests import runs, troubled
from tests.engine.test_exactness import assert_close
from tests.engine.workloads import awkward, plain_loop
from tests.processes import Process, run_ranks, train, wait_for


def process_state():
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": repr(np.random.get_state()[1].tolist()),
        "random": random.getstate(),
        "descriptors": [os.readlink(f"/proc/self/fd/{number}") for number in range(3)],
        "streams": (sys.stdout, sys.stderr, warnings.showwarning),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "threads": torch.get_num_threads(),
        "group": dist.is_initialized(),
        "variables": {k: v for k, v in os.environ.items() if k.startswith(("RAY", "GLOO", "NCCL"))}
        | {"RAY_CLIENT_MODE": os.environ.get("RAY_CLIENT_MODE", "0")},  # Ray writes its default
    }


def assert_state_is(before):
    now = process_state()
    assert now == before, {key: str(now[key])[:500] for key in now if now[key] != before[key]}


def test_the_first_use_of_a_name_draws_no_random_number():
    script = (
        "import random, ray_ddp as r; random.seed(0); r.fit, r.load_run; print(random.random())"
    )
    assert (
        float(subprocess.check_output([sys.executable, "-c", script])) == random.Random(0).random()
    )


def fit_and_load(settings):
    before = process_state()
    result = ray_ddp.fit(troubled.FILE, max_steps=2, cpus_per_worker=1, **settings)
    assert_state_is(before)
    ray_ddp.load_model(result)
    assert_state_is(before)
    with pytest.raises(ray_ddp.Diverged) as caught:
        ray_ddp.fit(awkward, lr=1e30, cpus_per_worker=1, **settings)
    assert_state_is(before)
    assert "Resume" not in str(caught.value)


def test_inline():
    Process(fit_and_load, {"launcher": "inline"}).wait()
    assert len(list(Path("runs").iterdir())) == 2


def test_as_one_of_two_ranks():
    assert run_ranks(2, {}, target=fit_and_load).count("Finished 2 steps") == 1


@pytest.mark.ray
def test_on_ray(ray_address):
    assert "Finished 2 steps" in Process(fit_and_load, {"address": ray_address}).wait()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_caller_that_has_turned_gradients_off_still_trains(mode):
    with mode():
        ray_ddp.fit(awkward, launcher="inline", name="run")
        assert not torch.is_grad_enabled()
    assert_close("run", plain_loop(awkward))


def test_runs_on_two_threads_do_not_share_random_numbers():
    def fit(name):
        return ray_ddp.fit(troubled.recipe, launcher="inline", name=name)

    fit("alone")
    with ThreadPoolExecutor(2) as pool:
        for result in list(pool.map(fit, ["first", "second"])):
            runs.assert_same_bits(result.name, "alone")


def test_notes_go_through_the_logger(caplog):
    settings = {"launcher": "inline", "name": "run", "schedule": "cosine"}
    ray_ddp.fit(awkward, epochs=1, **settings)
    logging.getLogger("ray_ddp").addHandler(caplog.handler)
    try:
        ray_ddp.fit(awkward, epochs=2, **settings)
    finally:
        logging.getLogger("ray_ddp").removeHandler(caplog.handler)
    assert "the schedule now spans 8 steps" in caplog.text


def fail_then_fit():
    with pytest.raises(ray_ddp.TrainingError, match="a bug of the user's"):
        ray_ddp.fit(troubled.FILE, data="orders", sync="ddp")
    ray_ddp.fit(awkward, sync="ddp", name="run")


def test_every_rank_can_catch_one_ranks_error_and_go_on():
    troubled.order("bug-1-3")
    run_ranks(2, target=fail_then_fit)
    assert_close("run", plain_loop(awkward))


def descriptors_in_use():
    gc.collect()
    return psutil.Process().num_fds()


def fit_three_times():
    descriptors = []
    for _ in range(3):
        ray_ddp.fit(awkward, sync="ddp", max_steps=1)
        descriptors.append(descriptors_in_use())
        assert not any(type(each) is DistributedDataParallel for each in gc.get_objects())
    # The listening thread holds the process group for a moment after fit has returned.
    wait_for(lambda: descriptors_in_use() <= descriptors[0], 10)


def test_a_fit_keeps_neither_its_model_nor_its_sockets():
    run_ranks(2, target=fit_three_times)


def fit_inside_a_group():
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        ray_ddp.fit(awkward, launcher="inline", name="alone")
    ray_ddp.fit(awkward, name="together")
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 2


def test_the_callers_process_group_is_neither_adopted_inline_nor_destroyed():
    run_ranks(2, target=fit_inside_a_group)
    for name, workers in (("alone", 1), ("together", 2)):
        assert runs.summary(name)["workers"] == workers
        assert_close(name, plain_loop(awkward))


smoothed = dataclasses.replace(
    awkward,
    loss=lambda outputs, targets, smoothing: torch.nn.functional.cross_entropy(
        outputs, targets, label_smoothing=float(smoothing or 0)
    ),
    options={"smoothing": None},
)


def test_an_option_without_a_default_resumes_between_the_command_and_fit():
    recipe, settings = f"{__name__}:smoothed", {"launcher": "inline", "name": "run"}
    flags = ["--launcher", "inline", "--name", "run", "--max-steps", 3]
    train("--recipe", recipe, *flags, "--smoothing", "1e-1").wait()
    with pytest.raises(ray_ddp.InputError, match=r"--smoothing: was '1e-1', now 0\.2"):
        ray_ddp.fit(recipe, smoothing=0.2, **settings)
    ray_ddp.fit(recipe, smoothing=0.1, **settings)
    loss = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    assert_close("run", plain_loop(dataclasses.replace(awkward, loss=loss)))
