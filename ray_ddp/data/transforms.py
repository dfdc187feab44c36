"""Transforms of whole N x C x H x W batches, with a random draw of its own for each image.

Draws come from the CPU's generator, so a GPU run sees the same augmentation as a CPU run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ray_ddp.utils.device import send

SLICED_FROM = 48  # pixels a side; from here a copy for each image beats one indexing call
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass
class Compose:
    """Applies the transforms to a batch, in order."""

    transforms: Sequence[Callable[[Tensor], Tensor]]

    def __call__(self, images: Tensor) -> Tensor:
        for transform in self.transforms:
            images = transform(images)
        return images


@dataclass
class Normalize:
    """Scales a batch of uint8 images to 0..1, and then normalises each channel."""

    mean: Sequence[float]
    std: Sequence[float]
    _constants: dict = field(default_factory=dict, init=False, repr=False, compare=False)

    def __call__(self, images: Tensor) -> Tensor:
        key = images.device, images.dtype
        if key not in self._constants:
            mean, std = (torch.tensor(v, dtype=torch.float64) for v in (self.mean, self.std))
            top = 255 if images.dtype == torch.uint8 else 1
            dtype = images.dtype if images.is_floating_point() else torch.float32
            self._constants[key] = [
                send(value.view(-1, 1, 1).to(dtype), images.device)
                for value in (1 / (top * std), mean / std)
            ]
        scale, shift = self._constants[key]
        return images.to(scale.dtype, copy=True).mul_(scale).sub_(shift)


@dataclass
class RandomCrop:
    """Pads each image of a batch with zeros, and cuts a random square from it."""

    size: int
    padding: int = 0

    def __call__(self, images: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(as_signed(images), [self.padding] * 4)
        windows = padded.unfold(2, self.size, 1).unfold(3, self.size, 1)
        count, _, tops, lefts = windows.shape[:4]
        top, left = (torch.randint(n, (count,)) for n in (tops, lefts))
        if images.is_cpu and self.size >= SLICED_FROM:
            corners = zip(windows, top.tolist(), left.tolist(), strict=True)
            return typed_like(torch.stack([image[:, y, x] for image, y, x in corners]), images)
        rows, top, left = send(torch.stack([torch.arange(count), top, left]), images.device)
        return typed_like(windows[rows, :, top, left], images)


@dataclass
class RandomHorizontalFlip:
    """Mirrors each image of a batch with the probability `p`."""

    p: float = 0.5

    def __call__(self, images: Tensor) -> Tensor:
        count = len(images)
        chosen = torch.arange(count) + count * (torch.rand(count) < self.p)
        # Copies whole images, where torch.where would go pixel by pixel.
        both = torch.cat([as_signed(images), as_signed(images).flip(-1)])
        return typed_like(both.index_select(0, send(chosen, images.device)), images)


def is_built_in(transform: object) -> bool:
    if type(transform) is Compose:
        return all(map(is_built_in, transform.transforms))
    return type(transform) in (Normalize, RandomCrop, RandomHorizontalFlip)


def as_signed(tensor: Tensor) -> Tensor:
    """Returns the same bits in a type that torch can index, which uint16 and wider are not."""
    return tensor.view(SIGNED[tensor.dtype]) if tensor.dtype in SIGNED else tensor


def typed_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_signed`. A needless view of another type would cut a gradient off."""
    return tensor if tensor.dtype == like.dtype else tensor.view(like.dtype)
