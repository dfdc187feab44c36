"""Reads torchvision's image data sets with ToTensor and Normalize applied once to a whole batch.

They take most of the time of a small sample. The batch has the same bits either way.
"""

import copy
import functools
import sys
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Subset, default_collate

from ray_ddp.recipe import Batch, MapDataset

# Their samples are (transform(image), target), and they do nothing else with the image.
KNOWN_SETS = ("MNIST", "CIFAR10", "DatasetFolder", "SVHN", "STL10", "USPS")


def deferred(dataset: MapDataset) -> tuple[MapDataset, Callable[[list[Batch]], Batch]] | None:
    """Returns a copy that leaves the last transforms to the collate function beside it, or None.

    Call it for each batch, since a callback may change the transform.
    """
    if type(dataset) is Subset:
        inner = deferred(dataset.dataset)  # type: ignore[arg-type]
        return inner and (Subset(inner[0], dataset.indices), inner[1])  # type: ignore[arg-type]
    if (torchvision := sys.modules.get("torchvision")) is None:  # which takes seconds to import
        return None
    kinds, reads = torchvision.transforms, type(dataset).__getitem__
    if not any(reads is getattr(torchvision.datasets, name).__getitem__ for name in KNOWN_SETS):
        return None
    whole = vars(dataset).get("transform")
    steps: list[Batch] = (
        list(whole.transforms) if whole and type(whole) is kinds.Compose else [whole]
    )
    normalize = steps.pop() if steps and type(steps[-1]) is kinds.Normalize else None
    if not steps or type(to_tensor := steps.pop()) is not kinds.ToTensor:
        return None
    normalize = normalize or nn.Identity()
    if reads is torchvision.datasets.MNIST.__getitem__ and not steps:
        pixels, labels, relabels = map(vars(dataset).get, ("data", "targets", "target_transform"))
        is_bytes = isinstance(pixels, Tensor) and (pixels.dtype, pixels.ndim) == (torch.uint8, 3)
        if is_bytes and isinstance(labels, Tensor) and labels.ndim == 1 and relabels is None:
            return range(len(labels)), functools.partial(_taken, pixels, labels, normalize)
    early = copy.copy(dataset)
    vars(early)["transform"] = kinds.Compose(steps) if steps else None

    def collate(samples: list[Batch]) -> Batch:
        images, targets = zip(*samples, strict=True)
        return [
            _stacked(images, to_tensor, normalize),
            default_collate([*targets]),
        ]

    return early, collate


def _taken(pixels: Batch, labels: Tensor, normalize: nn.Module, indices: list[int]) -> Batch:
    """Skips the way through Pillow, which changes no pixel."""
    rows = torch.tensor(indices, device="cpu")
    return [normalize(_scaled(pixels[rows][:, None])), labels[rows].long()]


def _scaled(planes: Tensor) -> Tensor:
    # A fresh tensor, since a convolution would take a lone channel's strides for channels-last.
    return torch.empty(planes.shape, device="cpu").copy_(planes).div_(255)


def _stacked(
    images: Sequence[Batch], to_tensor: Callable[[Batch], Tensor], normalize: nn.Module
) -> Tensor:
    forms = {
        (each.mode, each.size) if isinstance(each, Image.Image) else ("", ()) for each in images
    }
    mode, size = forms.pop()
    if forms or mode not in ("L", "RGB"):
        return default_collate([normalize(to_tensor(image)) for image in images])
    pixels = np.frombuffer(bytearray().join(image.tobytes() for image in images), np.uint8)
    planes = torch.from_numpy(pixels).view(len(images), *size[::-1], -1).permute(0, 3, 1, 2)
    return normalize(_scaled(planes))
