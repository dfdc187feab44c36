import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ray_ddp
from ray_ddp.checkpoint.manifest import Checkpoints
from ray_ddp.runs import main
from ray_ddp.store import lock
from ray_ddp.store.folder import open_folder
from tests import runs, troubled
from tests.processes import ROOT, Process, train

RELEASED = ROOT / "tests/fixtures"


@pytest.fixture
def table(capsys):
    def read(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        printed = capsys.readouterr()
        read.notes = printed.err
        heading, *lines = (re.split(r"  +", line) for line in printed.out.splitlines())
        return {line[0]: dict(zip(heading[1:], line[1:], strict=True)) for line in lines}

    return read


def fit(name, recipe=troubled.recipe, **settings):
    ray_ddp.fit(recipe, launcher="inline", name=name, **settings)


def values(run, key):
    return [row[key] for row in runs.metrics(run) if key in row]


def edit_config(run, change):
    file = Path("runs", run, "config.json")
    config = json.loads(file.read_text())
    change(config)
    file.write_text(json.dumps(config))


def test_the_best_score_and_only_the_settings_that_differ(table):
    fit("a", lr=0.01, num_workers=1, log_every=3)
    fit("b", dataclasses.replace(troubled.recipe, best="max:loss"), lr=0.02, width=4, timeout=99)
    fit("c", dataclasses.replace(troubled.recipe, best="min:loss"), lr=0.01)
    fit(
        "d",
        dataclasses.replace(troubled.recipe, data=lambda _: (troubled.Noisy(115, 1), None)),
        lr=0.01,
    )
    assert max(values("b", "val_loss")) != values("b", "val_loss")[-1]
    same = {"status": "finished", "steps": "30", "--lr": "0.01", "--width": "6"}
    before = runs.contents("")
    assert table() == {
        "a": same | {"best": f"val_accuracy {max(values('a', 'val_accuracy')):.2%}"},
        "b": same
        | {"best": f"val_loss {max(values('b', 'val_loss')):.5g}", "--lr": "0.02", "--width": "4"},
        "c": same | {"best": f"val_loss {min(values('c', 'val_loss')):.5g}"},
        "d": same | {"best": "-"},
    }
    assert runs.contents("") == before


def test_the_recipes_rule_names_one_of_two_equal_scores(table):
    def step(model, batch):
        loss = troubled.loss(model(batch[0]), batch[1])
        return loss, len(batch[1]), {"accuracy": 0.5, "f1": 0.5}

    fit("a", dataclasses.replace(troubled.recipe, step=step, loss=None, best="max:f1"), epochs=1)
    assert table()["a"]["best"] == "val_f1 0.5"


def test_released_runs_beside_a_new_one(table, monkeypatch):
    shutil.copytree(RELEASED / "format-1-stopped", "old")
    monkeypatch.setenv("RAY_DDP_STORAGE", "old")
    found = table()
    assert set(found) == {path.name for path in Path("old").iterdir() if path.is_dir()}
    accuracy = max(values(Path("old/seeded").absolute(), "val_accuracy"))
    assert found["seeded"]["best"] == f"val_accuracy {accuracy:.2%}"
    assert (found["future-names"]["steps"], found["future-names"]["--option steps"]) == ("6", "7")
    assert {run["status"] for run in found.values()} == {"stopped"}

    shutil.copytree(RELEASED / "format-1", "runs/old")
    settings = json.loads(Path("runs/old/config.json").read_text())["settings"]
    names = "epochs", "batch_size", "micro_batch_size", "max_steps", "precision"
    kept = {name: settings[name] for name in names}
    fit("new", "digits", storage_path="runs", **kept)
    assert list(table("runs")["old"]) == ["status", "steps", "best"]
    assert list(table("runs/old")) == ["old"]


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_run_is_running_only_while_its_lock_is_held(table, where, request, monkeypatch):
    storage = request.getfixturevalue("s3")[2] if where == "s3" else "runs"
    troubled.order("hang-0-25")
    process = train(*troubled.flags("run", "--launcher", "inline", "--storage-path", storage))
    process.wait_for(Path("orders/hanging").exists)
    checkpoints = Checkpoints(open_folder(storage, "run"))
    process.wait_for(lambda: 20 in checkpoints.manifests())
    assert {"status": "running", "steps": "20"}.items() <= table(storage)["run"].items()
    process.kill()
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.01)
    assert table(storage)["run"]["status"] == "crashed"


def test_damaged_and_foreign_folders(table):
    damage = {
        "cut": ("config.json", '{"format_v'),
        "newer": ("config.json", '{"format_version": 99, "settings": {}}'),
        "hollow": ("config.json", '{"format_version": 1, "settings": 3}'),
        "no-summary": ("summary.json", "[1"),
        "no-manifest": ("checkpoints/step-00000012/manifest.json", "{}"),
        "no-recipe": ("recipe.zip", "not code"),
    }
    for name, (file, content) in damage.items():
        shutil.copytree(RELEASED / "format-1", f"runs/{name}")
        Path("runs", name, file).write_text(content)
    Path("runs/foreign").mkdir()
    Path("runs/foreign/config.json").write_text('{"model_type": "bert"}')
    Path("runs/empty").mkdir()
    Path("runs/notes.txt").touch()
    found = table()
    assert {name: run["status"] for name, run in found.items()} == {
        **dict.fromkeys(("cut", "newer", "hollow"), "unreadable"),
        **dict.fromkeys(("no-manifest", "no-recipe"), "finished"),
        "no-summary": "unknown",
    }
    assert found["no-manifest"]["best"] == "-"
    assert "Upgrade ray_ddp" in table.notes


def test_users_text_stays_text():
    for name in ("plain", "[red]\x1b[2J\n"):
        shutil.copytree(RELEASED / "format-1", f"runs/{name}")
    edit_config("plain", lambda c: c["settings"]["options"].update({"\x07": "\x9b1m\u202e"}))
    output = Process("ray_ddp.runs").wait()
    assert [line.isprintable() for line in output.splitlines()] == [True] * 3
    assert r"[red]\x1b[2J\n" in output


def test_no_runs_is_an_error_and_help_imports_no_torch():
    assert "there are no runs in" in Process("ray_ddp.runs", "absent").wait(2)
    assert not Path("absent").exists()
    command = [sys.executable, "-X", "importtime", "-m", "ray_ddp.runs", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "STORAGE" in done.stdout
    assert not re.search(r"\| +(torch|ray|numpy)$", done.stderr, re.M)
