"""Foreign folders, damaged files and lost locks."""

import errno
import fcntl
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import ray_ddp
from ray_ddp import InputError, StorageError, TrainingError
from ray_ddp.store import lock
from ray_ddp.store.folder import DiskFolder, open_folder
from tests import runs
from tests.store.small import At, fit


def put(files):
    for name, content in files.items():
        Path("runs/run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("runs/run", name).write_text(content)


def assert_refused(message, **settings):
    before = runs.contents("run")
    with pytest.raises(InputError, match=message):
        fit(**settings)
    assert runs.contents("run") == before


def crash(run):
    raise KeyError("a bug of the user's")


@pytest.mark.parametrize(
    "files",
    [
        {"checkpoints/step-00002000/model.pt": "theirs", "metrics.jsonl": "{}"},
        {".lock": ""},
        {"config.json": '{"format_version": 1, "settings": {}}'},
        {"ray.log": "my notes"},
    ],
)
def test_a_foreign_folder_is_refused_untouched(files):
    put(files)
    changed = Path("runs/run").stat().st_mtime_ns
    assert_refused("is not empty")
    assert Path("runs/run").stat().st_mtime_ns == changed


def test_litter_and_a_launch_killed_early_do_not_block_and_users_files_stay():
    owner = json.dumps({"token": "x", "host": "gone", "pid": 1})
    log = "2026-01-02 03:04:05,678 INFO ray._private.worker: Started\n"
    put({".DS_Store": "", ".lock": owner, "ray.log": log, ".config.json.part": "{"})
    fit(max_steps=1)
    theirs = ["step-00000001/notes.txt", "step-00000099/model.pt", "step-00000099/a", "README"]
    put({f"checkpoints/{name}": "mine" for name in theirs})
    fit(keep_checkpoints=1)
    assert 1 not in runs.checkpoints("run")
    assert {Path("runs/run/checkpoints", name).read_text() for name in theirs} == {"mine"}


def test_lost_checkpoints_are_never_taken_for_a_fresh_run():
    with pytest.raises(TrainingError):
        fit(callbacks=[At(6, crash)])
    Path("runs/run/summary.json").unlink()
    Path("runs/run/checkpoints").rename("scratch")
    assert_refused("no good checkpoint")
    Path("runs/run/checkpoints").symlink_to("/no/such/disk")
    assert_refused("is a link to /no/such/disk")
    Path("runs/run/checkpoints").unlink()
    Path("scratch").rename("runs/run/checkpoints")
    for pattern, message in (("manifest.json", "no good checkpoint"), ("*.json", "is not empty")):
        for file in Path("runs/run").rglob(pattern):
            file.unlink()
        assert_refused(message)


def without_a_key(file):
    document = json.loads(file.read_text())
    del document["data" if "data" in document else "stale_epochs"]
    file.write_text(json.dumps(document))


def test_damaged_files_are_made_again():
    fit()
    weights, config = runs.weights("run"), Path("runs/run/config.json").read_text()
    bundle = Path("runs/run/recipe.zip").read_bytes()
    for name in ("config.json", "summary.json", "recipe.zip", "model.pt"):
        ways = [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:100])]
        for damage in [*ways, without_a_key] if name.endswith("json") else ways:
            damage(Path("runs/run", name))
            ray_ddp.load_model("runs/run")
            assert fit().steps == runs.summary("run")["steps"] == 12
            torch.testing.assert_close(runs.weights("run"), weights, rtol=0, atol=0)
            assert json.loads(Path("runs/run/config.json").read_text())["data"]
            assert Path("runs/run/recipe.zip").read_bytes() == bundle
    shutil.rmtree("runs/run/backup")  # as in a released run
    Path("runs/run/config.json").write_text(config.replace('"steps_per_epoch"', '"other"'))
    assert_refused("has no 'steps_per_epoch'")
    fit("next", init_from="runs/run", max_steps=1)


def test_a_launch_whose_folder_was_replaced_writes_nothing_into_the_new_one():
    fit("other", lr=0.3)
    theirs = {}

    def replace(run):
        Path("runs/run").rename("runs/moved")
        Path("runs/other").rename("runs/run")
        put({".lock": json.dumps({"token": "x", "host": "h", "pid": 7}), ".ray_ddp.flock": ""})
        theirs.update(runs.contents("run"))

    with pytest.raises(StorageError, match="process 7 on h has taken it"):
        fit(callbacks=[At(1, replace)], log_every=5)
    assert runs.contents("run") == theirs


def test_a_token_guards_a_folder_whose_holder_is_dead():
    put({".lock": json.dumps({"token": "ours", "host": "gone", "pid": 1})})
    folder = open_folder("runs/run")
    lock.guard_by_token(folder, "ours")
    folder.write("a", b"")
    with pytest.raises(lock.LockLost, match="its lock is gone"):
        folder.write("b", lambda file: Path("runs/run/.lock").unlink())
    assert os.listdir("runs/run") == ["a"]


def test_a_disk_without_flock_gets_a_lease(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lock, "MISSED_RENEWALS", 1000)
    with lock.locked(open_folder("runs/run")), pytest.raises(InputError, match="already in use"):
        fit()
    assert not Path("runs/run").exists()


def test_a_finished_run_on_a_full_disk_says_so(monkeypatch):
    def write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fit()
    monkeypatch.setattr(DiskFolder, "_write", write)
    assert fit().steps == 12
    assert_refused("Free some space", epochs=4)


def test_a_log_that_is_deleted_comes_back_without_padding():
    folder = DiskFolder(Path.cwd())
    folder.append("log", b"one\n")
    Path("log").unlink()
    folder.append("log", b"two\n")
    assert Path("log").read_bytes() == b"two\n"
