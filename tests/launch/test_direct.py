"""Ranks started by hand, by torchrun, or inline."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests import runs, troubled
from tests.processes import is_gone, run_ranks, start_ranks, train, wait_for
from tests.references import unbroken_run

HOST = os.uname().nodename


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_and_the_run_is_the_same():
    run_ranks(2, *troubled.flags("whole"))
    troubled.order("kill-1-15")
    command = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    flags = troubled.flags("unused")[:-2]
    done = subprocess.run(
        [*command, "--max-restarts=1", "-m", "ray_ddp.train", *flags],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (restarted,) = Path("runs").glob("troubled-*")
    runs.assert_same_bits("whole", restarted.name)


@pytest.mark.parametrize(("number", "rank"), [(signal.SIGINT, 0), (signal.SIGTERM, 2)])
def test_a_signal_to_any_rank_saves_and_stops_all(number, rank):
    troubled.order("slow")
    ranks = start_ranks(3, *troubled.flags("run", "--log-every", 1))
    ranks[0].wait_for("epoch 1/3")
    ranks[rank].signal_group(number)
    output = "".join(process.wait(128 + number) for process in ranks)
    step = runs.checkpoints("run")[-1]
    assert output.count(f"Stopped and saved at step {step}.") == 1
    assert "Resume by starting the ranks as before, with --name run." in output
    assert runs.summary("run")["status"] == "stopped"
    Path("orders/slow").unlink()
    run_ranks(3, *troubled.flags("run", "--log-every", 1))
    runs.assert_same_bits(unbroken_run(3), "run")
    runs.assert_one_value_a_step("run", range(1, 31))


def test_ctrl_c_inline_prints_a_command_that_resumes_and_leaves_no_process():
    troubled.order("slow")
    process = train(*troubled.flags("unused")[:-2], "--launcher", "inline", "--loader-workers", 1)
    process.wait_for("epoch 1/3")
    children = list(psutil.Process(process.pid).children(True))
    process.signal_group(signal.SIGINT)
    command = shlex.split(process.wait(130).splitlines()[-1].removeprefix("Resume with: "))
    assert children
    wait_for(lambda: all(map(is_gone, children)), 20)
    Path("orders/slow").unlink()
    assert command[:3] == ["python", "-m", "ray_ddp.train"]
    assert "Resuming at step" in train(*command[3:], "--loader-workers", 0).wait()


def test_a_second_ctrl_c_leaves_at_once():
    troubled.order("hang-0-12")
    process = train(*troubled.flags("run", "--launcher", "inline"))
    process.wait_for(Path("orders/hanging").exists)
    process.signal_group(signal.SIGINT)
    process.wait_for("Press Ctrl-C again")
    wait_for(lambda: not process.running or process.signal_group(signal.SIGINT), 20)
    assert "without waiting for a save" in process.wait(130)


@pytest.mark.parametrize("orders", [["bug-1-5"], ["bug-0-5", "bug-1-5", "bug-2-5"]])
def test_a_bug_is_shown_once_with_its_rank(orders):
    troubled.order(*orders)
    output = run_ranks(3, *troubled.flags("run", "--sync", "ddp"), expected=1)
    assert output.count("Traceback") == output.count("KeyError: ") == 1
    assert len(orders) > 1 or f"rank 1 on host {HOST} failed" in output
    assert "troubled.py" in output
    assert "engine/trainer.py" not in output


@pytest.mark.parametrize(
    ("trouble", "verdict"),
    [("hang", "has been stuck"), ("freeze", "has not responded"), ("kill", "was lost")],
)
def test_the_rank_in_trouble_is_named(trouble, verdict):
    troubled.order(f"{trouble}-1-5")
    ranks = start_ranks(3, *troubled.flags("run", "--timeout", 3))
    assert f"error: rank 1 on host {HOST} {verdict}" in ranks[0].wait(1)
    assert "error" not in ranks[2].wait(1)
    assert runs.summary("run")["status"] == "failed"


def test_slow_set_up_does_not_trip_the_timeout():
    troubled.order("slow-data")
    assert "Finished" in run_ranks(2, *troubled.flags("run", "--timeout", 2, "--epochs", 1))


def test_nothing_is_left_in_shared_memory_after_sigkill():
    troubled.order("hang-0-5")
    ranks = start_ranks(2, *troubled.flags("run"))
    ranks[0].wait_for(Path("orders/hanging").exists)
    shared = set()  # of these ranks alone, since other tests run meanwhile
    for rank in ranks:
        mapped = psutil.Process(rank.pid).memory_maps()
        own = {each.path for each in mapped if each.path.startswith("/dev/shm/")}
        assert own
        shared |= own
    for rank in ranks:
        rank.kill()
    assert not any(map(os.path.exists, shared))
