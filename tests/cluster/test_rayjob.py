"""The RayJob's own entry point, environment and hook, while each kind of pod is evicted."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import runs, thrift, troubled
from tests.cluster.pods import JOB, RayPod, Submitter
from tests.hosts import Lab
from tests.processes import run_ranks

pytestmark = pytest.mark.cluster

RUN = ["--epochs", "60", "--reproducible"]


def start_cluster(lab, suffix, volume):
    head = RayPod(lab, f"head{suffix}", volume)
    head.wait_until_ready()
    workers = [RayPod(lab, f"worker{suffix}{letter}", volume, head) for letter in "ab"]
    for worker in workers:
        worker.wait_until_ready()
    return head, workers


def test_no_eviction_costs_a_step_and_a_new_cluster_resumes():
    if os.geteuid() != 0:
        pytest.exit("make test-cluster needs root, to make namespaces. Run it with sudo.", 2)
    with Lab(**thrift.VARIABLES) as lab:
        volume = lab.folder / "volume"
        volume.mkdir()
        shutil.copy(troubled.FILE, volume)
        with contextlib.chdir(volume):
            troubled.order("slow", "steps")
        entrypoint = JOB["spec"]["entrypoint"].replace(" --use-gpu", "")
        entrypoint += f" --num-workers 2 --recipe {volume}/troubled.py --data {volume}/orders "
        entrypoint += " ".join(RUN)

        head, workers = start_cluster(lab, 1, volume)
        submitter = Submitter(lab, "submitter1a", head, entrypoint)
        submitter.until(r"on worker1\w: cpu.*on worker1\w: cpu.*epoch")

        submitter.host.crash()
        submitter = Submitter(lab, "submitter1b", head, entrypoint)
        workers[0].evict()
        workers[0] = RayPod(lab, "worker1c", volume, head)
        submitter.until(r"host worker1a is being drained.*on worker1c: cpu.*epoch")

        # All at once, as when the RayJob is deleted or suspended.
        with ThreadPoolExecutor() as pool:
            list(pool.map(RayPod.evict, [head, *workers]))
        run = volume / "runs/first"
        stopped = runs.summary(run)
        assert stopped["status"] == "stopped"
        assert not (run / ".lock").exists()

        head, workers = start_cluster(lab, 2, volume)
        (volume / "orders/slow").unlink()
        submitter = Submitter(lab, "submitter2", head, entrypoint)
        submitter.until(rf"Resuming at step {stopped['steps']} .*Finished 600 steps")
        assert submitter.process.wait(60) == 0
        assert "succeeded" in submitter.job_status()

        with contextlib.chdir(volume):
            assert [each.step for each in troubled.steps_begun()] == list(range(600))
        run_ranks(1, *troubled.flags("local", *RUN))
        runs.assert_same_run(run, "local")
