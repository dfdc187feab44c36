"""Trials of a script, which have one working folder, without Ray."""

import dataclasses
import functools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import ray_ddp
from ray_ddp.config import Config, TrialInfo
from ray_ddp.launch.fit import launch, with_recipe
from ray_ddp.launch.spec import LaunchRequest
from ray_ddp.launch.steering import Steering
from tests.sweeps import small


def trial(labels, before=lambda: None, after=lambda: None, **settings):
    def loop():
        before()
        run = ray_ddp.start(model=(net := small.model()))
        for _ in run.steps(1):
            net(torch.eye(4)).sum().backward()
        after()

    given, script = with_recipe(loop, {"launcher": "inline", "name": labels[0]} | settings)
    config = dataclasses.replace(Config.from_settings(given), trial=TrialInfo(labels=tuple(labels)))
    with (steering := Steering()).by(lambda event: True):
        launch(LaunchRequest(config, script, steering=steering))


def by_rename(name, value):
    Path(f"{value}.tmp").write_text(str(value))
    os.replace(f"{value}.tmp", name)


def by_folder(name, value):
    Path(f"{value}.new").mkdir()
    np.save(f"{value}.new/x.npy", value)
    os.rename(f"{value}.new", name)


WAYS = {
    "numpy": (np.save, np.load),
    "rename": (by_rename, lambda name: int(Path(name).read_text())),
    "folder": (by_folder, lambda name: np.load(f"{name}/x.npy")),
    "safetensors": (
        lambda name, value: safetensors.torch.save_file({"x": torch.tensor(value)}, name),
        lambda name: safetensors.torch.load_file(name)["x"],
    ),
    "safe_open": (
        lambda name, value: safetensors.torch.save_file({"x": torch.tensor(value)}, name),
        lambda name: safetensors.safe_open(name, "pt").get_tensor("x"),
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_no_trial_reads_a_file_that_another_has_written(way):
    (save, load), read = WAYS[way], []

    def reload(name, value):
        save(name, value)
        read.append(load(name))

    trial("a", after=lambda: reload("best.npy", 1))
    with pytest.raises(ray_ddp.InputError, match=r"shares .*best\.npy.* with a"):
        trial("b", after=lambda: reload("best.npy", 2))
    assert load("best.npy") == 1
    with pytest.raises(ray_ddp.InputError, match=r"shares .*best\.npy.* with "):
        trial("c", after=lambda: read.append(load("best.npy")))
    trial("d", after=lambda: reload("best-3.npy", 3))
    trial("e", after=lambda: read.append(load("best.npy")), allow_inexact=True)
    assert read == [1, 3, 1]


def test_a_paused_trial_is_refused_once_another_has_replaced_its_file(s3):
    paused = functools.partial(trial, storage_path=s3[2])
    paused("a", after=lambda: np.save("best.npy", 1))
    paused("b", after=lambda: np.save("best.npy", 2))
    with pytest.raises(ray_ddp.InputError, match=r"shares .*best\.npy with b"):
        paused("a", after=lambda: np.load("best.npy"))


def test_trials_share_prepared_data_caches_and_files_that_none_reads():
    read = []

    def prepare():
        if not Path("data.npy").exists():
            np.save("data.npy", 7)

    def report():
        Path("loss.txt").write_text("0.1")
        Path(os.devnull).write_text(Path(os.devnull).read_text())
        Path(".cache").mkdir(exist_ok=True)
        np.save(".cache/fonts.npy", 8)
        read.extend([np.load("data.npy"), np.load(".cache/fonts.npy")])

    for label in "ab":
        trial(label, prepare, report)
    assert read == [7, 8, 7, 8]


@pytest.mark.parametrize("move", ["", "copy", "replace"])
def test_trials_that_save_to_one_file_by_torch_each_load_their_own(move):
    read = []

    def save(label):
        torch.save(label, "last.pt" if move else "best.pt")
        if move:
            {"copy": shutil.copy, "replace": os.replace}[move]("last.pt", "best.pt")
        assert Path("last.pt").exists() == (move == "copy")

    for label in "ab":
        trial(label, after=functools.partial(save, label))
    for labels in ("a", "b", "ca"):
        trial(labels, after=lambda: read.append(torch.load("best.pt")), name=f"{labels}-again")
    assert read == ["a", "b", "a"]
    assert [torch.load(name) for name in ("best.a.pt", "best.pt")] == ["a", "b"]
    with pytest.raises(ray_ddp.InputError, match=r"shares .*best\.pt with a"):
        trial("d", before=lambda: torch.load("best.pt"))
