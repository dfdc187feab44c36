"""A node's cache of decoded images: built once under a lock, then memory-mapped by every worker."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock

from ray_ddp.data.progress import with_progress
from ray_ddp.errors import InputError

LAYOUT = 1  # raise it when decoding changes, so that old entries are rebuilt
SPARE_BYTES = 64 << 20


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ray_ddp")
    return Path(os.environ.get("RAY_DDP_CACHE") or default).expanduser().absolute()


def file_stamps(paths: Iterable[Path]) -> Iterable[object]:
    """What changes when a file does. The change time catches copies that keep the old mtime."""
    for path in paths:
        try:
            status = path.stat()
            yield str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            yield str(path)


def cached_images(
    source: Path,
    stamps: Iterable[object],
    shape: tuple[int, ...],
    decode: Callable[[], Iterable[np.ndarray | str]],
) -> tuple[np.ndarray, dict[int, str]]:
    """A uint8 array of `shape`, and the rows for which `decode` gave a complaint, not an image."""
    family = cache_root() / "images" / _digest([str(source.resolve()), shape[1:]])
    entry = family / _digest(stamps, LAYOUT, shape)
    pixels, index = entry.with_suffix(".u8"), entry.with_suffix(".json")
    try:
        family.mkdir(parents=True, exist_ok=True)
        with FileLock(family.with_suffix(".lock")):
            if not (
                index.exists() and pixels.exists() and pixels.stat().st_size == math.prod(shape)
            ):
                for outdated in family.iterdir():
                    outdated.unlink()
                _build(pixels, index, shape, decode)
            bad = {int(row): reason for row, reason in json.loads(index.read_text()).items()}
            return np.memmap(pixels, np.uint8, "r", shape=shape), bad
    except OSError as error:
        raise InputError(
            f"cannot write the image cache in {family}: {error.strerror or error}. "
            "Set RAY_DDP_CACHE to a writable folder with room."
        ) from None


def _build(
    pixels: Path,
    index: Path,
    shape: tuple[int, ...],
    decode: Callable[[], Iterable[np.ndarray | str]],
) -> None:
    needed, free = math.prod(shape), shutil.disk_usage(pixels.parent).free
    if needed + SPARE_BYTES > free:
        raise InputError(
            f"decoding {shape[0]:,} images needs {(needed + SPARE_BYTES) / 1e6:,.0f} MB in "
            f"{cache_root()}, which has {free / 1e6:,.0f} MB free. Set RAY_DDP_CACHE to a larger "
            "disk, or lower --image-size."
        )
    bad = {}
    # Written as a stream, so memory does not grow with the set.
    with pixels.open("wb") as file:
        for row, image in enumerate(with_progress(decode(), shape[0], "Decoding images")):
            if isinstance(image, str):
                bad[row] = image
                image = np.zeros(shape[1:], np.uint8)
            file.write(image.tobytes())
        file.flush()
        os.fsync(file.fileno())
    # The index comes last: pixels without one are what a killed build leaves.
    with index.with_suffix(".part").open("w") as file:
        json.dump(bad, file)
        file.flush()
        os.fsync(file.fileno())
    index.with_suffix(".part").replace(index)


def _digest(parts: Iterable[object], *more: object) -> str:
    digest = hashlib.sha256(ascii(more).encode())
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()[:20]
