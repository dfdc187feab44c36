"""From an image file of any kind to the fixed-size uint8 array that training and predict share."""

import collections
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 120_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
# Formats that Pillow cannot read are here too, so that they are reported, not passed over.
EXTENSIONS = frozenset(
    (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm",
     ".pgm", ".pbm", ".avif", ".heic", ".heif")
)  # fmt: skip
FILES_PER_TASK = 32

Shape = tuple[int, ...]  # channels, height, width


def decode_files(paths: Sequence[Path], shape: Shape) -> Iterator[np.ndarray | str]:
    """Each file's pixels, or what is wrong with it, in order. Pillow releases the GIL."""
    threads = min(32, os.cpu_count() or 1)
    tasks = (paths[at : at + FILES_PER_TASK] for at in range(0, len(paths), FILES_PER_TASK))
    with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
        warnings.filterwarnings("ignore", module="PIL")
        pending: collections.deque[Future] = collections.deque()
        while True:
            for task in itertools.islice(tasks, 2 * threads - len(pending)):
                pending.append(pool.submit(_decode_task, task, shape))
            if not pending:
                return
            yield from pending.popleft().result()


def _decode_task(paths: Sequence[Path], shape: Shape) -> list[np.ndarray | str]:
    return [decode_file(path, shape) for path in paths]


def decode_file(path: Path, shape: Shape) -> np.ndarray | str:
    too_large = f"more than the limit of {MAX_PIXELS:,} pixels"
    try:
        if not path.is_file():
            return "no such file"
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                return f"{image.width} x {image.height} is {too_large}"
            image.draft(None, (2 * max(shape[1:]),) * 2)  # JPEG decodes faster at a reduced size
            ImageOps.exif_transpose(image, in_place=True)
            return fit_image(image, shape)
    except Image.DecompressionBombError:
        return too_large
    except Image.UnidentifiedImageError:
        return f"not an image in a readable format ({', '.join(FORMATS)})"
    except MemoryError:
        raise
    except Exception as error:  # decoders raise all kinds on damaged files
        return getattr(error, "strerror", None) or str(error) or type(error).__name__


def fit_image(image: Image.Image, shape: Shape) -> np.ndarray:
    """Scale the image to cover `shape`, and cut off the overhang evenly."""
    channels, height, width = shape
    if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these to white
        values = np.asarray(image, dtype=np.float32)
        top = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray(np.rint(values * (255 / top)).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
