"""What the images recipe takes from a torchvision model's weights."""

import json
import socket
from pathlib import Path

import pytest
import torchvision
from torchvision.models import EfficientNet_V2_L_Weights, WeightsEnum

import ray_ddp
from ray_ddp.data import download
from ray_ddp.recipes import images
from tests.pictures import class_folders

IMAGES = {"data": "photos", "launcher": "inline", "image_size": 32, "batch_size": 4}


@pytest.fixture(autouse=True)
def photos(in_own_folder):
    class_folders(Path("photos"))


def test_a_model_gets_its_weights_mean_and_an_earlier_run_keeps_imagenets(monkeypatch):
    def small(name, weights, **options):
        return torchvision.models.squeezenet1_1()

    monkeypatch.setattr(torchvision.models, "get_model", small)
    settings = IMAGES | {"model": "efficientnet_v2_l", "pretrained": True}
    new = ray_ddp.load_run(ray_ddp.fit("images", max_steps=1, **settings))
    assert list(new.info.mean) == list(EfficientNet_V2_L_Weights.DEFAULT.transforms().mean)

    earlier = dict(images.recipe.options)
    del earlier["imagenet_statistics"]
    with monkeypatch.context() as patch:
        patch.setitem(vars(images.recipe), "options", earlier)
        begun = ray_ddp.fit("images", name="old", max_steps=1, **settings)
    for file in Path(begun.path).rglob("config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 3}))
    for steps in (1, 2, 3):
        run = ray_ddp.load_run(ray_ddp.fit("images", name="old", max_steps=steps, **settings))
        assert list(run.info.mean) == images.IMAGENET.mean
        assert run.options["imagenet_statistics"] and begun.steps == 1


def test_a_vision_transformer_is_built_for_the_runs_size(monkeypatch):
    build = torchvision.models.vision_transformer._vision_transformer
    tiny = {"num_layers": 1, "hidden_dim": 16, "mlp_dim": 16}
    monkeypatch.setattr(
        torchvision.models.vision_transformer,
        "_vision_transformer",
        lambda **all: build(**all | tiny),
    )
    run = ray_ddp.fit("images", max_steps=1, **IMAGES | {"model": "vit_h_14", "image_size": 28})
    assert ray_ddp.load_model(run).image_size == 28
    with pytest.raises(ray_ddp.InputError, match="a multiple of 14"):
        ray_ddp.fit("images", model="vit_h_14", **IMAGES)


def test_a_silent_server_ends_the_download_of_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/weights.pth"
        monkeypatch.setattr(WeightsEnum, "url", url)
        with pytest.raises(ray_ddp.InputError, match=r"cannot download the weights.*timed out"):
            ray_ddp.fit("images", pretrained=True, **IMAGES)
