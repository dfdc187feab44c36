"""--report-to with the real clients. MLflow's reader and `wandb leet` say what arrived."""

import dataclasses
import json
import math
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import ray_ddp
from ray_ddp.config import Config
from ray_ddp.config_file import read_settings
from tests import runs, troubled
from tests.processes import is_gone, run_ranks, train, wait_for
from tests.report import wandb_server

ODD_NAMES = ("top@1", "top#1", "a/b c", "../up", "größe")


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def in_mlflow(database, tmp_path, monkeypatch):
    """A function that returns this test's tracked runs, oldest first. `.client` reads more."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    from mlflow import MlflowClient

    client = MlflowClient(database)
    experiment = client.create_experiment(tmp_path.name, str(tmp_path / "artifacts"))

    def tracked():
        return client.search_runs([experiment], order_by=["start_time"])

    def history(run, key):
        points = client.get_metric_history(run.info.run_id, key)
        return [(p.step, p.value) for p in sorted(points, key=lambda p: (p.step, p.timestamp))]

    tracked.client, tracked.history = client, history
    return tracked


@pytest.fixture
def online_wandb(monkeypatch):
    with wandb_server.serving() as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server


def offline_wandb():
    """The records of each launch, by their type."""
    launches = []
    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
        launches.append(records := {})
        for line in subprocess.check_output(command).splitlines():
            record = json.loads(line)
            records.setdefault(record["type"], []).append(record[record["type"]])
    return launches


def rows_in(history):
    """Without pictures and W&B's own keys."""
    rows = (item for item in history if "epoch" in item)
    return [{key: value for key, value in row.items() if key[0] != "_"} for row in rows]


def column(run, key):
    return [(row["step"], row[key]) for row in runs.metrics(run) if key in row]


def fit(recipe=troubled.recipe, name="run", **settings):
    return ray_ddp.fit(recipe, launcher="inline", name=name, log_every=2, **settings)


def process_state():
    handler = signal.getsignal(signal.SIGINT)
    return random.getstate(), handler, sys.stdout.write, "wandb" in sys.modules


def client_processes(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    return [p for p in children if not is_gone(p) and "trackers.serve" in " ".join(p.cmdline())]


@pytest.mark.slow
def test_both_get_every_row_once_and_a_resume_continues(in_mlflow, capsys):
    def step(model, batch):
        loss = troubled.loss(model(batch[0]), batch[1])
        return loss, len(batch[1]), {name: loss + n for n, name in enumerate(ODD_NAMES)}

    recipe = dataclasses.replace(troubled.recipe, step=step, loss=None)
    fit(recipe, epochs=1)  # whose rows are sent later
    before = process_state()
    fit(recipe, epochs=2, report_to="mlflow,wandb")
    link = json.loads(Path("runs/run/trackers/mlflow.json").read_text())
    del link["runs"]  # as after a crash before the client's first reply
    Path("runs/run/trackers/mlflow.json").write_text(json.dumps(link))
    fit(recipe, epochs=3, report_to=["wandb", "mlflow"])
    assert process_state() == before
    assert client_processes() == []
    fit(recipe, "alone", epochs=3)
    runs.assert_same_bits("run", "alone")

    [run] = in_mlflow()
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert {"width": "6", "batch_size": "12", "epochs": "2"}.items() <= run.data.params.items()
    assert run.data.tags["now.epochs"] == "3"
    keys = {key for row in runs.metrics("run") for key in row} - {"step"}
    assert {f"train_{name}" for name in ODD_NAMES} <= keys
    assert sorted(in_mlflow.history(run, key) for key in run.data.metrics) == sorted(
        column("run", key) for key in keys
    )
    for key in ("val_loss", "train_a/b c", "train_größe"):
        assert in_mlflow.history(run, key) == column("run", key)

    second, third = offline_wandb()
    assert second["run"][0]["run_id"] == third["run"][0]["run_id"]
    assert rows_in(h["item"] for h in second["history"] + third["history"]) == runs.metrics("run")
    assert {"width": 6, "epochs": 3}.items() <= third["config"][0]["update"].items()
    assert [launch["exit"][0]["exit_code"] for launch in (second, third)] == [0, 0]
    printed = capsys.readouterr()
    assert run.info.run_id in printed.out
    assert printed.err == ""


@pytest.mark.slow
def test_a_kill_a_stop_and_steps_that_are_taken_again(in_mlflow, online_wandb):
    flags = troubled.flags("run", "--launcher", "inline", "--log-every", "2")
    flags += ["--report-to", "mlflow,wandb"]

    def states():
        [run], [other] = in_mlflow(), online_wandb.runs.values()
        return run.info.status, other["summary"]["ray_ddp/status"], other["exit_code"]

    troubled.order("hang-0-17")
    first = train(*flags, WANDB_PROJECT="first")
    for sign in (Path("orders/hanging").exists, "MLflow  ", "W&B  "):
        first.wait_for(sign)
    first.wait_for(lambda: len(in_mlflow.history(in_mlflow()[0], "lr")) == 8)
    orphans = client_processes(first.pid)
    assert len(orphans) == 2
    os.kill(first.pid, signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, orphans)))
    assert states() == ("FAILED", "failed", 1)

    # Another loss from the checkpoint of step 10 on, so the rows of steps 12 to 16 are now wrong.
    def loss(outputs, targets):
        return 2 * troubled.loss(outputs, targets)

    def schedule(step, total):
        if step == 21:
            for process in (*client_processes(), psutil.Process()):  # as SLURM does
                process.terminate()
        return troubled.schedule(step, total)

    stale = dict(column("run", "train_loss"))
    changed = dataclasses.replace(troubled.recipe, loss=loss, schedule=schedule)
    with pytest.raises(ray_ddp.RunStopped):
        fit(changed, epochs=1000, report_to="mlflow,wandb", allow_inexact=True)
    assert states() == ("KILLED", "stopped", 255)

    [run], [other], right = in_mlflow(), online_wandb.runs.values(), column("run", "train_loss")
    assert dict(right)[14] != stale[14]
    assert dict(in_mlflow.history(run, "train_loss")) == dict(right)  # the later value of a step
    assert in_mlflow.history(run, "lr") == column("run", "lr")  # the same again, so sent once
    rows = rows_in(other["history"])
    assert rows[:5] + rows[8:] == runs.metrics("run")
    assert other["project"] == "first"
    assert 10 in [item["step"] for item in other["history"] if "val/confusion" in item]
    pictures = in_mlflow.client.list_artifacts(run.info.run_id, "pictures/val/confusion")
    assert pictures[0].path.endswith("step-00000010.png")


