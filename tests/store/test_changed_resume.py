"""A resume with other code, settings or length is named, and spoils nothing that the run had."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import ray_ddp
from ray_ddp import Callback, TrainingError
from ray_ddp.checkpoint.manifest import Checkpoints
from ray_ddp.startup.resume import stored_run
from ray_ddp.store.folder import open_folder
from tests import runs
from tests.processes import ROOT
from tests.store import small
from tests.store.small import At, fit
from tests.store.test_nothing_destroyed import assert_refused, crash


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
    assert "code has changed since the run was saved (mine.py)" in capsys.readouterr().out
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
        assert ("code has changed" in capsys.readouterr().out) == named


def test_other_settings_at_a_resume_are_named(capsys):
    fit(max_steps=5)
    assert_refused("best: was None, now 'min:loss'", best="min:loss")
    assert_refused("--init-from elsewhere.pt would not be used", init_from="elsewhere.pt")
    allowed = {"init_from": "elsewhere.pt", "allow_inexact": True}
    result = fit(best="max:accuracy", micro_batch_size=2, max_steps=6, **allowed)
    output = "".join(capsys.readouterr())
    assert result.summary["allow_inexact"]
    assert "--micro-batch-size is now 2, not 8" in output
    assert not fit().summary["allow_inexact"]
    settings = json.loads(Path("runs/run/config.json").read_text())["settings"]
    assert (settings["init_from"], settings["micro_batch_size"]) == (None, 2)


def test_a_resume_that_cannot_give_what_is_asked_for_is_refused():
    with pytest.raises(TrainingError):
        fit(callbacks=[small.At(6, lambda: 1 / 0)], reproducible=True)
    assert_refused("beyond the 4 that are asked for.*--allow-inexact", epochs=1)
    identity = json.loads(Path("runs/run/config.json").read_text())
    identity["settings"]["shard"] = "full"
    with pytest.raises(ray_ddp.InputError, match="--shard full would end"):
        stored_run(Checkpoints(open_folder("runs/run")), identity)
    assert fit(epochs=1, allow_inexact=True).steps > 4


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
