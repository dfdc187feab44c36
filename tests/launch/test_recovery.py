"""Ranks that are replaced while Ray's workers go on."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests import runs, troubled
from tests.processes import is_gone, map_tree, run_ranks, train, wait_for

pytestmark = pytest.mark.ray

# Loaded twice in one process, it would draw other constants, patch twice, or raise.
RECIPE = """
import dataclasses, os, pathlib, numpy as np, torch, troubled

generator = np.random.default_rng(0)
if pathlib.Path("patches").exists():
    relu = torch.nn.ReLU.forward
    torch.nn.ReLU.forward = lambda layer, inputs: 0.9 * relu(layer, inputs)
if pathlib.Path("once").exists():
    torch.set_num_interop_threads(1)

def model(info, width):
    network, factor = troubled.model(info, width), 1 + generator.random()
    network.register_forward_hook(lambda layer, inputs, outputs: factor * outputs)
    return network

recipe = dataclasses.replace(troubled.recipe, model=model)
"""


@pytest.mark.parametrize("switch", ["none", "patches", "once"])
def test_a_survivor_keeps_its_process_unless_that_is_no_longer_as_new(switch, ray_address):
    Path("troubled.py").write_text(Path(troubled.FILE).read_text())
    Path("recipe.py").write_text(RECIPE)
    Path(switch).touch()
    flags = ["--recipe", "recipe.py", "--cpus-per-worker", 1, "--max-failures", 1]
    run_ranks(2, *troubled.flags("whole", *flags))
    troubled.order("steps", "kill-1-14")
    flags += ["--address", ray_address, "--num-workers", 2]
    assert "resuming at step 14 with 2 workers\n" in train(*troubled.flags("run", *flags)).wait()
    assert len({each.pid for each in troubled.steps_begun()}) == (1 if switch == "none" else 2)
    runs.assert_same_run("run", "whole")


def test_a_killed_fork_server_and_a_killed_worker_of_rays_are_replaced(ray_address):
    run_ranks(2, *troubled.flags("whole", "--cpus-per-worker", 1))
    troubled.order("steps", "hang-0-5", "hang-0-15")
    driver = train(*troubled.flags("run", "--address", ray_address, "--num-workers", 2))
    for generations in (1, 2):
        driver.wait_for(Path("orders/hanging").exists)
        Path("orders/hanging").unlink()
        rank = psutil.Process(int(troubled.steps_begun()[-1].pid))
        rank.parents()[generations - 1].send_signal(signal.SIGKILL)
        wait_for(lambda rank=rank: is_gone(rank))
    assert "Ray's worker 0 ended" in driver.wait() and "(raylet)" not in driver.output
    assert "A worker died" in Path("runs/run/ray.log").read_text()
    runs.assert_same_run("run", "whole")
    left = map_tree(psutil.Process.cmdline, int(os.environ["TEST_RAY_PID"]))
    assert not [words for words in left.values() if "fork_server" in " ".join(words)]


HUNGRY = """
import dataclasses, torch, troubled

def allocate(gradient):
    if len(gradient) > 4:
        raise torch.OutOfMemoryError("CUDA out of memory.")

def watch(layer, inputs, outputs):
    if outputs.requires_grad:
        outputs.register_hook(allocate)

def model(info, width):
    network = troubled.model(info, width)
    network = torch.nn.Sequential(*(each for each in network if "Norm" not in repr(each)))
    network[-2].register_forward_hook(watch)
    return network

recipe = dataclasses.replace(troubled.recipe, model=model)
"""


def test_ray_launches_again_with_a_micro_batch_that_fits():
    Path("troubled.py").write_text(Path(troubled.FILE).read_text())
    Path("recipe.py").write_text(HUNGRY)
    flags = ["--recipe", "recipe.py", "--cpus-per-worker", 1, "--micro-batch-size"]
    run_ranks(2, *troubled.flags("whole", *flags, 4))
    shown = train(*troubled.flags("run", *flags, 8, "--num-workers", 2)).wait()
    assert "goes on with --micro-batch-size 4" in shown
    runs.assert_same_run("run", "whole")
