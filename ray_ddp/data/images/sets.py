"""Builds training and validation sets out of a folder, a table or an .npz of images."""

import collections
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from ray_ddp.data.arrays import ArrayDataset
from ray_ddp.data.cache import cached_images, file_stamps
from ray_ddp.data.images.decode import Shape, decode_files, measure_files
from ray_ddp.data.images.folders import TABLE_EXTENSIONS, Labelled, clean, list_folder
from ray_ddp.data.images.npz import Archive
from ray_ddp.data.images.scale import Extent, GivenRange, PixelRange, parse_range, settle_range
from ray_ddp.data.images.splits import SPLITS, TEST, TRAIN, VALIDATION
from ray_ddp.data.images.table import list_table
from ray_ddp.errors import InputError, suggestion
from ray_ddp.wording import escaped, list_reasons

logger = logging.getLogger(__name__)

MAX_IMAGE_SIZE = 2048
VALIDATION_SHARE = 0.2
SPLIT_SEED = 0  # not --seed: runs that are compared must hold out the same images

Transform = Callable[[Tensor], Tensor] | None


@dataclass
class DecodedImages:
    source: Path
    images: list[Labelled]
    pixels: np.ndarray
    bad: dict[int, str]
    pixel_range: PixelRange | None

    def rows(self, split: str) -> list[int]:
        found = (row for row, image in enumerate(self.images) if image.split == split)
        return [row for row in found if row not in self.bad]

    def held_out(self) -> list[int]:
        return self.rows(VALIDATION) or self.rows(TEST)

    def held_out_name(self) -> str | None:
        """Returns the split that `held_out` picks, "val" or "test", or None if there is neither."""
        return "val" if self.rows(VALIDATION) else "test" if self.rows(TEST) else None

    def named_rows(self, name: str) -> list[int]:
        """Returns the rows of "train", "val" or "test", as `read_images` deals them.

        In a set without splits, "val" is the fifth that is held out and "train" is the rest.

        Raises:
            InputError: If the set has no readable image in that split.
        """
        dealt = {split: self.rows(split) for split in (TRAIN, VALIDATION, TEST)}
        if not self.held_out():
            dealt[TRAIN], dealt[VALIDATION] = _stratified_split(self.images, dealt[TRAIN])
        if rows := dealt.get(SPLITS.get(name, name)):
            return rows
        raise InputError(f"{self.source} has no {name!r} split with images that can be read.")

    def dataset(
        self, rows: list[int], classes: Sequence[str], transform: Transform
    ) -> ArrayDataset:
        numbers = {name: number for number, name in enumerate(classes)}
        spellings = collections.Counter(name.casefold() for name in classes)
        folded = {
            name.casefold(): n for name, n in numbers.items() if spellings[name.casefold()] < 2
        }
        targets = np.full(len(self.images), -1)
        for row in rows:
            label, path, _ = self.images[row]
            targets[row] = numbers.get(label, folded.get(label.casefold(), -1))
            if targets[row] < 0:
                raise InputError(
                    f"the class {label!r} (of {escaped(path)}) is not in the training set."
                    f"{escaped(suggestion(label, classes))} Add training images for it, or take "
                    "it out."
                )
        dataset = ArrayDataset(self.pixels, targets, transform, classes, rows)
        dataset.skipped = {str(self.images[row].path): why for row, why in self.bad.items()}
        dataset.pixel_range = tuple(self.pixel_range or ())
        return dataset


def decode_images(
    path: str | Path,
    shape: Shape,
    skip_bad_images: bool,
    pixel_range: GivenRange = None,
    split: str | None = None,
) -> DecodedImages:
    """Lists and decodes a set, through the cache.

    `split` is the one that the caller will ask `named_rows` for. A test folder beside a
    validation folder, which training never reads, is decoded only if it is "test".
    """
    source, given = Path(path).expanduser().absolute(), parse_range(pixel_range)
    if not source.exists():
        raise InputError(f"--data {source} does not exist.")
    archive = Archive(source) if source.suffix.lower() == ".npz" and source.is_file() else None
    images = archive.images if archive else _list_files(source, split == TEST)
    paths = [image.path for image in images]
    # A test folder is cached apart, so that scoring it does not evict the training images.
    key = source / TEST if split == TEST and source.is_dir() else source
    stamps = list(file_stamps([source] if archive else paths))
    measure = archive.measure if archive else functools.partial(measure_files, paths)
    extents = _cached_extents(key, stamps, paths, measure)
    scale = settle_range(extents, given)
    decode = archive.decode if archive else functools.partial(decode_files, paths)
    pixels, bad = cached_images(
        key, [*stamps, scale] if extents else stamps, (len(paths), *shape),
        lambda: decode(shape, scale),
    )  # fmt: skip
    if bad and not skip_bad_images:
        raise InputError(
            f"{len(bad):,} of {len(paths):,} images cannot be read. Fix or remove them, or pass "
            f"--skip-bad-images:{list_reasons({paths[row]: why for row, why in bad.items()})}"
        )
    if bad:
        logger.info("Note: skipping %d of %d images that cannot be read.", len(bad), len(paths))
    return DecodedImages(source, images, pixels, bad, scale)


