"""Reads torchvision's image data sets with ToTensor and Normalize applied once to a whole batch.

They take most of the time of a small sample. The batch has the same bits either way.
"""

import copy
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
    early = copy.copy(dataset)
    vars(early)["transform"] = kinds.Compose(steps) if steps else None

    def collate(samples: list[Batch]) -> Batch:
        images, targets = zip(*samples, strict=True)
        return [
            _stacked(images, to_tensor, normalize or nn.Identity()),
            default_collate([*targets]),
        ]

    return early, collate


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
    # A fresh tensor, since a convolution would take a lone channel's strides for channels-last.
    return normalize(torch.empty(planes.shape, device="cpu").copy_(planes).div_(255))
