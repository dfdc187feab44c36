"""`ray up` with the shipped SSH example, then jobs. The tests run in order, on one cluster."""

import contextlib
import os
import re
import shutil
import sys
import time

import pytest

from tests import runs, thrift, troubled
from tests.hosts import HOME, Lab
from tests.processes import ROOT, run_ranks, wait_for
from tests.references import unbroken_run

pytestmark = pytest.mark.cluster

SECRET = "secret-that-must-stay-on-the-hosts"
S3_PORT = 9000
FETCH = """
import pathlib, sys, boto3
s3 = boto3.client("s3", endpoint_url="http://127.0.0.1:9000", region_name="us-east-1")
s3.create_bucket(Bucket="training")
for item in s3.list_objects_v2(Bucket="training").get("Contents", []):
    if not item["Key"].endswith("/"):
        pathlib.Path(item["Key"]).parent.mkdir(parents=True, exist_ok=True)
        s3.download_file("training", item["Key"], item["Key"])
"""


class Cluster:
    def __init__(self, lab):
        cores = sorted(os.sched_getaffinity(0))
        self.laptop = laptop = lab.add("laptop")
        self.head = lab.add("head", core=cores[0], has_checkout=False)
        self.worker = lab.add("worker", core=cores[-1], has_checkout=False)
        for host in lab.hosts:
            (host.home / ".aws").mkdir()
            (host.home / ".aws/credentials").write_text(
                f"[default]\naws_access_key_id=testing\naws_secret_access_key={SECRET}\n"
            )
        for node in (self.head, self.worker):
            (node.home / "ray_ddp_env").symlink_to(sys.prefix)
            (node.home / "orders").mkdir()
            node.start_sshd()
        self.s3 = f"{laptop.address}:{S3_PORT}"
        laptop.start(f"python -m moto.server -H 0.0.0.0 -p {S3_PORT}", laptop.disk / "moto.log")
        text = (ROOT / "examples/clusters/ssh.yaml").read_text()
        for placeholder, value in {
            "192.0.2.10": self.head.address,
            "192.0.2.11": self.worker.address,
            "YOUR-USER": "root",
            "~/.ssh/ray_ddp": str(lab.key),
            # Tests download nothing, and the installer would replace the link to their Python.
            "bash ~/ray_ddp_source/node/install.sh": "test -s ~/ray_ddp_source/node/install.sh",
            "/mnt/shared/runs": f"s3://training/runs?scheme=http&endpoint_override={self.s3}",
        }.items():
            assert placeholder in text
            text = text.replace(placeholder, value)
        (laptop.home / "ssh.yaml").write_text(text)
        (laptop.home / "fetch.py").write_text(FETCH)
        project = laptop.home / "project"
        (project / "runs").mkdir(parents=True)
        (project / "runs/old.txt").touch()
        (project / "photo.JPG").touch()
        shutil.copy(troubled.FILE, project)
        shutil.copy(ROOT / ".rayignore", project)
        self.ray("up -y --disable-usage-stats --no-config-cache")
        laptop.start(f"ray dashboard {HOME}/ssh.yaml", laptop.disk / "tunnel.log")
        wait_for(lambda: "[]" in laptop.run(f"ray job list --address {self.JOBS}", None))
        self.fetch()

    JOBS = "http://localhost:8265"

    def ray(self, command):
        return self.laptop.run(f"cd '{ROOT}' && ray {command} {HOME}/ssh.yaml")

    def submit(self, name, flags):
        """The process and a function that returns its output so far."""
        log = self.laptop.disk / f"{name}.log"
        command = (
            f"cd project && ray job submit --address {self.JOBS} --working-dir . -- "
            f"python -m ray_ddp.train --name {name} --data {HOME}/orders {flags}"
        )
        return self.laptop.start(command, log, PYTHONUNBUFFERED=1), log.read_text

    def fetch(self):
        self.laptop.run("python fetch.py")
        return self.laptop.home / "runs"

    def order(self, name, present=True):
        for node in (self.head, self.worker):
            (node.home / "orders" / name).touch()
            if not present:
                (node.home / "orders" / name).unlink()


@pytest.fixture(scope="module")
def cluster():
    if os.geteuid() != 0:
        pytest.exit("make test-cluster needs root, to make namespaces. Run it with sudo.", 2)
    with Lab(**thrift.VARIABLES) as lab:
        yield Cluster(lab)


def finished(job, output, expected=0):
    assert job.wait(400) == expected, output()
    return output()


