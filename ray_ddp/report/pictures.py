"""The pictures of a run. Pillow draws them in milliseconds, so every epoch can afford them."""

import collections
import functools
import importlib.metadata
import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ray_ddp.errors import InputError

MAX_CLASSES = 40  # with more, the most confused ones are drawn
CHANNELS = (1, 3, 4)
MAX_LABEL = 16  # characters
INK, RIGHT, WRONG = (40, 40, 40), (33, 102, 172), (200, 50, 40)

Confusion = Mapping[tuple[int, int], int]  # (true, predicted) -> count


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's copy of DejaVu, which has far more scripts than Pillow's default font.

    Asking matplotlib for it would hold up training for a second, while that lists all fonts.
    """
    package = importlib.metadata.distribution("matplotlib")
    file = package.locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(file), size)


def class_name(classes: Sequence[str], number: int) -> str:
    return classes[number] if 0 <= number < len(classes) else str(number)


def _label(classes: Sequence[str], number: int) -> str:
    name = " ".join(class_name(classes, number).split())
    return name if len(name) <= MAX_LABEL else name[: MAX_LABEL - 1] + "…"


def confusion_picture(confusion: Confusion, classes: Sequence[str]) -> Image.Image:
    mistakes: collections.Counter[int] = collections.Counter()
    totals: collections.Counter[int] = collections.Counter()
    for (true, predicted), count in confusion.items():
        totals[true] += count
        for number in (true, predicted):
            mistakes[number] += count * (true != predicted)
    shown = sorted(number for number, _ in mistakes.most_common(MAX_CLASSES))
    labels, font = [_label(classes, number) for number in shown], _font(12)
    cell = max(30, 10 + int(font.getlength(str(max(totals.values())))))
    margin = 34 + int(max(map(font.getlength, labels)))
    side = margin + cell * len(shown) + 8
    picture = Image.new("RGB", (side, side), "white")
    some = f" ({len(shown)} most confused classes)" if len(shown) < len(mistakes) else ""
    middle = margin + cell * len(shown) // 2
    draw = ImageDraw.Draw(picture)
    draw.text((middle, 4), f"predicted{some}", INK, font, "mt")
    # Vertical text is drawn on the picture turned a quarter.
    picture = picture.transpose(Image.Transpose.ROTATE_270)
    draw = ImageDraw.Draw(picture)
    draw.text((side - middle, 4), "true", INK, font, "mt")
    narrow = max(map(font.getlength, labels)) < cell - 4
    for place, label in enumerate([] if narrow else labels):
        draw.text((side - margin + 6, margin + cell * place + cell // 2), label, INK, font, "lm")
    picture = picture.transpose(Image.Transpose.ROTATE_90)
    draw = ImageDraw.Draw(picture)
    for row, true in enumerate(shown):
        top = margin + cell * row
        draw.text((margin - 6, top + cell // 2), labels[row], INK, font, "rm")
        if narrow:
            draw.text((top + cell // 2, margin - 4), labels[row], INK, font, "md")
        for column, predicted in enumerate(shown):
            left, count = margin + cell * column, confusion.get((true, predicted), 0)
            strength = (count / max(1, totals[true])) ** 0.5  # the root makes rare mistakes show
            hue = RIGHT if true == predicted else WRONG
            fill = tuple(round(248 + strength * (part - 248)) for part in hue)
            draw.rectangle((left, top, left + cell - 2, top + cell - 2), fill)
            if count:
                ink = "white" if strength > 0.6 else INK
                draw.text((left + cell // 2, top + cell // 2), str(count), ink, font, "mm")
    return picture


def mistakes_picture(
    mistakes: Sequence[tuple[np.ndarray, int, int]], classes: Sequence[str]
) -> Image.Image:
    """A grid of (C x H x W input, true class, predicted class)."""
    columns, tile, width, height = min(4, len(mistakes)), 96, 124, 134
    picture = Image.new("RGB", (columns * width, -(-len(mistakes) // columns) * height), "white")
    draw = ImageDraw.Draw(picture)
    for place, (values, true, predicted) in enumerate(mistakes):
        left, top = place % columns * width, place // columns * height
        values = np.nan_to_num(values)
        pixels = (values - values.min()) * (255 / max(float(np.ptp(values)), 1e-9))
        channels_last = np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0)
        image = Image.fromarray(channels_last.astype(np.uint8))
        resample = Image.Resampling.NEAREST if image.width < tile else Image.Resampling.BILINEAR
        picture.paste(image.resize((tile, tile), resample), (left + (width - tile) // 2, top + 3))
        middle, font = left + width // 2, _font(11)
        draw.text((middle, top + 102), f"is {_label(classes, true)}", INK, font, "ma")
        draw.text((middle, top + 116), f"not {_label(classes, predicted)}", WRONG, font, "ma")
    return picture


def as_picture(image: Tensor | ArrayLike | Image.Image) -> Image.Image:
    """Returns a copy of what `Run.log_image` takes. Raises InputError for another shape."""
    if isinstance(image, Image.Image):
        return image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = image.detach().cpu() if isinstance(image, Tensor) else torch.tensor(np.array(image))
    shape, is_bytes = tuple(pixels.shape), pixels.dtype == torch.uint8
    if pixels.ndim in (3, 4) and shape[-3] not in CHANNELS and shape[-1] in CHANNELS:
        pixels = pixels.movedim(-1, -3)
    pixels = pixels[(None,) * (4 - pixels.ndim)].float().nan_to_num(0, 0, 0)
    if len(shape) not in (2, 3, 4) or pixels.shape[1] not in CHANNELS or not pixels.numel():
        raise InputError(f"log_image takes H x W, C x H x W or N x C x H x W, not {shape}.")
    low, high = pixels.min().item(), pixels.max().item()
    if not is_bytes:
        inside = low >= 0 and high <= 1
        pixels = 255 * (pixels if inside else (pixels - low) / (high - low or 1))
    from torchvision.utils import make_grid  # a slow import, which most runs never need

    grid = make_grid(pixels, nrow=math.ceil(math.sqrt(len(pixels))))
    return Image.fromarray(grid.round().byte().permute(1, 2, 0).numpy())


def png(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "png")
    return buffer.getvalue()
