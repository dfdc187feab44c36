import csv
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch
import torchvision
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as tv

import ray_ddp
from ray_ddp import predict
from tests import runs
from tests.pictures import class_folders
from tests.processes import Process

CLASSES = {"=1+1": (120, 120, 120), "blé": (123, 120, 120), "sky": (30, 60, 220)}
SMALL = {"image_size": 16, "launcher": "inline"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on images that are then deleted."""
    folder = tmp_path_factory.mktemp("trained")
    data = class_folders(folder / "photos", 12, CLASSES)
    result = ray_ddp.fit("images", data=data, storage_path=folder, epochs=6, batch_size=8, **SMALL)
    shutil.rmtree(data)
    return result.path


def by_hand(run, folder):
    """Paths, labels, uint8 images and scores, with torchvision's own preprocessing."""
    dataset = ImageFolder(folder, tv.pil_to_tensor)
    images = torch.stack([image for image, _ in dataset])
    inputs = tv.normalize(images / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    with torch.no_grad():
        scores = ray_ddp.load_model(run)(inputs)
    return [path for path, _ in dataset.samples], dataset.targets, images, scores


def test_evaluate_agrees_with_scikit_learn(run):
    _, labels, _, scores = by_hand(run, class_folders("new", 9, CLASSES, first_seed=99))
    output = Process("ray_ddp.evaluate", run, "--data", "new", "--output", "matrix.png").wait()
    expected = precision_recall_fscore_support(labels, scores.argmax(1), zero_division=float("nan"))
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line}
    for name, precision, recall, _, samples in zip(CLASSES, *expected, strict=True):
        shares = [f"{share:.2%}".replace("nan%", "-") for share in (precision, recall)]
        assert rows[name] == [*shares, str(samples)]
    assert Image.open("matrix.png").width > 100


def test_predict_uses_trainings_preprocessing_and_keeps_names_text(run):
    paths, _, _, scores = by_hand(run, class_folders("@new", 2, CLASSES, first_seed=99))
    Path("@new/sky/broken.png").write_text("no image")
    output = Process("ray_ddp.predict", run, "@new", "--output", "out.csv").wait(2)
    assert "broken.png" in output
    rows = list(csv.DictReader(io.StringIO(Path("out.csv").read_text("utf-8-sig"))))
    names = ["'=1+1", "blé", "sky"]
    assert [row["path"] for row in rows] == [f"'{path}" for path in paths]
    assert [row["label"] for row in rows] == [names[number] for number in scores.argmax(1)]
    confidences = [float(row["confidence"]) for row in rows]
    assert confidences == pytest.approx(scores.softmax(1).amax(1).tolist(), abs=2e-4)


def test_tables_and_arrays_of_images_need_no_labels(run):
    paths, _, images, scores = by_hand(run, class_folders("new", 2, CLASSES, first_seed=99))
    labels = [list(CLASSES)[number] for number in scores.argmax(1)]

    def predicted(*flags):
        predict.main([run, *flags, "--output", "out.parquet"])
        found = pq.read_table("out.parquet").to_pydict()
        assert found["label"] == labels
        assert found["confidence"] == pytest.approx(scores.softmax(1).amax(1).tolist(), abs=2e-4)
        return found

    Path("list.csv").write_text("id,image\n" + "".join(f"0{n},{p}\n" for n, p in enumerate(paths)))
    found = predicted("list.csv")
    assert (found["path"], found["id"]) == (paths, [f"0{n}" for n in range(6)])
    np.savez("new.npz", x_test=images.permute(0, 2, 3, 1))
    found = predicted("--data", "new.npz")
    assert (found["array"], found["index"]) == (["x_test"] * 6, list(range(6)))
    assert predicted("--data", "new", "--split", "all")["path"] == list(map(os.path.abspath, paths))


def test_read_files_takes_paths_as_text(run):
    paths, _, _, scores = by_hand(run, class_folders("new", 1, CLASSES, first_seed=99))
    saved = ray_ddp.load_run(run)
    inputs = torch.stack(list(saved.read_files([str(path) for path in paths])))
    torch.testing.assert_close(saved.model(inputs), scores, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", ["onnx", "pt2"])
def test_an_export_takes_any_batch_of_raw_images(run, kind):
    _, _, images, scores = by_hand(run, class_folders("new", 3, CLASSES))
    Process("ray_ddp.export", run, "--format", kind, "--output", f"model.{kind}").wait()
    if kind == "onnx":
        session = onnxruntime.InferenceSession("model.onnx")
        classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
        outputs = [
            torch.tensor(session.run(None, {"input": images[:n].numpy()})[0]) for n in (1, 9)
        ]
    else:
        extra = {"ray_ddp.json": ""}
        model = torch.export.load("model.pt2", extra_files=extra).module()
        classes = json.loads(extra["ray_ddp.json"])["classes"]
        outputs = [model(images[:n]) for n in (1, 9)]
    assert classes == list(CLASSES)
    torch.testing.assert_close(outputs, [scores[:1], scores], rtol=1e-3, atol=1e-3)


def test_a_wrong_folder_is_bad_input(run):
    assert f"Did you mean {run}?" in Process("ray_ddp.export", f"{run}x").wait(2)


@pytest.mark.parametrize(
    ("model", "head"),
    [
        ("squeezenet1_1", "classifier.1"),
        pytest.param("googlenet", "fc", marks=pytest.mark.slow),
        pytest.param("timm/resnet10t", "fc", marks=pytest.mark.slow),
    ],
)
def test_a_frozen_backbone_does_not_change(model, head):
    settings = {"data": class_folders("photos"), "model": model, "freeze_backbone": True}
    settings |= SMALL | {"image_size": 32, "name": "run"}
    ray_ddp.fit("images", max_steps=1, **settings)
    before = runs.weights("run")
    ray_ddp.fit("images", max_steps=2, **settings)
    changed = {name for name, value in runs.weights("run").items() if not value.equal(before[name])}
    assert changed == {f"{head}.weight", f"{head}.bias"}
    assert ray_ddp.load_model("runs/run")(torch.zeros(2, 3, 32, 32)).shape == (2, 3)


def test_pretrained_weights_are_used_and_not_needed_again(monkeypatch):
    published = torchvision.models.squeezenet1_1().state_dict()
    file = Path("hub/checkpoints", Path(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url).name)
    file.parent.mkdir(parents=True)
    torch.save(published, file)
    monkeypatch.setenv("TORCH_HOME", str(Path.cwd()))
    data = class_folders("photos")
    (data / "cat/broken.png").touch()
    settings = {"model": "squeezenet1_1", "pretrained": True, "freeze_backbone": True}
    settings |= SMALL | {"image_size": 32, "skip_bad_images": True}
    result = ray_ddp.fit("images", data=data, max_steps=1, **settings)
    file.unlink()
    assert ray_ddp.load_model(result).features[0].weight.equal(published["features.0.weight"])
    skipped = json.loads(Path(result.path, "config.json").read_text())["skipped_files"]
    assert list(skipped) == [str(data.absolute() / "cat/broken.png")]
