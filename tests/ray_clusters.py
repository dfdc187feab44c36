"""Ray clusters on loopback, each in a process of its own.

A head puts its address in a file, since Ray's own messages may come first in its output.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.processes import Process, wait_for

HEAD = """
import os, pathlib, sys, ray, ray_ddp
os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))  # as a user has it
with {start}:
    pathlib.Path("address").write_text(ray.get_runtime_context().gcs_address)
    sys.stdin.read()
"""


@contextlib.contextmanager
def head(start, **variables):
    """Gives the address and process id of a cluster that the expression `start` makes."""
    command = [sys.executable, "-c", HEAD.format(start=start)]
    given = {"stdin": subprocess.PIPE, "env": os.environ | variables}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, **given) as process,
    ):
        wait_for(lambda: _address_in(folder) or process.poll() is not None)
        assert process.poll() is None, "the head has ended"
        yield _address_in(folder), process.pid


def changing_cluster(monkeypatch):
    """Returns the address of a cluster that the files `grow` and `drain` change."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", "token-of-this-test")
    Process(_grow_and_drain).wait_for(lambda: _address_in("."))
    return _address_in(".")


def _address_in(folder):
    file = Path(folder, "address")
    return file.exists() and file.read_text()


def _grow_and_drain():
    """A head with no CPU and a node with one. A second node joins; then the first is drained.

    Another actor keeps the drained node alive, as it is in the minutes before a preemption.
    """
    import ray
    from ray._raylet import GcsClient
    from ray.cluster_utils import Cluster
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    small = {"object_store_memory": 100 << 20}
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
    first = cluster.add_node(num_cpus=1, **small)
    Path("address").write_text(cluster.address)
    wait_for(Path("grow").exists)
    cluster.add_node(num_cpus=1, **small)
    wait_for(Path("drain").exists)
    ray.init(cluster.address)
    there = NodeAffinitySchedulingStrategy(first.node_id, soft=False)
    lodger = ray.remote(num_cpus=0, scheduling_strategy=there)(type("Lodger", (), {})).remote()
    ray.get(lodger.__ray_ready__.remote())
    GcsClient(cluster.address).drain_node(first.node_id, DRAIN_NODE_REASON_PREEMPTION, b"test", 0)
    signal.pause()
