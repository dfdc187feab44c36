"""Runs that start a Ray of their own."""

import contextlib
import ipaddress
import os
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import ray_ddp
from ray_ddp.launch.machine import usable_cores
from tests import offline, runs, troubled
from tests.processes import Process, is_gone, map_tree, train, wait_for

pytestmark = pytest.mark.ray


@contextlib.contextmanager
def recording_proxy():
    requests = []

    def record():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    requests.append(client.recv(200))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=record, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", requests


def is_loopback(address):
    return ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback


def suspend_and_continue(driver):
    """As Ctrl-Z and `fg` do, for longer than --timeout. Without a terminal, SIGTSTP is ignored."""
    driver.signal_group(signal.SIGSTOP)
    time.sleep(3)
    begun = troubled.steps_begun()
    time.sleep(3)
    assert troubled.steps_begun() == begun
    driver.signal_group(signal.SIGCONT)
    driver.wait_for(lambda: len(troubled.steps_begun()) > len(begun) + 3)


def test_a_local_run_stays_on_loopback_and_sigterm_ends_all_of_it(monkeypatch, tmp_path):
    """Without the suite's own guards, but with a proxy that would catch Ray's calls home."""
    for guard in ("RAY_USAGE_STATS_ENABLED", "RAY_USAGE_STATS_REPORT_URL", "GLOO_SOCKET_IFNAME"):
        monkeypatch.delenv(guard)
    monkeypatch.delenv("RAY_TMPDIR")
    long_tmpdir = tmp_path / ("long" * 30)  # too long for a Unix socket
    long_tmpdir.mkdir()
    troubled.order("slow", "steps")
    with recording_proxy() as (proxy, requests):
        variables = dict.fromkeys(offline.PROXIES, proxy) | {
            "HOME": tmp_path,
            "TMPDIR": long_tmpdir,
        }
        flags = ["--num-workers", 3, "--epochs", 100, "--timeout", 4]
        driver = train(*troubled.flags("run", *flags), **variables)
        driver.wait_for("epoch   2/100")
        processes = map_tree(psutil.Process.net_connections, driver.pid)
        sockets = [each for own in processes.values() for each in own]
        suspend_and_continue(driver)
        driver.signal_group(signal.SIGTERM)
        output = driver.wait(143)
    assert "resuming" not in output
    assert requests == []
    assert any(each.status == "LISTEN" for each in sockets)
    assert [each for each in sockets if not is_loopback(each.laddr)] == []
    wait_for(lambda: all(map(is_gone, processes)), 5)
    assert f"Stopped and saved at step {runs.checkpoints('run')[-1]}" in output
    assert ("workers share" in output) == (usable_cores() < 3)
    assert "INFO" not in output
    assert "INFO" in Path("runs/run/ray.log").read_text()


ASK_FOR_NODES = "import ray, sys; ray._raylet.GcsClient(sys.argv[1]).get_all_node_info(timeout=20)"


def start_and_ask_as_another_client():
    import ray
    from ray._raylet import AuthenticationTokenLoader, get_authentication_mode

    mode, users = get_authentication_mode(), dict(os.environ)  # Ray remembers what it has read

    def ask(variables):
        command = [sys.executable, "-c", ASK_FOR_NODES, ray.get_runtime_context().gcs_address]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    with ray_ddp.local_cluster():
        assert ask(os.environ).returncode == 0
        refused = ask(users)
        assert refused.returncode and "Authentication" in refused.stderr, refused.stderr
        session = Path(ray._private.worker._global_node.get_session_dir_path())
        assert stat.S_IMODE(session.parents[1].stat().st_mode) == 0o700
    assert not [name for name in os.environ if name.startswith("RAY_AUTH")]
    assert os.environ["RAY_TMPDIR"] == users["RAY_TMPDIR"]
    assert get_authentication_mode() == mode
    assert AuthenticationTokenLoader.instance().get_raw_token(True) == "the user's own"


def test_a_local_ray_is_closed_to_others_and_leaves_the_users_token_alone(monkeypatch, tmp_path):
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    (file := tmp_path / ".ray/auth_token").parent.mkdir()
    file.write_text("the user's own")
    Process(start_and_ask_as_another_client, HOME=tmp_path).wait()
    assert file.read_text() == "the user's own"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_driver(number):
    troubled.order("hang-0-12")
    driver = train(*troubled.flags("run"))
    driver.wait_for(Path("orders/hanging").exists)
    driver.wait_for(Path("runs/run/checkpoints/step-00000010/manifest.json").exists)
    processes = psutil.Process(driver.pid).children(True)
    driver.signal_group(number)
    if number == signal.SIGINT:
        driver.wait_for("Press Ctrl-C again")
        threading.Event().wait(0.2)
        driver.signal_group(number)
    driver.wait(130 if number == signal.SIGINT else -9)
    wait_for(lambda: all(map(is_gone, processes)), 30)
    assert runs.checkpoints("run") == [10]