def _list_files(source: Path, for_test: bool) -> list[Labelled]:
    if source.is_dir():
        images = list_folder(source, for_test)
        if for_test and not (images := [image for image in images if image.split == TEST]):
            raise InputError(f"{source} has no 'test' split. Expected test/<class>/ in it.")
    elif source.suffix.lower() in TABLE_EXTENSIONS:
        images = list_table(source)
    else:
        raise InputError(f"--data must be a folder or a .csv, .tsv or .npz file, not {source}.")
    # The order depends on names alone, not on the file system or on the table's row order.
    return sorted(
        images, key=lambda each: (each.split, each.label, clean(str(each.path)).casefold())
    )


def _cached_extents(
    key: Path,
    stamps: list[object],
    paths: list[Path],
    measure: Callable[[], Iterator[Extent | None]],
) -> dict[Path, Extent]:
    """The extents of the images of more than 8 bits. The cache holds them as rows of bytes."""
    absent = np.full(len(Extent._fields), np.nan)
    stored, _ = cached_images(
        key, stamps, (len(paths), absent.nbytes),
        lambda: (np.array(extent or absent).view(np.uint8) for extent in measure()),
    )  # fmt: skip
    rows = np.asarray(stored).view(np.float64)
    return {
        paths[row]: Extent(*rows[row].tolist()) for row in np.flatnonzero(~np.isnan(rows[:, 0]))
    }


def read_images(
    path: str | Path,
    size: int = 224,
    train_transform: Transform = None,
    val_transform: Transform = None,
    skip_bad_images: bool = False,
    pixel_range: GivenRange = None,
) -> tuple[ArrayDataset, ArrayDataset]:
    """Training and validation sets of uint8 RGB squares. docs/images.md lists the layouts.

    `pixel_range` gives the values of black and white in images of more than 8 bits, as a pair or
    as "0,4095". Without it they must all fit one usual scale.
    """
    if not 1 <= size <= MAX_IMAGE_SIZE:
        raise InputError(f"--image-size must be between 1 and {MAX_IMAGE_SIZE}, not {size}.")
    decoded = decode_images(path, (3, size, size), skip_bad_images, pixel_range)
    train, val = decoded.rows(TRAIN), decoded.held_out()
    labels = {decoded.images[row].label for row in train}
    numeric = all(label.isdecimal() for label in labels)
    classes = sorted(labels, key=lambda label: (int(label) if numeric else 0, label))
    if len(classes) < 2:
        raise InputError(
            f"{decoded.source} has training images of {len(classes)} class(es) {classes}, and at "
            "least 2 are needed. Pass the folder that directly holds the class or split folders."
        )
    if not val:
        train, val = _stratified_split(decoded.images, train)
    return (
        decoded.dataset(train, classes, train_transform),
        decoded.dataset(val, classes, val_transform),
    )


def _stratified_split(images: list[Labelled], rows: list[int]) -> tuple[list[int], list[int]]:
    """Unlike scikit-learn's, this one takes a class of a single image, and trains on it."""
    by_label = collections.defaultdict(list)
    for row in rows:
        by_label[images[row].label].append(row)
    generator, held_out = np.random.RandomState(SPLIT_SEED), set()
    for members in by_label.values():
        count = min(len(members) - 1, max(1, round(VALIDATION_SHARE * len(members))))
        held_out.update(generator.permutation(members)[:count].tolist())
    return [row for row in rows if row not in held_out], sorted(held_out)
