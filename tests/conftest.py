import atexit
import os
import shutil
import subprocess
import sys
import tempfile
import uuid

from tests.offline import go_offline
from tests.thrift import save_processor_time

HOME = tempfile.mkdtemp(prefix="ray_ddp-home-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
go_offline(HOME)
save_processor_time()

import hypothesis  # noqa: E402
import pytest  # noqa: E402

from ray_ddp.utils.imports import collector_paused  # noqa: E402
from tests import processes, ray_clusters  # noqa: E402

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    if session.config.pluginmanager.has_plugin("dsession"):  # which only deals out the tests
        return (yield)
    processes.start_server()
    with collector_paused(for_good=True):  # or else each full collection walks all the imports
        return (yield)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_DDP_CACHE", str(tmp_path / "cache"))
    yield
    processes.kill_all()


@pytest.fixture(scope="session")
def ray_address():
    """One cluster for all tests that join one. It lives in a process of its own."""
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=uuid.uuid4().hex)
    with ray_clusters.head("ray_ddp.local_cluster()") as (address, pid):
        os.environ["TEST_RAY_PID"] = str(pid)
        yield address


@pytest.fixture(scope="session")
def s3_server():
    port = processes.free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        processes.wait_for(lambda: processes.is_listening(port))
        yield f"127.0.0.1:{port}"
        server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A new bucket: a client for it, its name, and the --storage-path."""
    import boto3

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-a-real-secret")
    client = boto3.client("s3", endpoint_url=f"http://{s3_server}", region_name="us-east-1")
    bucket = f"bucket-{uuid.uuid4().hex[:8]}"
    client.create_bucket(Bucket=bucket)
    return client, bucket, f"s3://{bucket}/runs?scheme=http&endpoint_override={s3_server}"
