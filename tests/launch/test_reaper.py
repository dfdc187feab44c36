"""The reaper, on a session whose members have process groups of their own, as Ray's workers do."""

import signal
import subprocess
import sys

import psutil
import pytest

from ray_ddp.launch.ray.reaper import kill_sessions, reaping
from tests.processes import Process, is_gone, wait_for

DAEMON = "import subprocess as s; p = s.Popen(['sleep', '600'], process_group=0); print(); p.wait()"


@pytest.fixture
def session():
    command = [sys.executable, "-uc", DAEMON]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as daemon:
        daemon.stdout.readline()
        leader = psutil.Process(daemon.pid)
        yield leader, *leader.children()
        kill_sessions({daemon.pid})


def guard(leader):
    with reaping({leader}):
        print("guarding", flush=True)
        signal.pause()


def test_a_killed_owner_takes_the_whole_session_with_it(session):
    leader, worker = session
    owner = Process(guard, leader.pid)
    owner.wait_for("guarding")
    assert not is_gone(worker)
    owner.signal_group(signal.SIGKILL)
    wait_for(lambda: is_gone(leader) and is_gone(worker), 30)


def test_a_session_is_killed_after_its_leader_has_ended(session):
    leader, worker = session
    with reaping({leader.pid}):
        leader.kill()
    assert not is_gone(worker)
    kill_sessions({leader.pid})
    wait_for(lambda: is_gone(worker), 30)
