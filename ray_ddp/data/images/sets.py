"""Builds training and validation sets out of a folder, a table or an .npz of images."""

import collections
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from ray_ddp.data.arrays import ArrayDataset
from ray_ddp.data.cache import cached_images, file_stamps
from ray_ddp.data.images.decode import Shape, decode_files
from ray_ddp.data.images.folders import TEST, TRAIN, VALIDATION, Labelled, clean, list_folder
from ray_ddp.data.images.npz import Archive
from ray_ddp.data.images.table import list_table
from ray_ddp.errors import InputError, suggestion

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

    def rows(self, split: str) -> list[int]:
        found = (row for row, image in enumerate(self.images) if image.split == split)
        return [row for row in found if row not in self.bad]

    def held_out(self) -> list[int]:
        return self.rows(VALIDATION) or self.rows(TEST)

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
                    f"the class {label!r} (of {path}) is not in the training set."
                    f"{suggestion(label, classes)} Add training images for it, or take it out."
                )
        dataset = ArrayDataset(self.pixels, targets, transform, classes, rows)
        dataset.skipped = {str(self.images[row].path): why for row, why in self.bad.items()}
        return dataset


def decode_images(path: str | Path, shape: Shape, skip_bad_images: bool) -> DecodedImages:
    source = Path(path).expanduser().absolute()
    if not source.exists():
        raise InputError(f"--data {source} does not exist.")
    if source.suffix.lower() == ".npz" and source.is_file():
        archive = Archive(source)
        pixels, bad = cached_images(
            source, file_stamps([source]), (len(archive.images), *shape),
            lambda: archive.decode(shape),
        )  # fmt: skip
        return DecodedImages(source, archive.images, pixels, bad)
    if source.is_dir():
        images = list_folder(source)
    elif source.suffix.lower() in (".csv", ".tsv", ".txt"):
        images = list_table(source)
    else:
        raise InputError(f"--data must be a folder or a .csv, .tsv or .npz file, not {source}.")
    # The order depends on names alone, not on the file system or on the table's row order.
    images.sort(key=lambda image: (image.split, image.label, clean(str(image.path)).casefold()))
    paths = [image.path for image in images]
    pixels, bad = cached_images(
        source, file_stamps(paths), (len(paths), *shape), lambda: decode_files(paths, shape)
    )
    if bad and not skip_bad_images:
        listed = "".join(f"\n  {paths[row]}: {reason}" for row, reason in bad.items())
        raise InputError(
            f"{len(bad)} of {len(paths)} images cannot be read. Fix or remove them, or pass "
            f"--skip-bad-images:{listed}"
        )
    if bad:
        logger.info("Note: skipping %d of %d images that cannot be read.", len(bad), len(paths))
    return DecodedImages(source, images, pixels, bad)


def read_images(
    path: str | Path,
    size: int = 224,
    train_transform: Transform = None,
    val_transform: Transform = None,
    skip_bad_images: bool = False,
) -> tuple[ArrayDataset, ArrayDataset]:
    """Training and validation sets of uint8 RGB squares. docs/images.md lists the layouts."""
    if not 1 <= size <= MAX_IMAGE_SIZE:
        raise InputError(f"--image-size must be between 1 and {MAX_IMAGE_SIZE}, not {size}.")
    decoded = decode_images(path, (3, size, size), skip_bad_images)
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
