"""A reader that is slow or gone changes nothing about the run."""

import dataclasses
import os
import subprocess
import sys
import warnings

import pytest
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ray_ddp.events import Printed
from ray_ddp.report import terminal
from tests import runs
from tests.engine.workloads import awkward
from tests.processes import PATIENCE, ROOT, free_port, run_ranks, wait_for


def chatty_loss(outputs, targets):
    if not is_in_torch_dispatch_mode():  # as in a trial
        print("x" * 20_000)
        print("y" * 20_000, file=sys.stderr)
    return cross_entropy(outputs, targets)


chatty = dataclasses.replace(awkward, loss=chatty_loss, whole_batch_loss=False)


def start(*flags, **variables):
    command = [sys.executable, "-m", "ray_ddp.train", "--recipe", f"{__name__}:chatty"]
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [*command, "--name", "run", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | variables | {"PYTHONPATH": path},
    )


def is_finished():
    return runs.folder("run").joinpath("summary.json").exists() and (
        runs.summary("run")["status"] == "finished"
    )


def read_only_after_the_end(*processes):
    wait_for(lambda: is_finished() or any(process.poll() for process in processes))
    outputs = [process.communicate(timeout=PATIENCE)[0].decode() for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes)
    # 2 epochs of 7 training micro-batches, and of 1 for validation.
    assert ["".join(outputs).count(letter * 20_000) for letter in "xy"] == [16, 16]
    assert "Finished 8 steps" in outputs[0]


@pytest.mark.slow
def test_ranks_finish_while_nobody_reads():
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    read_only_after_the_end(*(start(RANK=rank, **group) for rank in "01"))


@pytest.mark.ray
def test_ray_finishes_while_nobody_reads(ray_address):
    read_only_after_the_end(start("--address", ray_address, "--num-workers", "2"))


def test_sigterm_saves_and_exits_while_nobody_reads():
    process = start("--launcher", "inline", "--epochs", "100000")
    wait_for(lambda: any(runs.folder("run").glob("checkpoints/*")))
    process.terminate()
    assert process.wait(PATIENCE) == 143
    assert runs.summary("run")["status"] == "stopped"


def test_a_reader_that_leaves_ends_nothing_and_gets_no_complaint():
    process = start("--launcher", "inline")
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(PATIENCE) == 0
    assert is_finished()


def test_output_that_nobody_reads_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(terminal, "MAX_WAITING_CHARACTERS", 100_000)
    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        screen = terminal.Terminal()
        for _ in range(1000):
            screen.show(Printed("x" * 1000))
        screen.close(timeout=0)
        lines = []
        while "dropped" not in (line := reader.readline()):
            lines.append(line)
        screen.close()
    assert len(lines) < 200
    assert f"{1000 - len(lines)} lines were dropped" in line


def warning_loss(outputs, targets):
    warnings.warn("on every rank", stacklevel=1)
    if os.environ["RANK"] == "2":
        warnings.warn("on one rank", RuntimeWarning, stacklevel=1)
    return cross_entropy(outputs, targets)


warning = dataclasses.replace(awkward, loss=warning_loss)


def test_a_warning_is_shown_once():
    output = run_ranks(3, "--recipe", f"{__name__}:warning")
    assert output.count("UserWarning: on every rank") == 1
    assert output.count("RuntimeWarning: on one rank") == 1
