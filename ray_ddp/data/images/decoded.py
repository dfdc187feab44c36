"""Lists and decodes a folder, a table or an .npz of images, through the cache."""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ray_ddp.data.cache import cached_images, file_stamps
from ray_ddp.data.images.decode import DIGEST, Shape, decode_files, digest_files, measure_files
from ray_ddp.data.images.folders import TABLE_EXTENSIONS, Labelled, clean, list_folder
from ray_ddp.data.images.npz import Archive
from ray_ddp.data.images.scale import Extent, GivenRange, PixelRange, parse_range, settle_range
from ray_ddp.data.images.splits import TEST
from ray_ddp.data.images.table import list_table
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import list_reasons, printable

logger = logging.getLogger(__name__)


@dataclass
class DecodedImages:
    source: Path
    images: list[Labelled]
    pixels: np.ndarray
    digests: np.ndarray  # of each image's content, as uint64
    bad: dict[int, str]
    pixel_range: PixelRange | None

    @functools.cached_property
    def paths(self) -> np.ndarray:
        """Each image's path as text, in a fraction of the memory that `images` takes."""
        return np.array([printable(each.path) for each in self.images], np.dtypes.StringDType())

    def rows(self, split: str | None = None) -> np.ndarray:
        """Returns the rows of the readable images that the data itself puts in a split, or all."""
        found = (row for row, image in enumerate(self.images) if split in (None, image.split))
        return np.array([row for row in found if row not in self.bad], np.int64)


def decode_images(
    path: str | Path,
    shape: Shape,
    skip_bad_images: bool,
    pixel_range: GivenRange = None,
    for_test: bool = False,
) -> DecodedImages:
    """Lists and decodes a set. Of a folder, `for_test` takes the test split and nothing else.

    Without it, a test folder beside a validation folder is left unread.
    """
    source, given = Path(path).expanduser().absolute(), parse_range(pixel_range)
    if not source.exists():
        raise InputError(f"--data {source} does not exist.")
    archive = Archive(source) if source.suffix.lower() == ".npz" and source.is_file() else None
    images = archive.images if archive else _list_files(source, for_test)
    paths = [image.path for image in images]
    # A test folder is cached apart, so that scoring it does not evict the training images.
    key = source / TEST if for_test and source.is_dir() else source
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
    digest = archive.digest if archive else functools.partial(digest_files, paths)
    stored, _ = cached_images(key, stamps, (len(paths), DIGEST.itemsize), digest)
    digests = np.asarray(stored).view(DIGEST)[:, 0].astype(np.uint64)
    return DecodedImages(source, images, pixels, digests, bad, scale)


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
