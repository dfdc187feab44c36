"""Fine-tunes any torchvision or timm classifier on the user's own images."""

import http.client
from pathlib import Path
from types import ModuleType

import torch
import torchvision
from torch import nn

from ray_ddp.data.arrays import ArrayDataset
from ray_ddp.data.download import socket_timeout
from ray_ddp.data.images.sets import read_images
from ray_ddp.data.transforms import Compose, Normalize, RandomCrop, RandomHorizontalFlip
from ray_ddp.errors import InputError, suggestion
from ray_ddp.recipe import DataInfo, Recipe

IMAGENET = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def data(
    path: Path | None,
    model: str,
    image_size: int,
    flip: bool,
    skip_bad_images: bool,
    pixel_range: str | None = None,
    pretrained: bool = False,
    imagenet_statistics: bool = True,  # as for a stored recipe that has no such option
) -> tuple[ArrayDataset, ArrayDataset]:
    if path is None:
        raise InputError("the images recipe needs --data: class folders, a CSV or an .npz.")
    # First, so that a misspelt model costs no decoding.
    normalize = normalization(model, of_weights=pretrained and not imagenet_statistics)
    crop, mirror = RandomCrop(image_size, image_size // 8), RandomHorizontalFlip(0.5 * flip)
    augment = Compose([crop, mirror, normalize])
    return read_images(path, image_size, augment, normalize, skip_bad_images, pixel_range)


def normalization(model: str, of_weights: bool = False) -> Normalize:
    if not model.startswith("timm/"):
        known = torchvision.models.list_models(torchvision.models)
        if model not in known:
            hint = suggestion(model, known)
            raise InputError(f"--model {model} is not a torchvision classifier or timm/NAME.{hint}")
        if not of_weights:
            return IMAGENET
        preset = torchvision.models.get_model_weights(model).DEFAULT.transforms()
        return Normalize(preset.mean, preset.std)
    timm, name = import_timm(), model.removeprefix("timm/")
    try:
        settings = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # an unknown tag
        settings = None
    if settings is None:
        known = timm.list_models() + timm.list_pretrained()
        raise InputError(f"timm has no model {name}.{suggestion(name, known, 'timm/')}")
    return Normalize(settings.mean, settings.std)


def import_timm() -> ModuleType:
    try:
        import timm
    except ImportError:
        raise InputError("--model timm/... needs timm: pip install timm") from None
    return timm


def classifier(info: DataInfo, model: str, pretrained: bool, freeze_backbone: bool) -> nn.Module:
    build = from_timm if model.startswith("timm/") else from_torchvision
    try:
        with socket_timeout():
            network, head = build(model.removeprefix("timm/"), info, pretrained)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"cannot download the weights of {model}: {str(error).splitlines()[0]} "
            "Check the network, or pass a weights file as --init-from and drop --pretrained."
        ) from None
    if freeze_backbone:
        network.requires_grad_(False)
        head.requires_grad_(True)
        for layer in network.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.register_forward_pre_hook(keep_statistics)
    try:
        with torch.no_grad():
            network.eval()(torch.zeros(1, *info.input_shape))
    except (RuntimeError, AssertionError) as error:
        own = getattr(network, "image_size", None)
        raise InputError(
            f"{model} cannot take --image-size {info.input_shape[-1]} ({error}). "
            + (f"It takes {own}." if own else "Most models take 224.")
        ) from None
    return network


def keep_statistics(layer: nn.Module, _inputs: object) -> None:
    layer.training = False


def from_timm(name: str, info: DataInfo, pretrained: bool) -> tuple[nn.Module, nn.Module]:
    download = pretrained and not info.restoring
    network = import_timm().create_model(name, pretrained=download, num_classes=info.num_classes)
    head = network.get_classifier()
    return network, nn.ModuleList(head) if isinstance(head, tuple) else head


def from_torchvision(name: str, info: DataInfo, pretrained: bool) -> tuple[nn.Module, nn.Module]:
    weights = "DEFAULT" if pretrained and not info.restoring else None
    has_side_heads = name in ("googlenet", "inception_v3")
    extra: dict[str, int] = (
        {"init_weights": weights is None, "transform_input": pretrained} if has_side_heads else {}
    )
    if name.startswith("vit_") and weights is None:  # or else the weights bring their own size
        size, patch = info.input_shape[-1], int(name.rpartition("_")[2])
        if size % patch:
            raise InputError(f"{name} needs an --image-size that is a multiple of {patch}.")
        extra = {"image_size": size}
    network = torchvision.models.get_model(name, weights=weights, **extra)
    if has_side_heads:
        network.aux_logits = False
        for side_head in ("aux1", "aux2", "AuxLogits"):
            setattr(network, side_head, None)
    layers = [(n, m) for n, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    place, old = layers[-1]
    head: nn.Module
    if isinstance(old, nn.Linear):
        head = nn.Linear(old.in_features, info.num_classes)
    else:
        head = nn.Conv2d(old.in_channels, info.num_classes, 1)
    network.set_submodule(place, head)
    return network, head


recipe = Recipe(
    data=data,
    model=classifier,
    optimizer=lambda params, lr: torch.optim.AdamW(params, lr, weight_decay=0.01, fused=True),
    epochs=10,
    batch_size=32,
    lr=1e-3,
    schedule="cosine",
    warmup_steps=20,
    channels_last="gpu",
    options={
        "model": "resnet18",
        "image_size": 224,
        "pretrained": False,
        "freeze_backbone": False,
        "flip": True,
        "skip_bad_images": False,
        "pixel_range": None,
        "imagenet_statistics": False,
    },
)