@pytest.mark.slow
def test_which_runs_share_a_tracked_run(online_wandb):
    def tracked():
        return [(rows_in(run["history"]), run["exit_code"]) for run in online_wandb.runs.values()]

    troubled.order("nan-0-5")  # after which nothing is saved
    with pytest.raises(ray_ddp.Diverged):
        fit(data="orders", report_to="wandb")
    expected = [(runs.metrics("run"), 1)]
    assert tracked() == expected

    # With no checkpoint, the name is free for other settings. It finishes without a tracker.
    fit(lr=0.5, epochs=1)
    for _ in range(2):
        fit(lr=0.5, epochs=1, report_to="wandb")
    expected.append((runs.metrics("run"), 0))
    assert tracked() == expected

    shutil.copytree("runs/run", "runs/copy")
    flags = troubled.flags("copy", "--lr", "0.5", "--epochs", "2", "--report-to", "wandb")
    run_ranks(2, *flags)
    assert tracked() == [*expected, (runs.metrics("copy"), 0)]


def test_what_a_callback_logs_arrives(in_mlflow, online_wandb):
    class Logging(ray_ddp.Callback):
        def after_step(self, run):
            if run.step == 4:
                run.log("odd", math.inf)
                run.log("_step", 7)
                run.log_text("sample", "<b>größe</b>\n")

    recipe = dataclasses.replace(troubled.recipe, callbacks=[Logging()])
    fit(recipe, epochs=1, report_to="mlflow,wandb")
    [run], [other] = in_mlflow(), online_wandb.runs.values()
    assert math.isnan(run.data.metrics["odd"])
    file = in_mlflow.client.download_artifacts(run.info.run_id, "texts/sample/step-00000004.txt")
    assert Path(file).read_text() == "<b>größe</b>\n"
    for key, value in (("sample", "<b>größe</b>\n"), ("user/_step", 7)):
        assert [(row["step"], row[key]) for row in other["history"] if key in row] == [(4, value)]


def test_trackers_that_hang_or_refuse_cost_nothing_and_are_reported_once(
    online_wandb, capsys, monkeypatch
):
    online_wandb.refuses_data = True
    assert fit(report_to="wandb", name="refused").steps == 30
    assert capsys.readouterr().err.count("reporting to W&B failed") == 1

    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert fit(report_to="mlflow", storage_timeout=0.5).steps == 30
    assert capsys.readouterr().err.count("reporting to MLflow failed (it did not answer") == 1
    assert runs.checkpoints("run") == runs.checkpoints("refused") == [10, 20, 30]
    assert client_processes() == []


def test_a_client_that_dies_midway_is_reported_once(capsys):
    def schedule(step, total):
        if step == 5:
            wait_for(client_processes)[0].kill()
        return 1.0

    fit(dataclasses.replace(troubled.recipe, schedule=schedule), report_to="wandb")
    assert capsys.readouterr().err.count("reporting to W&B failed") == 1
    assert runs.checkpoints("run") == [10, 20, 30]


def test_a_missing_client_is_refused_before_training(monkeypatch):
    Path("wandb").mkdir()  # left by an earlier run, and no package
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [os.getcwd()])
    with pytest.raises(ray_ddp.InputError, match=r"pip install .*\[wandb\]"):
        fit(report_to="wandb")
    assert not Path("runs/run").exists()


def test_ways_to_name_trackers():
    Path("list.yaml").write_text("report-to: [wandb, mlflow]")
    for given in ("mlflow,wandb", "WandB, mlflow", read_settings("list.yaml")["report_to"]):
        assert Config(report_to=given).report_to == ("mlflow", "wandb")
    assert Config(report_to="none").report_to == Config(report_to=[]).report_to == ()
    for wrong in ("tensorboard", "", "wandb,none", True):
        with pytest.raises(ray_ddp.InputError, match="--report-to must be mlflow, wandb"):
            Config(report_to=wrong)


@pytest.mark.ray
def test_a_joined_cluster_gets_the_variables_and_the_driver_sends_a_finished_run(
    ray_address, in_mlflow, online_wandb
):
    flags = troubled.flags("run", "--address", ray_address, "--epochs", "1")
    train(*flags, "--report-to", "mlflow").wait()
    assert "Already finished" in train(*flags, "--report-to", "mlflow,wandb").wait()
    [run], [other] = in_mlflow(), online_wandb.runs.values()
    assert (run.info.status, other["exit_code"]) == ("FINISHED", 0)
    assert in_mlflow.history(run, "val_loss") == column("run", "val_loss")
    assert rows_in(other["history"]) == runs.metrics("run")
