"""Reads images and labels from an .npz file, a row at a time and without unpickling."""

import contextlib
import hashlib
import logging
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from ray_ddp.data.images.decode import MAX_PIXELS, Shape, digest_bytes, fit_image
from ray_ddp.data.images.folders import Labelled, clean
from ray_ddp.data.images.scale import Extent, PixelRange, extent_of
from ray_ddp.data.images.splits import SPLITS, TRAIN
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import escaped

logger = logging.getLogger(__name__)

IMAGE_NAMES = ("x", "images", "data", "imgs")
LABEL_NAMES = ("y", "labels", "targets")
CHANNELS = (1, 3, 4)


class Archive:
    """Arrays named x and y, or images and labels, with an optional split: x_train, val_images."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.images: list[Labelled] = []
        self._arrays: list[str] = []
        with self._open() as archive:
            members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
            unused = dict.fromkeys(members.values())
            for split, images, labels in _pairs(members):
                del unused[images], unused[labels]
                with archive.open(labels) as file:
                    names = self._label_names(np.lib.format.read_array(file, allow_pickle=False))
                with archive.open(images) as file:
                    shape = _header(file)[0]
                if shape[:1] != (len(names),):
                    raise InputError(f"{path}: {images} is {shape}, for {len(names)} labels.")
                self._channels_first(shape)
                start = len(self.images)
                self._arrays.append(images)
                self.images += [
                    Labelled(name, path / f"{row:012d}", split)
                    for row, name in enumerate(names, start)
                ]
        if not self.images:
            raise InputError(
                f"{path} holds {escaped(', '.join(members)) or 'nothing'}. Name the arrays x and "
                "y, or x_train, y_train, x_val and y_val."
            )
        if unused:
            logger.info("Note: passed over %s in %s.", escaped(", ".join(unused)), path)

    @contextlib.contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except InputError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise InputError(
                f"{self.path} is damaged or holds pickled objects, which are never loaded "
                f"({error}). Save arrays of numbers or text with numpy.savez."
            ) from None

    def _label_names(self, labels: np.ndarray) -> list[str]:
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        if labels.ndim != 1 or (labels.dtype.kind == "f" and (labels % 1 != 0).any()):
            raise InputError(f"{self.path}: labels must be one whole number or name an image.")
        labels = labels.astype(np.int64) if labels.dtype.kind == "f" else labels
        return [clean(x.decode() if isinstance(x, bytes) else str(x)) for x in labels.tolist()]

    def _channels_first(self, shape: Shape) -> bool:
        first, last = (len(shape) == 4 and shape[axis] in CHANNELS for axis in (1, -1))
        if len(shape) != 3 and first == last:
            raise InputError(
                f"{self.path}: cannot tell the channels in an array of shape {shape}. Save "
                "N x H x W or N x H x W x C, with 1, 3 or 4 channels and sides of more than 4."
            )
        if math.prod(shape[-2:] if first else shape[1:3]) > MAX_PIXELS:
            raise InputError(f"{self.path}: the images exceed the limit of {MAX_PIXELS:,} pixels.")
        return first

    def _rows(self) -> Iterator[np.ndarray]:
        with self._open() as archive:
            for name in self._arrays:
                with archive.open(name) as file:
                    shape, fortran_order, dtype = _header(file)
                    if dtype.kind not in "buif":
                        raise ValueError(f"{name} has the type {dtype}")
                    if fortran_order:  # rows are not stored one after another
                        rows = iter(np.frombuffer(file.read(), dtype).reshape(shape, order="F"))
                    else:
                        size = math.prod(shape[1:]) * dtype.itemsize
                        rows = (np.frombuffer(file.read(size), dtype) for _ in range(shape[0]))
                    first = self._channels_first(shape)
                    for flat in rows:
                        row = flat.reshape(shape[1:])
                        row = np.moveaxis(row, 0, -1) if first else row
                        yield row[..., 0] if row.shape[2:] == (1,) else row

    def measure(self) -> Iterator[Extent | None]:
        """Each image's extent, or None if it is of uint8."""
        return (None if row.dtype == np.uint8 else extent_of(row) for row in self._rows())

    def digest(self) -> Iterator[np.ndarray]:
        """The bytes of each image's digest, which is of its values with the channels last."""
        return (digest_bytes(hashlib.sha256(row.tobytes()).digest()) for row in self._rows())

    def decode(self, shape: Shape, scale: PixelRange | None) -> Iterator[np.ndarray]:
        """The scale may be None only if all images are of uint8."""
        for row in self._rows():
            pixels = scale.to_uint8(row) if scale and row.dtype != np.uint8 else row
            yield fit_image(Image.fromarray(pixels), shape)


class UnlabelledArchive(Archive):
    """All arrays of images in a file, with or without labels. `counts` has each one's length."""

    def __init__(self, path: Path) -> None:
        self.path, self.counts = path, dict[str, int]()
        with self._open() as archive:
            members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
            named = [name for _, images, _ in _named(members) for name in images]
            self._arrays = named or (list(members.values()) if len(members) == 1 else [])
            for name in self._arrays:
                with archive.open(name) as file:
                    self._channels_first(shape := _header(file)[0])
                self.counts[name.removesuffix(".npy")] = shape[0]
        if not sum(self.counts.values()):
            raise InputError(
                f"{path} holds {escaped(', '.join(members)) or 'nothing'}, and no images. Name "
                "their array x or x_test."
            )


def _pairs(members: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    return ((split, x[0], y[0]) for split, x, y in _named(members) if x and y)


def _named(members: dict[str, str]) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yields each word's split, with the arrays that are named as its images and its labels."""
    for word, split in {"": TRAIN, **SPLITS}.items():
        forms = ("{0}_{1}", "{1}_{0}") if word else ("{0}",)
        images, labels = (
            [members[k] for n in names for form in forms if (k := form.format(n, word)) in members]
            for names in (IMAGE_NAMES, LABEL_NAMES)
        )
        yield split, images, labels


def _header(file: object) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    old = npy.read_magic(file) == (1, 0)  # type: ignore[arg-type]
    return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)  # type: ignore[arg-type]
