"""`evaluate` never takes an image that the run trained on for a held-out one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

import ray_ddp
from ray_ddp import InputError
from ray_ddp.checkpoint.run_config import read_config
from ray_ddp.inference.splits import Choice, select
from ray_ddp.launch import spec, worker
from tests.pictures import COLOURS, class_folders, picture

normalize = ray_ddp.Normalize([0.5] * 3, [0.25] * 3)
recipe = ray_ddp.Recipe(
    data=lambda path: ray_ddp.read_images(path, 16, normalize, normalize),
    model=lambda info: nn.Sequential(nn.Flatten(), nn.Linear(768, info.num_classes)),
    epochs=1,
)


def fit(given=f"{__name__}:recipe", **more):
    return ray_ddp.fit(given, data="set", name="run", launcher="inline", **more)


@pytest.fixture
def fit_as_released(monkeypatch):
    """Leaves a run as the releases did that split by position."""

    def run():
        with monkeypatch.context() as patch:
            for module in (spec, worker):
                patch.setattr(module, "inherited_settings", lambda *_: {"legacy_splits": True})
            result = fit()
        Path("runs/run/seen-images.npz").unlink()
        for file in Path("runs/run").rglob("config.json"):
            config = json.loads(file.read_text())
            del config["legacy_splits"], config["val_is_test"]
            file.write_text(json.dumps(config))
        return result

    return run


def contents(dataset):
    return {pixels.tobytes() for pixels in dataset.inputs_at(np.arange(len(dataset)))}


def on_disk(folder):
    files = Path(folder).rglob("*.png")
    return {np.asarray(Image.open(file)).transpose(2, 0, 1).tobytes() for file in files}


def scored(data=None, split=None, weights="best", built_in=False):
    run = ray_ddp.load_run("runs/run", weights)
    run.settings["recipe"] = "images" if built_in else run.settings["recipe"]
    return contents(
        select(run, read_config(run.folder), Choice(data, split, False, weights))[0].dataset
    )


def test_images_that_have_moved_to_a_held_out_folder_are_left_out():
    class_folders("set/train")
    fit()
    trained, held_out = scored(split="train"), scored()
    assert (trained | held_out, trained & held_out) == (on_disk("set"), set())
    new = on_disk(class_folders("new", first_seed=50))
    shutil.copytree("set/train", "set/val")
    shutil.copytree("set/train", "set/test")
    for file in Path("new").glob("*/*"):
        shutil.copy(file, f"set/test/{file.parent.name}/new {file.name}")
    shutil.rmtree("set/train")
    class_folders("set/train", first_seed=70)
    assert scored() == held_out
    for built_in in (False, True):
        assert scored(split="test", built_in=built_in) == new
        assert scored(split="test", weights="last", built_in=built_in) == new | held_out
    assert scored("set/test", built_in=True) == new | held_out
    assert scored("set/test", "all", built_in=True) == on_disk("set/test")


def test_a_damaged_record_is_made_again_from_unchanged_data():
    class_folders("set")
    fit()
    held_out = scored()
    Path("runs/run/seen-images.npz").write_bytes(b"PK\x03\x04 cut short")
    shutil.copytree("set", "copy")
    assert scored("copy", built_in=True) == held_out


def test_a_run_that_was_split_by_position_keeps_its_split(fit_as_released):
    class_folders("set", each=10)
    Path("set/cat/bare").write_bytes(Path("set/sky/000.png").read_bytes())  # which it passed over
    assert fit_as_released().summary["val_samples"] == 6
    held_out = scored()
    assert len(held_out) == 6
    assert held_out != contents(ray_ddp.read_images("set", 16)[1])

    added = Path("set/blé/0.png")
    picture(COLOURS["blé"], 99).save(added)
    with pytest.raises(InputError, match="may have trained on these samples"):
        scored()
    added.rename("aside.png")
    assert fit(epochs=2).summary["val_samples"] == 6
    read_before = recipe.data("set")
    assert fit(ray_ddp.Recipe(lambda path: read_before, recipe.model), epochs=3).val_loss
    trained = on_disk("set") - held_out
    Path("aside.png").rename(added)
    run = ray_ddp.load_run("runs/run", recipe=recipe)
    assert not contents(select(run, read_config(run.folder), Choice())[0].dataset) & trained


def test_a_test_folder_that_chose_the_weights_is_no_test_of_them(fit_as_released):
    class_folders("set/train")
    test = on_disk(class_folders("set/test", first_seed=50))
    fit_as_released()
    assert scored() == scored(split="test", weights="last") == test
    with pytest.raises(InputError, match="--weights last"):
        scored(split="test")
