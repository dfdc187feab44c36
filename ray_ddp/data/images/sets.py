"""Builds training, validation and test sets out of decoded images."""

import collections
import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from ray_ddp.data.arrays import ArrayDataset
from ray_ddp.data.images.decoded import DecodedImages, decode_images
from ray_ddp.data.images.holdout import held_out_by_content, held_out_by_position, is_legacy
from ray_ddp.data.images.scale import GivenRange
from ray_ddp.data.images.splits import ROLES, TEST, TRAIN, VALIDATION
from ray_ddp.errors import InputError, suggestion
from ray_ddp.utils.wording import count, escaped

logger = logging.getLogger(__name__)

MAX_IMAGE_SIZE = 2048

Transform = Callable[[Tensor], Tensor] | None


class ImageSet(ArrayDataset):
    """Some rows of decoded images, which knows each image by the digest of its content."""

    def __init__(
        self, decoded: DecodedImages, rows: np.ndarray, classes: Sequence[str], transform: Transform
    ) -> None:
        super().__init__(decoded.pixels, _targets(decoded, rows, classes), transform, classes, rows)
        self.skipped = {str(decoded.images[row].path): why for row, why in decoded.bad.items()}
        self.pixel_range = tuple(decoded.pixel_range or ())
        self._digests, self._paths = decoded.digests, decoded.paths
        # Whether the data itself lists these images for training, as it does a held-out fifth.
        self.is_of_train = all(decoded.images[row].split == TRAIN for row in rows)
        self.is_legacy = is_legacy()
        self.origin: tuple[ImageReader, int] | None = None  # the reader, and which of its two sets

    @property
    def digests(self) -> np.ndarray:
        return self._digests[self.rows]

    def paths_at(self, indices: np.ndarray) -> list[str]:
        return self._paths[self.rows[indices]].tolist()

    def without(self, digests: np.ndarray) -> "ImageSet":
        """Returns a copy that lacks the images with these digests."""
        rest = copy.copy(self)
        rest.rows = self.rows[~np.isin(self.digests, digests)]
        return rest

    def read_again(self) -> "ImageSet":
        """Returns the set as its reader now splits the data."""
        if self.origin is None:
            return self
        reader, place = self.origin
        return reader.sets(self.transform, self.transform)[place]

    def test_set(self) -> "ImageSet | None":
        """Returns the test split of the same data, prepared like this set."""
        if self.origin is None:
            return None
        reader, shape = self.origin[0], self.inputs.shape[1:]
        decoded = decode_images(reader.path, shape, reader.skip_bad_images, self.pixel_range, True)
        return ImageSet(decoded, named_rows(decoded, TEST), self.classes, self.transform)


@dataclass(frozen=True)
class ImageReader:
    """How to read a set. With `scores_test`, a test split stands in for absent validation."""

    path: Path
    size: int
    skip_bad_images: bool = False
    pixel_range: GivenRange = None
    scores_test: bool = False

    def sets(
        self, train_transform: Transform, val_transform: Transform
    ) -> tuple[ImageSet, ImageSet]:
        shape = (3, self.size, self.size)
        decoded = decode_images(self.path, shape, self.skip_bad_images, self.pixel_range)
        classes, rows = _classes(decoded), split_rows(decoded, self.scores_test)
        train = ImageSet(decoded, rows[TRAIN], classes, train_transform)
        val = ImageSet(decoded, rows[VALIDATION], classes, val_transform)
        train.origin, val.origin = (self, 0), (self, 1)
        val.is_test = any(decoded.images[row].split == TEST for row in val.rows[:1])
        if copies := len(val) - len(val.without(train.digests)):
            logger.warning(
                "Note: this run began with copies of training images in its validation set "
                "(%d of %d), so its scores in training are too good. evaluate leaves them out, "
                "and so does a run under a new --name.",
                copies, len(val),
            )  # fmt: skip
        return train, val


def read_images(
    path: str | Path,
    size: int = 224,
    train_transform: Transform = None,
    val_transform: Transform = None,
    skip_bad_images: bool = False,
    pixel_range: GivenRange = None,
) -> tuple[ArrayDataset, ArrayDataset]:
    """Returns training and validation sets of uint8 RGB squares; see docs/guides/images.md.

    `pixel_range` gives the values of black and white in images of more than 8 bits, as a pair or
    as "0,4095". Without it they must all fit one usual scale.
    """
    if not 1 <= size <= MAX_IMAGE_SIZE:
        raise InputError(f"--image-size must be between 1 and {MAX_IMAGE_SIZE}, not {size}.")
    reader = ImageReader(Path(path).expanduser().absolute(), size, skip_bad_images, pixel_range)
    return reader.sets(train_transform, val_transform)


def split_rows(decoded: DecodedImages, scores_test: bool = False) -> dict[str, np.ndarray]:
    """Returns each split's rows. Without a validation split, a fifth of training is held out."""
    train, val, test = map(decoded.rows, ROLES)
    if not len(val) and (scores_test or is_legacy()):
        val = test
    if not is_legacy():
        val = _without_copies(decoded, val, train)
    if not len(val):
        labels = [decoded.images[row].label for row in train]
        if is_legacy():
            held_out = held_out_by_position(labels)
        else:
            held_out = held_out_by_content(labels, decoded.digests[train])
        train, val = train[~held_out], train[held_out]
    return {TRAIN: train, VALIDATION: val, TEST: test}


def named_rows(decoded: DecodedImages, split: str) -> np.ndarray:
    """Returns the rows of one split. Raises InputError if it has no readable image."""
    rows = decoded.rows(TEST) if split == TEST else split_rows(decoded)[split]
    if not len(rows):
        raise InputError(f"{decoded.source} has no {split!r} split with images that can be read.")
    return rows


def _without_copies(decoded: DecodedImages, rows: np.ndarray, train: np.ndarray) -> np.ndarray:
    is_copy = np.isin(decoded.digests[rows], decoded.digests[train])
    if is_copy.any():
        logger.info(
            "Note: %s of %s for validation left out as copies of training images, such as %s.",
            count(int(is_copy.sum()), "image"), f"{len(rows):,}",
            escaped(decoded.images[rows[is_copy][0]].path),
        )  # fmt: skip
    return rows[~is_copy]


def _classes(decoded: DecodedImages) -> list[str]:
    labels = {decoded.images[row].label for row in decoded.rows(TRAIN)}
    for row, why in decoded.bad.items():
        label, path, split = decoded.images[row]
        if split == TRAIN and label not in labels and not is_legacy():
            raise InputError(
                f"no image of the class {label!r} can be read ({escaped(f'{path}: {why}')}). "
                "Fix its images, or take the class out."
            )
    numeric = all(label.isdecimal() for label in labels)
    classes = sorted(labels, key=lambda label: (int(label) if numeric else 0, label))
    if len(classes) < 2:
        raise InputError(
            f"{decoded.source} has training images of {len(classes)} class(es) {classes}, and at "
            "least 2 are needed. Pass the folder that directly holds the class or split folders."
        )
    return classes


def _targets(decoded: DecodedImages, rows: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    spellings = collections.Counter(name.casefold() for name in classes)
    folded = {name.casefold(): n for name, n in numbers.items() if spellings[name.casefold()] < 2}
    targets = np.full(len(decoded.images), -1)
    for row in rows:
        label, path, _ = decoded.images[row]
        targets[row] = numbers.get(label, folded.get(label.casefold(), -1))
        if targets[row] < 0:
            raise InputError(
                f"the class {label!r} (of {escaped(path)}) is not in the training set."
                f"{escaped(suggestion(label, classes))} Add training images for it, or take it out."
            )
    return targets
