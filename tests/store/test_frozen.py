"""Frozen weights are stored once, no change to them is lost, and other ones are refused."""

import copy
import dataclasses
import functools
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ray_ddp
from ray_ddp import evaluate
from ray_ddp.checkpoint import frozen
from ray_ddp.errors import InputError
from tests import runs
from tests.processes import ROOT, run_ranks, start_ranks
from tests.store import backbone, small

same_bits = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def fit(name="run", model=backbone.model, **settings):
    return small.fit_quickly(name, dataclasses.replace(backbone.recipe, model=model), **settings)


def stored():
    return sorted(Path("runs/run/frozen").glob("*"))


def manifest(step):
    return json.loads(Path(f"runs/run/checkpoints/step-{step:08d}/manifest.json").read_text())


def assert_refused(match, **settings):
    before = runs.contents("run")
    with pytest.raises(InputError, match=match):
        fit(**settings)
    with pytest.raises(InputError, match=match):
        ray_ddp.load_run("runs/run")
    assert runs.contents("run") == before


class Keeps(ray_ddp.Callback):
    def after_evaluation(self, run):
        torch.save(run.model.state_dict(), f"seen-{run.step}.pt")


@pytest.mark.parametrize("ema", [None, pytest.param(0.5, marks=pytest.mark.slow)])
def test_checkpoints_are_small_and_resume_and_load(ema, capsys):
    fit("whole", ema=ema, callbacks=[Keeps()])
    fit(max_steps=6, ema=ema)
    (file,) = stored()
    written = file.stat()
    fit(ema=ema)
    runs.assert_same_bits("run", "whole")
    assert stored() == [file] and file.stat().st_mtime_ns == written.st_mtime_ns
    assert written.st_size < 140_000  # the tied weight is there once
    last = Path("runs/run/checkpoints/step-00000012/model.pt")
    assert last.stat().st_size < 10_000 and "frozen" in manifest(12)
    backbone.Model().load_state_dict(runs.weights("run"))
    with pytest.raises(RuntimeError):
        backbone.Model().load_state_dict(torch.load(last), strict=False)

    saved = ray_ddp.load_run("runs/run")
    step = int(Path(saved.weights_file).parent.name[5:])
    same_bits(saved.model.state_dict(), torch.load(f"seen-{step}.pt"))
    capsys.readouterr()
    evaluate.main(["runs/run", "--weights", "last"])
    assert f"loss {runs.summary('run')['val_loss']:.4f}" in capsys.readouterr().out


def test_little_that_is_frozen_stays_in_format_1():
    def model(_):
        return nn.Sequential(nn.Linear(4, 99).requires_grad_(False), nn.Linear(99, 3))

    fit(model=model, max_steps=1)
    assert not stored() and "frozen" not in manifest(1)


class Changes(ray_ddp.Callback):
    def __init__(self, how):
        self.how = how

    def after_step(self, run):
        if self.how == "thaws":
            run.model.first.requires_grad_(run.step == 2)
        else:
            getattr(run.model, self.how).weight.data[0, 0] += 1e-3


@pytest.mark.parametrize("how", ["thaws", "first", pytest.param("middle", marks=pytest.mark.slow)])
def test_a_change_without_a_gradient_is_kept(how):
    fit("whole", callbacks=[Changes(how), Keeps()])
    fit(max_steps=8, callbacks=[Changes(how)])
    same_bits(ray_ddp.load_model("runs/run", "last").state_dict(), torch.load("seen-8.pt"))
    assert not torch.equal(*(torch.load(f"seen-{n}.pt")["norm.running_mean"] for n in (4, 8)))
    fit(callbacks=[Changes(how)])
    runs.assert_same_run("run", "whole")
    assert bool(stored()) == (how != "middle")  # which is nearly all of it


def test_a_save_takes_no_digest_of_a_weight_that_has_matched_before(monkeypatch):
    taken, digest = [], frozen._digest
    monkeypatch.setattr(frozen, "_digest", lambda tensor: taken.append(1) or digest(tensor))
    for launches, last in enumerate((4, 8), 1):
        fit(max_steps=last, checkpoint_every=1)
        assert 0 < len(taken) <= launches * len(manifest(last)["frozen"]["tensors"])


def test_init_from_gives_the_frozen_weights_too():
    fit("source", seed=5, max_steps=4)
    source = runs.weights("source")
    file = "runs/source/checkpoints/step-00000004/model.pt"
    for name, origin in (("run", "runs/source"), ("other", file)):
        fit(name, init_from=origin, max_steps=1)
    shutil.copy(file, "copied.pt")
    with pytest.raises(InputError, match="leaves out its run's frozen weights"):
        fit("third", init_from="copied.pt")
    shutil.rmtree("runs/source")
    for name in ("run", "other"):
        fit(name, max_steps=2)
        same_bits(ray_ddp.load_model(f"runs/{name}").middle.weight.data, source["middle.weight"])


def damage(fault):
    (file,) = stored()
    if fault == "is missing":
        file.unlink()
    else:
        torch.save({name: value + 1 for name, value in torch.load(file).items()}, file)


def stop_at_5(**settings):
    with pytest.raises(ray_ddp.TrainingError):
        fit(callbacks=[small.At(6, lambda _: 1 / 0)], **settings)


@pytest.mark.parametrize("fault", ["is missing", "has changed"])
def test_a_lost_copy_that_model_cannot_give_is_refused(fault):
    stop_at_5(model=unseeded)
    (file,) = stored()
    content = file.read_bytes()
    damage(fault)
    before = runs.contents("run")
    with pytest.raises(InputError, match=f"{file.name}.*{fault}.*Restore"):
        fit(model=unseeded)
    assert runs.contents("run") == before
    file.write_bytes(content)
    fit(model=unseeded)


