"""The shipped sbatch script, with stand-ins for SLURM's commands and two nodes on loopback."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests import runs, troubled
from tests.processes import (
    ROOT,
    Process,
    is_listening,
    map_tree,
    run_ranks,
    wait_for,
)

SLURM = {
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        SLURM_NODEID=0 "$@" & first=$!
        SLURM_NODEID=1 "$@" & second=$!
        echo $first $second >tasks
        wait $first; code=$?
        wait $second && exit $code""",
    "scancel": 'echo "$@" >scancel',  # the test delivers the signal
    "scontrol": """
        case "$1 $2" in
          "show hostnames") printf '127.0.0.1\\nsecond\\n' ;;
          "show job") cat job ;;
          *) echo "$@" >scontrol ;;
        esac""",
}
SAVING_TORCHRUN = """
    trap 'sleep 0.1; touch saved-$SLURM_NODEID; exit $CODE' TERM
    touch ready-$SLURM_NODEID
    while :; do sleep 0.02; done"""
RUNNING = "JobState=RUNNING PreemptTime=None"


class Job:
    def __init__(self, *arguments, commands=SLURM, **variables):
        Path("bin").mkdir(exist_ok=True)
        for name, script in commands.items():
            Path("bin", name).write_text(f"#!/usr/bin/env bash\n{script}\n")
            Path("bin", name).chmod(0o755)
        script = (ROOT / "examples/clusters/train.sbatch").read_text()
        script = script.replace("--nproc-per-node gpu", "--nproc-per-node 1")
        Path("train.sbatch").write_text(script.replace(" --use-gpu", ""))
        Path("job").write_text(RUNNING)
        self.id = variables.pop("id", None) or next(
            number for number in range(os.getpid(), 1 << 30) if is_free(number)
        )
        variables = {
            "PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}",
            "SLURM_JOB_ID": self.id,
            "SLURM_JOB_NODELIST": "nodes",
            "SLURM_JOB_NUM_NODES": 2,
            "SLURM_CPUS_PER_TASK": 1,
            **variables,
        }
        command = ["bash", "train.sbatch", *map(str, arguments)]
        self.shell = Process(os.execvp, "bash", command, **variables)

    def stop_step(self):
        """SIGTERM to every process of each task."""
        for task in Path("tasks").read_text().split():
            map_tree(psutil.Process.terminate, int(task))

    def warn_of_time_limit(self):
        os.kill(self.shell.pid, signal.SIGUSR1)
        wait_for(lambda: said_to("scancel") == f"--signal=TERM {self.id}")
        self.stop_step()


def is_free(job_id):
    return not is_listening(20000 + job_id % 10000)


def said_to(command):
    return Path(command).read_text().strip() if Path(command).exists() else None


@pytest.mark.slow
def test_a_job_requeued_at_its_time_limit_ends_with_the_same_bits():
    troubled.order("slow", "steps")
    flags = [*troubled.flags("unused")[:-2], "--epochs", 20, "--cpus-per-worker", 1]
    first = Job(*flags, "--loader-workers", 1)
    first.shell.wait_for("epoch  1/20")
    first.warn_of_time_limit()
    assert "Stopped and saved" in first.shell.wait(1)
    assert said_to("scontrol") == f"requeue {first.id}"

    Path("scontrol").unlink()
    Path("orders/slow").unlink()
    assert "Resuming at step" in Job(*flags, id=first.id, SLURM_RESTART_COUNT=1).shell.wait()
    assert said_to("scontrol") is None
    assert [each.step for each in troubled.steps_begun()] == list(range(200))
    run_ranks(2, *flags, "--name", "whole")
    runs.assert_same_run(f"job-{first.id}", "whole")


@pytest.mark.parametrize(
    ("event", "state", "code", "restarts", "requeued"),
    [
        ("time limit", RUNNING, 1, 19, True),
        ("time limit", RUNNING, 1, 20, False),
        ("time limit", RUNNING, 0, 0, False),  # it finished just then
        ("time limit", "JobState=COMPLETING PreemptTime=None", 1, 0, False),  # and a scancel
        ("step ends", "JobState=RUNNING PreemptTime=2030-01-01T00:00:00", 1, 0, True),
        ("step ends", RUNNING, 1, 0, False),  # a failure
        ("job ends", "JobState=COMPLETING PreemptTime=None", 1, 0, False),
    ],
)
def test_it_waits_for_the_save_and_requeues_only_what_slurm_stopped(
    event, state, code, restarts, requeued
):
    commands = SLURM | {"torchrun": SAVING_TORCHRUN}
    job = Job(commands=commands, CODE=code, SLURM_RESTART_COUNT=restarts)
    wait_for(lambda: len(list(Path().glob("ready-*"))) == 2 and said_to("tasks"))
    Path("job").write_text(state)
    if event == "job ends":
        os.kill(job.shell.pid, signal.SIGTERM)
    job.warn_of_time_limit() if event == "time limit" else job.stop_step()
    job.shell.wait(code)
    assert len(list(Path().glob("saved-*"))) == 2
    assert said_to("scontrol") == (f"requeue {job.id}" if requeued else None)
