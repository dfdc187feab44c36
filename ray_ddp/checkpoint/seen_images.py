"""What a run folder says of the images that the run has seen."""

import io
import zipfile
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ray_ddp.data.images.sets import ImageSet
from ray_ddp.store.folder import Folder

SEEN_IMAGES = "seen-images.npz"


class SeenImages(NamedTuple):
    """The digests of a run's images, as uint64."""

    train: np.ndarray
    val: np.ndarray


def seen_images(train: object, vals: Iterable[object]) -> SeenImages | None:
    """Returns None unless the training set is one of `read_images`."""
    if not isinstance(train, ImageSet):
        return None
    scored = [each.digests for each in vals if isinstance(each, ImageSet)]
    return SeenImages(train.digests, np.concat([train.digests[:0], *scored]))


def write_seen_images(folder: Folder, train: object, vals: Iterable[object]) -> None:
    """Stores the digests of the sets' images, in place of any from a launch that saved nothing."""
    if seen := seen_images(train, vals):
        content = io.BytesIO()
        np.savez(content, train=seen.train, val=seen.val)
        folder.write(SEEN_IMAGES, content.getvalue())
    elif SEEN_IMAGES in folder.names():
        folder.remove(SEEN_IMAGES)


def read_seen_images(folder: Folder) -> SeenImages | None:
    """Returns None if the file is missing or damaged."""
    try:
        with np.load(io.BytesIO(folder.read(SEEN_IMAGES) or b"")) as arrays:
            return SeenImages(arrays["train"], arrays["val"])
    except (EOFError, KeyError, ValueError, zipfile.BadZipFile):
        return None