@pytest.mark.parametrize("fault", ["is missing", "has changed"])
def test_a_lost_copy_is_rebuilt_from_the_model(fault):
    fit("whole", model=skips_the_download)
    stop_at_5(model=skips_the_download)
    (file,), last = stored(), ray_ddp.load_model("runs/run", "last").state_dict()
    content = file.read_bytes()
    damage(fault)
    same_bits(ray_ddp.load_model("runs/run", "last").state_dict(), last)
    fit("other", model=skips_the_download, init_from="runs/run", max_steps=1)
    fit(model=skips_the_download)
    runs.assert_same_bits("run", "whole")
    assert file.read_bytes() == content


@pytest.mark.parametrize("fault", ["is missing", "has changed"])
def test_a_copy_that_is_lost_under_a_live_run_does_not_end_it(fault):
    fit(model=unseeded, max_steps=8, callbacks=[small.At(7, lambda _: damage(fault))])
    assert "frozen" not in manifest(8)
    fit(model=unseeded, max_steps=9)


def test_a_replaced_base_model_is_refused_and_rounding_is_not():
    base = nn.Linear(176, 176).state_dict()
    torch.save(base, "base.pt")
    fit(max_steps=5)
    edited = copy.deepcopy(base)
    edited["weight"][3, 7] += 1e-3
    torch.save(edited, "base.pt")
    assert_refused("frozen weights.*changed.*middle.weight")
    torch.save({name: value.nextafter(value * 2) for name, value in base.items()}, "base.pt")
    fit(max_steps=6)
    same_bits(runs.weights("run")["middle.weight"], base["weight"])

    # As a run of an earlier release, which has nothing to compare with.
    torch.save(edited, "base.pt")
    for file in map(Path, ("runs/run/config.json", "runs/run/backup/config.json")):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"frozen": None}))
    fit()


def test_other_seeded_weights_are_refused_unless_the_library_is_another():
    def model(info):
        torch.rand(1)
        return backbone.model(info)

    fit(max_steps=5)
    with pytest.raises(InputError, match="frozen weights"):
        fit(model=model)
    config = Path("runs/run/config.json")
    config.write_text(config.read_text().replace('"torch 2.', '"torch 1.'))
    fit(model=model)


def skips_the_download(info):
    network = backbone.Model()
    if not dataclasses.replace(info).restoring:
        network.middle.weight.mul_(2)
    return network


def unseeded(_):
    network = backbone.Model()
    network.middle.weight.copy_(torch.tensor(np.random.default_rng().normal(0, 0.1, (176, 176))))
    return network


def made_outside():
    network = backbone.Model()
    network.middle.weight.normal_(0, 0.1, generator=torch.Generator().manual_seed(torch.seed()))
    return lambda _: copy.deepcopy(network)


@pytest.mark.parametrize("make", [lambda: skips_the_download, lambda: unseeded, made_outside])
def test_a_model_that_cannot_be_compared_gets_the_stored_weights(make):
    fit(model=make(), max_steps=5)
    first = runs.weights("run")["middle.weight"]
    fit(model=make())
    same_bits(runs.weights("run")["middle.weight"], first)
    loaded = ray_ddp.load_model("runs/run", recipe=dataclasses.replace(small.recipe, model=make()))
    same_bits(loaded.middle.weight.data, first)


def test_only_our_unused_files_are_removed():
    fit(max_steps=2)
    (file,) = stored()
    for name in ("notes.txt", f"weights-{'0' * 16}.pt", f".{file.name}.0123abcd.part"):
        file.with_name(name).write_text("left")
    fit(max_steps=3)
    assert stored() == [file.with_name("notes.txt"), file]


def test_the_first_run_of_format_2_resumes():
    shutil.copytree(ROOT / "tests/fixtures/format-2", "runs/run")
    same_bits(ray_ddp.load_model("runs/run", trust_code=True).state_dict(), runs.weights("run"))
    fit()
    fit("whole")
    torch.testing.assert_close(runs.weights("run"), runs.weights("whole"), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_on_s3(s3):
    fit("whole")
    fit(storage_path=s3[2], max_steps=5)
    fit(storage_path=s3[2])
    objects = s3[0].list_objects_v2(Bucket=s3[1])["Contents"]
    large = [each["Key"].split("/")[2] for each in objects if each["Size"] > 100_000]
    assert large.count("frozen") == 1 and "checkpoints" not in large
    loaded = ray_ddp.load_model(s3[2].replace("?", "/run?"), "last")
    same_bits(loaded.state_dict(), runs.weights("whole"))


@pytest.mark.slow
def test_a_survivor_saves_a_small_checkpoint():
    flags = ["--recipe", backbone.FILE, "--micro-batch-size", 4, "--name"]
    first, second = start_ranks(2, *flags, "run", DIE_AT=6)
    first.wait(-signal.SIGKILL)
    second.wait(1)
    assert "frozen" in manifest(6)
    torch.save(nn.Linear(176, 176).state_dict(), "base.pt")
    before = runs.contents("run")  # with the dead rank's lock, which the next launch removes
    assert "frozen weights" in run_ranks(2, *flags, "run", expected=2)
    assert runs.contents("run") == {k: v for k, v in before.items() if "lock" not in k.name}
    Path("base.pt").unlink()
    for name in ("run", "whole"):
        run_ranks(2, *flags, name)
    runs.assert_same_bits("run", "whole")
