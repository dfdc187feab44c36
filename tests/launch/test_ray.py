"""Runs on a Ray cluster that the tests share."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from ray_ddp.launch.machine import usable_cores
from tests import ray_clusters, runs, troubled
from tests.processes import is_gone, run_ranks, train, wait_for

pytestmark = pytest.mark.ray
HOST = os.uname().nodename


@pytest.fixture
def on_ray(ray_address):
    def start(workers, *flags):
        resources = ["--address", ray_address, "--num-workers", workers, "--cpus-per-worker", 0.25]
        return train(*troubled.flags("run", *resources, *flags))

    return start


def test_killed_workers_and_a_killed_driver_end_in_the_same_bits(on_ray):
    run_ranks(2, *troubled.flags("whole", "--cpus-per-worker", 1, "--log-every", 1))
    troubled.order("kill-1-8", "killsave-0-17", "hang-0-25")
    flags = ["--checkpoint-every", 3, "--log-every", 1]
    driver = on_ray(2, *flags, "--loader-workers", 1)
    for rank in (1, 0):  # one wait for all three attempts is too short on a busy machine
        driver.wait_for(f"rank {rank} on host {HOST} was lost")
    driver.wait_for(Path("orders/hanging").exists)
    driver.signal_group(signal.SIGKILL)
    output = driver.wait(-9)
    assert f"rank 1 on host {HOST} was lost; resuming at step 8 with 2 workers\n" in output
    assert f"rank 0 on host {HOST} was lost; resuming at step " in output
    assert "newest checkpoint" not in output
    assert f"(rank 1 on host {HOST}) was killed by SIGKILL" in output
    assert "Traceback" not in output
    assert "Resuming at step 2" in on_ray(2, *flags).wait()
    runs.assert_same_run("run", "whole")
    runs.assert_one_value_a_step("run", range(1, 31))
    assert len(list(Path("runs/run/checkpoints").iterdir())) == len(runs.checkpoints("run"))


def test_frozen_and_stuck_workers_are_restarted_up_to_the_limit(on_ray):
    troubled.order("freeze-1-13", "hang-0-22")
    driver = on_ray(2, "--timeout", 4, "--max-failures", 1)
    frozen = Path("orders/frozen")
    driver.wait_for(lambda: frozen.exists() and frozen.read_text())
    worker = psutil.Process(int(frozen.read_text()))
    output = driver.wait(1)
    assert f"rank 1 on host {HOST} has not responded for" in output
    assert "resuming at step 13 with 2 workers" in output
    assert f"error: rank 0 on host {HOST} has been stuck" in output
    assert "more than --max-failures 1" in output
    wait_for(lambda: is_gone(worker), 20)


def test_a_bug_is_shown_once_and_not_retried(on_ray):
    troubled.order("bug-1-5")
    output = on_ray(2).wait(1)
    assert output.count("Traceback") == 1
    assert f"rank 1 on host {HOST} failed" in output
    assert "resuming" not in output
    assert "The last finished step, 5, is saved." in output


def test_more_workers_than_the_cluster_has(ray_address):
    workers = usable_cores() + 3
    output = train("--address", ray_address, "--num-workers", workers, "--start-timeout", 3).wait(2)
    assert "Waiting up to 3 s" in output
    assert f"{workers} workers needed, with 1 CPU each; {usable_cores()} available" in output


def test_growing_and_draining_lose_no_step(monkeypatch):
    address = ray_clusters.changing_cluster(monkeypatch)
    troubled.order("slow", "steps")
    flags = ["--epochs", 1000, "--batch-size", 4, "--max-failures", 0]
    driver = train(*troubled.flags("run", *flags, "--address", address, "--num-workers", "1:2"))
    driver.wait_for("Workers     1")
    Path("grow").touch()
    driver.wait_for("with 2 workers")
    Path("drain").touch()
    driver.wait_for("with 1 worker")
    driver.signal_group(signal.SIGTERM)
    output = driver.wait(143)
    assert "the cluster now has room for 2; resuming at step" in output
    assert f"host {HOST} is being drained; resuming at step" in output
    taken = [each.step for each in troubled.steps_begun()]
    assert taken == list(range(runs.summary("run")["steps"]))
