"""Foreign folders, damaged files, lost locks, and mistakes at a resume."""

import dataclasses
import errno
import fcntl
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ray_ddp
from ray_ddp import Callback, InputError, StorageError, TrainingError
from ray_ddp.store import lock
from ray_ddp.store.folder import DiskFolder, open_folder
from tests import runs
from tests.processes import ROOT
from tests.store import small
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


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.extra = {np.int64(3): (np.float32(0.1), np.arange(6, dtype=np.uint16).reshape(2, 3))}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        assert repr(state) == repr(self.extra)


class Momentum(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            speed = self.state[parameter].get("speed", 0) * self.param_groups[0]["weight_decay"]
            self.state[parameter]["speed"] = speed = speed + parameter.grad.numpy()
            parameter.data -= 0.1 * torch.from_numpy(speed)


class Keeping(Callback):
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        assert repr(state["value"]) == repr(self.value)


def test_numpy_values_are_stored_plainly_and_come_back():
    values = [np.random.RandomState(0).get_state(), np.array(["a", "bc"]), np.bool_(True)]
    values += [np.array(1.5), np.zeros((0, 2), ">f4"), np.dtype("i2"), np.float16(0.3)]
    recipe = dataclasses.replace(
        small.recipe,
        model=lambda _: Counting(),
        optimizer=lambda parameters, lr: Momentum(parameters, lr, weight_decay=np.float64(0.9)),
    )
    for name, stop in (("whole", None), ("run", 6), ("run", None)):
        fit(name, recipe, callbacks=[Keeping(values)], max_steps=stop)
    for file in Path("runs").rglob("*.pt"):
        torch.load(file, weights_only=True)
    assert torch.equal(runs.weights("run")["weight"], runs.weights("whole")["weight"])
    ray_ddp.load_model("runs/run")
    with pytest.raises(InputError, match="the state of callback Keeping holds a numpy"):
        fit("objects", callbacks=[Keeping(np.array([Path()])), At(1, crash)])


def test_each_checkpoint_keeps_its_code(capsys):
    source = Path(small.FILE).read_text()
    Path("mine.py").write_text(source)
    fit(recipe="mine.py")
    inputs = torch.randn(5, 4)
    outputs, summary = ray_ddp.load_model("runs/run")(inputs), runs.summary("run")

    Path("mine.py").write_text(source.replace("callbacks=[]", "callbacks=[At(13, lambda: 0)]"))
    with pytest.raises(TrainingError):
        fit(recipe="mine.py", epochs=4)
    assert runs.summary("run") == summary

    Path("mine.py").write_text(source.replace("return super()", "return -10 * super()"))
    capsys.readouterr()
    fit(recipe="mine.py", epochs=4)
    assert "code has changed since the run was saved (mine.py)" in capsys.readouterr().err
    assert torch.equal(ray_ddp.load_model("runs/run")(inputs), outputs)
    last = runs.weights("run")
    expected = -10 * nn.functional.linear(inputs, last["weight"], last["bias"])
    assert torch.equal(ray_ddp.load_model("runs/run", "last")(inputs), expected)


def test_a_released_runs_checkpoints_keep_their_code():
    shutil.copytree(ROOT / "tests/fixtures/format-1", "runs/run")
    Path("mine.py").write_text("from ray_ddp.recipes.digits import recipe")
    fit(recipe="mine.py", max_steps=13)
    config = json.loads(Path("runs/run/config.json").read_text())
    kept = Path("runs/run", config["older_code"]["file"]).read_bytes()
    assert kept == (ROOT / "tests/fixtures/format-1/recipe.zip").read_bytes()


def test_an_edit_to_an_objects_function_is_named_and_nothing_else(capsys):
    def with_loss(source):
        loss = eval(
            f"lambda outputs, targets: {source}", {"F": nn.functional, "__name__": "notebook"}
        )
        return dataclasses.replace(small.recipe, loss=loss)

    for steps, factor, named in ((1, 1, False), (2, 1, False), (3, 2, True)):
        fit(recipe=with_loss(f"{factor} * F.cross_entropy(outputs, targets)"), max_steps=steps)
        assert ("code has changed" in capsys.readouterr().err) == named


def test_other_settings_at_a_resume_are_named(capsys):
    fit(max_steps=5)
    assert_refused("best: was None, now 'min:loss'", best="min:loss")
    fit(best="max:accuracy", init_from="elsewhere.pt", micro_batch_size=2, max_steps=6)
    output = "".join(capsys.readouterr())
    assert "--init-from elsewhere.pt is not used" in output
    assert "--micro-batch-size is now 2, not 8" in output
    fit()
    settings = json.loads(Path("runs/run/config.json").read_text())["settings"]
    assert (settings["init_from"], settings["micro_batch_size"]) == (None, 2)


def test_a_model_is_told_that_a_resume_will_replace_its_weights():
    told = []

    def model(info):
        told.append(info.restoring)
        return small.Model(4, 3)

    for steps, expected in ((2, False), (4, True)):
        told.clear()
        fit(recipe=dataclasses.replace(small.recipe, model=model), max_steps=steps)
        assert set(told) == {expected}


def test_the_first_length_brings_back_the_first_schedule(capsys):
    cosine = {"schedule": "cosine", "log_every": 1}
    fit("whole", **cosine)
    fit(max_steps=5, **cosine)
    fit(max_steps=6, epochs=30, **cosine)
    fit(**cosine)
    assert "the schedule now spans 12 steps, not 120" in capsys.readouterr().out
    rates = [[row["lr"] for row in runs.metrics(name)[6:]] for name in ("run", "whole")]
    assert rates[0] == rates[1]


@pytest.mark.parametrize("mistake", ["length", "code"])
def test_the_checkpoint_before_a_mistake_stays_and_gives_the_intended_run(mistake):
    source, settings = Path(small.FILE).read_text(), {"schedule": "cosine", "keep_checkpoints": 1}
    Path("mine.py").write_text(source)
    fit("whole", "mine.py", **settings)
    fit(recipe="mine.py", max_steps=5, **settings)
    if mistake == "code":
        Path("mine.py").write_text(source.replace("return super()", "return -super()"))
    fit(recipe="mine.py", epochs=30 if mistake == "length" else 3, max_steps=11, **settings)
    Path("mine.py").write_text(source)
    for step in runs.checkpoints("run"):
        if step > 5:
            shutil.rmtree(f"runs/run/checkpoints/step-{step:08d}")
    fit(recipe="mine.py", **settings)
    runs.assert_same_bits("run", "whole")


def test_a_result_that_has_lost_its_summary_outlasts_a_longer_run():
    fit()
    weights = Path("runs/run/model.pt").read_bytes()
    Path("runs/run/summary.json").unlink()
    fit(epochs=8)
    assert Path("runs/run/backup/finished-00000012/model.pt").read_bytes() == weights


def test_a_finished_result_outlasts_a_longer_run():
    fit(keep_checkpoints=1)
    summary, weights = runs.summary("run"), runs.weights("run")
    best = ray_ddp.load_run("runs/run").weights_file
    with pytest.raises(TrainingError):
        fit(epochs=100, keep_checkpoints=1, callbacks=[At(30, crash)])
    assert_refused("finished at step 12", epochs=4)
    assert fit().summary == runs.summary("run") == summary
    assert ray_ddp.load_run("runs/run").weights_file == best
    for found in (runs.weights("run"), ray_ddp.load_model("runs/run", "last").state_dict()):
        torch.testing.assert_close(found, weights, rtol=0, atol=0)
    fit(epochs=9)
    archived = torch.load("runs/run/backup/finished-00000012/model.pt", weights_only=True)
    torch.testing.assert_close(archived, weights, rtol=0, atol=0)


class Peaking(Callback):
    def after_evaluation(self, run):
        run.scores["peak"] = -abs(run.step - 5)


def test_a_stop_in_mid_epoch_does_not_stay_the_best():
    settings = {"callbacks": [Peaking()], "best": "max:peak", "keep_checkpoints": 1}
    fit(max_steps=5, **settings)
    assert "step-00000005" in ray_ddp.load_run("runs/run").weights_file
    fit(**settings)
    assert "step-00000004" in ray_ddp.load_run("runs/run").weights_file
    assert runs.checkpoints("run") == [4, 12]


def test_an_early_stop_names_what_continues_it(capsys):
    for _ in range(2):
        fit(callbacks=[Peaking()], best="max:peak", early_stop_patience=1)
    assert "A higher --early-stop-patience continues it" in capsys.readouterr().out
