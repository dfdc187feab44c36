import dataclasses
import io
import os
import pty
import socket
import subprocess
import sys
import time

import pytest
import torch.distributed as dist
from PIL import Image
from tensorboard.plugins.hparams import metadata as hparams

import ray_ddp
from ray_ddp.report.diagnosis import StepTimes, diagnose
from tests import runs, troubled
from tests.engine.workloads import awkward, points
from tests.processes import run_ranks


def test_tensorboard_reads_everything():
    ray_ddp.fit("digits", launcher="inline", epochs=2, lr=0.002, name="run")
    events, rows = runs.events("run"), runs.metrics("run")
    for tag, key in {
        "train/loss": "train_loss",
        "train/accuracy": "train_accuracy",
        "val/loss": "val_loss",
        "val/accuracy": "val_accuracy",
        "optimizer/learning_rate": "lr",
        "optimizer/gradient_norm": "grad_norm",
        **{
            f"speed/{name}": name
            for name in ("samples_per_second", "data_ms", "compute_ms", "sync_ms")
        },
    }.items():
        expected = {row["step"]: row[key] for row in rows if key in row}
        assert {e.step: e.value for e in events.Scalars(tag)} == pytest.approx(expected)
    assert events.Histograms("weights/0.weight")[-1].histogram_value.num == 16 * 9
    for tag in ("val/confusion", "val/worst_mistakes"):
        assert [image.step for image in events.Images(tag)] == [23, 46]
        assert Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string)).width > 200
    content = events.PluginTagToContent("hparams")[hparams.SESSION_START_INFO_TAG]
    assert hparams.parse_session_start_info_plugin_data(content).hparams["lr"].number_value == 0.002


def test_a_pipe_gets_plain_lines_and_a_terminal_a_bar(capsys):
    ray_ddp.fit("digits", launcher="inline", epochs=1, name="[red]run")
    plain = capsys.readouterr().out
    assert "\x1b" not in plain
    for expected in ("9,930 parameters", "64 a step", "epoch 1/1", "[red]run/tensorboard'"):
        assert expected in plain

    troubled.order("slow")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ray_ddp.train", *troubled.flags("bar", "--epochs", "1")]
    variables = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*command, "--launcher", "inline"], stdout=theirs, env=variables):
        os.close(theirs)
        shown = b""
        while b"tensorboard --logdir" not in shown:
            shown += os.read(ours, 65536)
    assert "━".encode() in shown
    assert b"samples/s" in shown
    assert b" left" in shown


class SlowSet(troubled.Noisy):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


slow_data = dataclasses.replace(troubled.recipe, data=lambda path: (SlowSet(115, 1), None))


def with_slow_network():
    socket.gethostname = lambda: f"host-{os.environ['RANK']}"
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda tensor: (time.sleep(0.3), all_reduce(tensor))
    recipe = dataclasses.replace(awkward, data=lambda path: (points(160), None), epochs=1)
    ray_ddp.fit(recipe, sync="all-reduce")


def test_diagnosis_of_slow_data():
    output = run_ranks(2, "--recipe", f"{__name__}:slow_data")
    assert "waiting on data" in output
    assert "--loader-workers" in output


def test_diagnosis_of_a_slow_network():
    output = run_ranks(2, target=with_slow_network)
    assert "waiting on the network" in output
    assert "--sync powersgd" in output


def test_diagnosis_of_batch_norm_over_the_workers():
    def line(norms):
        ranks = [StepTimes(100, 0.1, 5, 4, norms)] * 2
        return diagnose(ranks, ["a", "b"], "ddp", auto=True, batched_data=True)

    assert "BatchNorm" in line(3) and "--micro-batch-size" in line(3)
    assert "waiting on the network" in line(1)


def slow_on_rank_1(outputs, targets):
    time.sleep(0.06 * troubled.rank())
    return troubled.loss(outputs, targets)


straggler = dataclasses.replace(troubled.recipe, loss=slow_on_rank_1)


def test_diagnosis_of_a_slow_rank():
    assert f"rank 1 on host {os.uname().nodename} is slow" in run_ranks(
        2, "--recipe", f"{__name__}:straggler"
    )
