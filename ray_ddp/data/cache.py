"""A node's private cache, and in it decoded images: built once, then mapped by every worker."""

import contextlib
import functools
import hashlib
import json
import math
import os
import shutil
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock

from ray_ddp.data.progress import with_progress
from ray_ddp.errors import InputError

LAYOUT = 1  # raise it when decoding changes, so that old entries are rebuilt
SPARE_BYTES = 64 << 20
DIGEST = "[0-9a-f]" * 16 + "*"
PARTS = {"data", "images", "recipes", "shards", "tokens"}
ENTRIES = (
    "shards/index",
    "shards/blocks",
    "shards/*.used",
    f"images/{DIGEST}",
    f"recipes/{DIGEST}",
    f"tokens/{DIGEST}",
)


def cache_root() -> Path:
    """Returns the cache's folder. A process's first call closes what it holds to other users."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ray_ddp")
    root = Path(os.environ.get("RAY_DDP_CACHE") or default).expanduser().absolute()
    _close_to_others(root)
    return root


def make_private_folder(folder: Path) -> None:
    """Creates a folder and its missing parents, for this user alone."""
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


def open_private(path: str | Path, flags: int) -> int:
    """Is an `opener` whose new files are for this user alone."""
    return os.open(path, flags, 0o600)


def make_private(path: Path) -> None:
    """Closes a file or a tree of this user's to all others. Links are not followed."""
    with contextlib.suppress(FileNotFoundError):  # another process has evicted it
        status = path.lstat()
        if status.st_uid != os.getuid() or stat.S_ISLNK(status.st_mode):
            return
        for inner in path.iterdir() if stat.S_ISDIR(status.st_mode) else ():
            make_private(inner)
        if status.st_mode & 0o077:
            path.chmod(status.st_mode & 0o700)


@functools.cache
def _close_to_others(root: Path) -> None:
    """RAY_DDP_CACHE may name a folder with other uses, such as /tmp, so only entries are closed.

    The folders above them are closed too if they hold nothing else.
    """
    with contextlib.suppress(OSError):  # whoever writes there says what is wrong
        root.parent.mkdir(parents=True, exist_ok=True)
        root.mkdir(0o700, exist_ok=True)
        for entry in (entry for pattern in ENTRIES for entry in root.glob(pattern)):
            if entry.lstat().st_mode & 0o077:
                make_private(entry)
        if {part.name for part in root.iterdir()} <= PARTS and root.stat().st_uid == os.getuid():
            for folder in (*root.iterdir(), root):
                mode = folder.lstat().st_mode
                if stat.S_ISDIR(mode) and mode & 0o077 and not mode & stat.S_ISVTX:
                    folder.chmod(0o700)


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
    family = cache_root() / "images" / cache_key([str(source.resolve()), shape[1:]])
    entry = family / cache_key(stamps, LAYOUT, shape)
    pixels, index = entry.with_suffix(".u8"), entry.with_suffix(".json")
    try:
        make_private_folder(family)
        with FileLock(family.with_suffix(".lock"), mode=0o600):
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
    with open(pixels, "wb", opener=open_private) as file:
        for row, image in enumerate(with_progress(decode(), shape[0], "Decoding images")):
            if isinstance(image, str):
                bad[row] = image
                image = np.zeros(shape[1:], np.uint8)
            file.write(image.tobytes())
        file.flush()
        os.fsync(file.fileno())
    # The index comes last: pixels without one are what a killed build leaves.
    with open(index.with_suffix(".part"), "w", opener=open_private) as file:
        json.dump(bad, file)
        file.flush()
        os.fsync(file.fileno())
    index.with_suffix(".part").replace(index)


def cache_key(parts: Iterable[object], *more: object) -> str:
    digest = hashlib.sha256(ascii(more).encode())
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()[:20]
