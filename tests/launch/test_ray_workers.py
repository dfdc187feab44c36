"""What it is like inside a Ray worker, and what Ray Train leaves behind."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

import ray_ddp
from ray_ddp.launch.machine import usable_cores
from tests import runs, troubled
from tests.processes import Process, map_tree, run_ranks, train, wait_for

pytestmark = pytest.mark.ray
HOST = os.uname().nodename

SCRIPT = """
import warnings, ray_ddp
with warnings.catch_warnings(action="ignore"):
    import parts
warnings.filterwarnings("ignore", "not wanted")
data = lambda path: ray_ddp.read_digits(*[ray_ddp.Normalize([0.3], [0.4])] * 2)
ray_ddp.fit(ray_ddp.Recipe(data, parts.model), num_workers=2, max_steps=2)
"""
PARTS = """
import json, logging, os, psutil, sys, warnings
from torch import nn

class Careful(UserWarning): pass
warnings.warn("at import", Careful)
names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
seen = {"argv": sys.argv[1:], **{name: os.environ.get(name) for name in names}}

def model(info):
    policies = [os.sched_getscheduler(each) for each in (0, psutil.Process().parents()[1].pid)]
    with open(f"rank-{seen['RANK']}.json", "w") as file:
        json.dump(seen | {"own and Ray's policy": policies}, file)
    warnings.warn("in the model")
    warnings.warn("not wanted")
    logging.warning("logged")
    print("a", "b", sep="-", end="")
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
"""


def test_a_worker_is_like_the_users_own_process(ray_address):
    Path("main.py").write_text(SCRIPT)
    Path("parts.py").write_text(PARTS)
    output = Process(Path("main.py").absolute(), "--mine", 3, RAY_ADDRESS=ray_address).wait()
    for rank in "01":
        assert json.loads(Path(f"rank-{rank}.json").read_text()) == {
            "argv": ["--mine", "3"],
            "own and Ray's policy": [os.SCHED_OTHER, os.SCHED_BATCH],
            **dict.fromkeys(("RANK", "LOCAL_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2"),
        }
    assert output.count("Careful: at import") == output.count("UserWarning: in the model") == 1
    assert "not wanted" not in output
    assert {"a-b", "[rank 1] a-b", "[rank 1] WARNING:root:logged"} <= set(output.splitlines())


IN_FLOAT64 = """
import logging, os, torch, ray_ddp
from torch import nn

class Thirds(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([index / 3]), torch.tensor([float(os.environ["TARGET"])])

def model(info=None):
    logging.info("building")
    logging.getLogger("noisy").warning("hushed")
    assert torch.is_deterministic_algorithms_warn_only_enabled()
    assert torch.get_float32_matmul_precision() == "high"
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer

if __name__ == "__main__":
    sgd = lambda parameters, lr: torch.optim.SGD(parameters, lr)
    recipe = ray_ddp.Recipe(lambda path: (Thirds(), None), model, optimizer=sgd, loss=nn.MSELoss())
    with ray_ddp.local_cluster():
        os.environ["TARGET"] = "0.7"
        logging.basicConfig(level=logging.INFO)
        logging.getLogger("noisy").setLevel(logging.ERROR)
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("high")
        torch.use_deterministic_algorithms(True, warn_only=True)
        ray_ddp.fit(recipe, name="run", epochs=1, batch_size=4, lr=0.1, loader_workers=1)
"""


def test_what_the_script_has_set_holds_in_workers_and_their_loaders():
    Path("main.py").write_text(IN_FLOAT64)
    output = Process(Path("main.py").absolute()).wait()
    gradient = sum(2 * (x / 3 - 0.7) * x / 3 for x in range(4)) / 4
    weight = torch.load("runs/run/model.pt")["weight"]
    assert weight.item() == pytest.approx(1 - 0.1 * gradient, abs=1e-14)
    assert "INFO:root:building" in output
    assert "hushed" not in output


def test_a_crash_is_reported_with_its_signal_and_last_words(ray_address):
    troubled.order("segfault-1-5", "term-1-12", "abort-0-15")
    flags = ["--address", ray_address, "--num-workers", 2, "--max-failures", 2]
    first, second = train(*troubled.flags("run", *flags)).wait(1).split("resuming at step 5")
    assert f"(rank 1 on host {HOST}) was killed by SIGSEGV" in first
    assert "last words" in first
    assert "troubled.py" in first
    assert "(raylet)" not in first + second
    assert f"(rank 1 on host {HOST}) was killed by SIGTERM" in second
    assert f"error: rank 0 on host {HOST} was lost" in second
    assert "was killed by SIGABRT" in second


def test_a_lost_controller_is_replaced(ray_address):
    run_ranks(1, *troubled.flags("whole", "--cpus-per-worker", 2))
    troubled.order("hang-0-15")
    driver = train(*troubled.flags("run", "--address", ray_address, "--cpus-per-worker", 2))
    driver.wait_for(Path("orders/hanging").exists)
    driver.wait_for(lambda: 10 in runs.checkpoints("run"))  # it is written in the background
    commands = map_tree(psutil.Process.cmdline, int(os.environ["TEST_RAY_PID"]))
    (controller,) = (p for p, words in commands.items() if "TrainController" in " ".join(words))
    controller.kill()
    assert "resuming at step 10 with 1 worker" in driver.wait()
    runs.assert_same_bits("run", "whole")


def groups_in_use():
    import ray

    return [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]


def give_up_then_kill_a_trial(address):
    import ray

    ray.init(address, log_to_driver=False)
    too_many = {"num_workers": usable_cores() + 1, "start_timeout": 2}
    with pytest.raises(ray_ddp.InputError, match="workers needed"):
        ray_ddp.fit("digits", **too_many)
    assert groups_in_use() == []

    troubled.order("hang-0-5")
    settings = {"data": os.path.abspath("orders"), "storage_path": os.path.abspath("runs")}
    recipe = troubled.FILE

    @ray.remote(num_cpus=0)
    class Trial:
        def pid(self):
            return os.getpid()

        def fit(self):
            ray_ddp.fit(recipe, **settings)

    trial = Trial.remote()
    pid = ray.get(trial.pid.remote())
    trial.fit.remote()
    wait_for(Path("orders/hanging").exists)
    assert len(groups_in_use()) == 1
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not groups_in_use(), 60)
    print("all given back")


def test_a_job_that_lives_on_keeps_no_resources(ray_address):
    assert "all given back" in Process(give_up_then_kill_a_trial, ray_address).wait()