def test_a_submitted_job_equals_a_run_on_one_machine(cluster):
    output = finished(
        *cluster.submit("first", "--recipe troubled.py --num-workers 2 --log-every 1")
    )
    assert sorted(re.findall(r"rank \d on (\w+): cpu", output)) == ["head", "worker"]
    assert "Traceback" not in output
    run = cluster.fetch() / "first"
    run_ranks(2, *troubled.flags("local", "--cpus-per-worker", 1))
    runs.assert_same_bits(run, "local")
    runs.assert_one_value_a_step(run, range(1, 31))
    assert runs.checkpoints(run) == [10, 20, 30]
    script = (
        "from tensorboard.backend.event_processing.event_accumulator import EventAccumulator as A;"
        "print(len(A('s3://training/runs/first/tensorboard').Reload().Scalars('val/loss')))"
    )
    assert cluster.laptop.run(f'python -c "{script}"', S3_ENDPOINT=f"http://{cluster.s3}") == "3\n"
    listing = cluster.laptop.run(f"ray job list --address {cluster.JOBS}")
    assert SECRET not in output + listing
    assert not any(SECRET.encode() in content for content in runs.contents(run).values())
    uploaded = cluster.head.run("find /tmp/ray/session_latest/runtime_resources/working_dir_files")
    assert "old.txt" not in uploaded
    assert "photo.JPG" not in uploaded


def test_storage_that_is_not_shared_fails_in_preflight(cluster):
    flags = "--recipe troubled.py --num-workers 2 --storage-path /tmp/runs"
    output = finished(*cluster.submit("unshared", flags), expected=1)
    assert "storage is not shared: host worker does not see" in output
    assert "an s3:// address or a folder that every node mounts" in output
    assert "epoch" not in output


def test_a_recipe_reaches_nodes_without_it_and_other_data_fails_in_preflight(cluster):
    (cluster.head.home / "sized.py").write_text(
        "import dataclasses, socket, troubled\n"
        "size = 100 + len(socket.gethostname())\n"
        "data = lambda path: (troubled.Noisy(size, 1), None)\n"
        "recipe = dataclasses.replace(troubled.recipe, data=data)"
    )
    shutil.copy(troubled.FILE, cluster.head.home)
    command = "python -m ray_ddp.train --recipe sized.py --num-workers 2 --address auto"
    output = cluster.head.run(f"source ray_ddp.env && {command}", expected=2)
    assert re.search(r"rank 1 on host \w+ has other training data \(10[46] samples\)", output)


@pytest.mark.parametrize("fault", ["crash", "cut"])
def test_an_elastic_run_outlives_a_host_and_grows_again(cluster, fault):
    cluster.order("slow")
    cluster.order("steps")
    flags = ["--epochs", "80", "--reproducible"]
    job, output = cluster.submit(
        fault, " ".join([*flags, "--recipe troubled.py --num-workers 1:2"])
    )

    def until(pattern):
        began = time.monotonic()
        wait_for(lambda: re.search(pattern, output(), re.S) or job.poll() is not None, 300)
        assert re.search(pattern, output(), re.S), output()
        return time.monotonic() - began

    until(r"on worker: cpu.*epoch.*epoch")
    if fault == "crash":
        cluster.worker.stall(15)
        until(rf"epoch +{output().count('/80') + 3}/80")
        assert "resuming" not in output(), "a busy host was taken for dead"
    lost_at = time.time()
    cluster.worker.crash() if fault == "crash" else cluster.worker.set_link("down")
    until(r"on host worker (was lost|has not responded).*with 1 worker\n")
    if fault == "crash":
        cluster.worker.boot()
        cluster.worker.start_sshd()
    else:
        cluster.worker.set_link("up")
    back = until(r"with 1 worker.*room for 2; resuming at step \d+ with 2 workers")
    cluster.order("slow", present=False)
    shown = finished(job, output)
    with contextlib.chdir(cluster.head.home):
        after = (each.at - lost_at for each in troubled.steps_begun())
        lost = min(seconds for seconds in after if seconds > 2)  # past the step under way
    print("\n".join(line for line in shown.splitlines() if "resuming" in line))
    print(f"{fault}: training again after {lost:.0f} s; two workers {back:.0f} s after its return")
    run = cluster.fetch() / fault
    runs.assert_same_run(run, unbroken_run(2, *flags))
    runs.assert_one_value_a_step(run, range(10, 801, 10))


def test_ray_down_stops_the_head(cluster):
    cluster.ray("down -y")
    assert "gcs_server" not in cluster.head.run("cat /proc/[0-9]*/comm", None)
