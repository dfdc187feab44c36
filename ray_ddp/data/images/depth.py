"""The full values of image files of more than 8 bits, which Pillow's conversions would clip."""

import re
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin

DEEP_FORMATS = ("PNG", "TIFF", "PPM")
WIDE_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_wide_colour(image: ImageFile.ImageFile) -> bool:
    """Whether an image that is not yet loaded has 16 bits for each of its colours."""
    return bool(image.tile) and all(WIDE_COLOUR.fullmatch(_raw_mode(t.args)) for t in image.tile)


def deep_values(image: ImageFile.ImageFile, path: Path) -> np.ndarray | None:
    """Returns H x W or H x W x 3 values, upright, or None for 8 bits. Call it before loading."""
    if is_wide_colour(image):
        # Pillow keeps the high byte of each colour. Told the other byte order, it keeps the low.
        with Image.open(path, formats=DEEP_FORMATS) as again:
            again.tile = [tile._replace(args=_other_byte(tile.args)) for tile in again.tile]
            high, low = (_upright(each)[..., :3].astype(np.float32) for each in (image, again))
        return 256 * high + low
    if not (image.mode.startswith("I") or image.mode == "F"):
        return None
    values = _upright(image)
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode == "I":
        unsigned = image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1
        values = values.view(np.uint32) if unsigned else values  # Pillow has only int32
    return values.astype(np.float32)


def _upright(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)


def _raw_mode(arguments: tuple[object, ...] | str | None) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _other_byte(arguments: tuple[object, ...] | str | None) -> tuple[object, ...] | str:
    mode = WIDE_COLOUR.sub(lambda found: found[1] + OTHER_BYTE[found[2]], _raw_mode(arguments))
    return (mode, *arguments[1:]) if isinstance(arguments, tuple) else mode
