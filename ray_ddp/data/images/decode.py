"""From an image file of any kind to the fixed-size uint8 array that training and predict share."""

import collections
import functools
import hashlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageFile, ImageOps

from ray_ddp.data.images.depth import DEEP_FORMATS, deep_values, is_wide_colour
from ray_ddp.data.images.scale import (
    SIXTEEN_BITS,
    Extent,
    PixelRange,
    extent_of,
    misfit,
    usual_range,
    warn_of_losses,
)

MAX_PIXELS = 120_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
# Formats that Pillow cannot read are here too, so that they are reported, not passed over.
EXTENSIONS = frozenset(
    (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm",
     ".pgm", ".pbm", ".avif", ".heic", ".heif")
)  # fmt: skip
FILES_PER_TASK = 32
DIGEST = np.dtype(">u8")  # the start of a SHA-256. Runs store these, so it must never change

Shape = tuple[int, ...]  # channels, height, width
Result = TypeVar("Result")


def decode_files(
    paths: Sequence[Path], shape: Shape, scale: PixelRange | None = None
) -> Iterator[np.ndarray | str]:
    """Each file's pixels, or what is wrong with it, in order."""
    return _in_threads(functools.partial(decode_file, shape=shape, scale=scale), paths)


def decode_new_files(
    paths: Sequence[Path], shape: Shape, scale: PixelRange | None
) -> Iterator[np.ndarray | str]:
    """As `decode_files`, with a scale that other files set. A file that it blanks is bad."""
    blanked: dict[Path, str] = {}
    if scale:
        extents = {path: e for path, e in zip(paths, measure_files(paths), strict=True) if e}
        blanked = {path: why for path, e in extents.items() if (why := misfit(e, scale))}
        warn_of_losses({path: e for path, e in extents.items() if path not in blanked}, scale)
    for path, image in zip(paths, decode_files(paths, shape, scale), strict=True):
        yield blanked.get(path, image)


def measure_files(paths: Sequence[Path]) -> Iterator[Extent | None]:
    """Each file's extent, in order. It is None for a file of 8 bits or one that cannot be read."""
    return _in_threads(_measure_file, paths)


def digest_files(paths: Sequence[Path]) -> Iterator[np.ndarray | str]:
    """The bytes of each file's digest, or why it cannot be read, in order."""
    return _in_threads(_digest_file, paths)


def digest_bytes(sha256: bytes) -> np.ndarray:
    return np.frombuffer(sha256, np.uint8, DIGEST.itemsize)


def _digest_file(path: Path) -> np.ndarray | str:
    try:
        if not path.is_file():
            return "no such file"
        with path.open("rb") as file:
            return digest_bytes(hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        return str(error)


def begins_as_image(path: Path) -> bool:
    """Tells by its first bytes whether a file is in one of the formats, damaged or not."""
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=FORMATS).close()
    except Exception as error:  # decoding will report any other fault
        return not isinstance(error, Image.UnidentifiedImageError)
    return True


def _in_threads(read: Callable[[Path], Result], paths: Sequence[Path]) -> Iterator[Result]:
    """Pillow releases the GIL."""
    threads = min(32, os.cpu_count() or 1)
    tasks = (paths[at : at + FILES_PER_TASK] for at in range(0, len(paths), FILES_PER_TASK))
    with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
        warnings.filterwarnings("ignore", module="PIL")
        pending: collections.deque[Future] = collections.deque()
        while True:
            for task in itertools.islice(tasks, 2 * threads - len(pending)):
                pending.append(pool.submit(_read_all, read, task))
            if not pending:
                return
            yield from pending.popleft().result()


def _read_all(read: Callable[[Path], Result], paths: Sequence[Path]) -> list[Result]:
    return [read(path) for path in paths]


def _measure_file(path: Path) -> Extent | None:
    def measure(image: ImageFile.ImageFile) -> Extent | None:
        values = deep_values(image, path)
        return None if values is None else extent_of(values)

    extent = _read(path, DEEP_FORMATS, measure)
    return None if isinstance(extent, str) else extent


def decode_file(path: Path, shape: Shape, scale: PixelRange | None = None) -> np.ndarray | str:
    """Without a scale, a file of more than 8 bits must fill a usual one by itself."""

    def decode(image: ImageFile.ImageFile) -> np.ndarray | str:
        image.draft(None, (2 * max(shape[1:]),) * 2)  # JPEG decodes faster at a reduced size
        high_bytes_suffice = scale == SIXTEEN_BITS and is_wide_colour(image)
        values = None if high_bytes_suffice else deep_values(image, path)
        if values is None:
            ImageOps.exif_transpose(image, in_place=True)
            return fit_image(image, shape)
        if not np.isfinite(values).any():
            return "none of its values is a finite number"
        chosen = scale or usual_range({path: extent_of(values)})
        if isinstance(chosen, str):
            return f"it has {chosen}"
        scaled = Image.fromarray(chosen.to_uint8(values))
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        return fit_image(scaled, shape)

    return _read(path, FORMATS, decode)


def _read(
    path: Path, formats: tuple[str, ...], use: Callable[[ImageFile.ImageFile], Result]
) -> Result | str:
    """Returns what `use` makes of the opened file, or what is wrong with the file."""
    too_large = f"more than the limit of {MAX_PIXELS:,} pixels"
    try:
        if not path.is_file():
            return "no such file"
        with Image.open(path, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                return f"{image.width} x {image.height} is {too_large}"
            return use(image)
    except Image.DecompressionBombError:
        return too_large
    except Image.UnidentifiedImageError:
        return f"not an image in a readable format ({', '.join(formats)})"
    except MemoryError:
        raise
    except Exception as error:  # decoders raise all kinds on damaged files
        return getattr(error, "strerror", None) or str(error) or type(error).__name__


def fit_image(image: Image.Image, shape: Shape) -> np.ndarray:
    """Scale an 8-bit image to cover `shape`, and cut off the overhang evenly."""
    channels, height, width = shape
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
