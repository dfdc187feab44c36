"""Finds labelled images in class folders."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ray_ddp.data.images.decode import EXTENSIONS
from ray_ddp.errors import InputError

logger = logging.getLogger(__name__)

MAX_DEPTH = 8
TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPLITS = {
    "train": TRAIN, "training": TRAIN,
    "val": VALIDATION, "valid": VALIDATION, "validation": VALIDATION,
    "test": TEST, "testing": TEST,
}  # fmt: skip
SYSTEM_NAMES = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information",
                "lost+found", "#recycle")  # fmt: skip


class Labelled(NamedTuple):
    label: str
    path: Path
    split: str = TRAIN


def printable(name: str | Path) -> str:
    """File names from old archives are not always UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def clean(name: str) -> str:
    """macOS and Linux spell the same accented name differently."""
    return unicodedata.normalize("NFC", printable(name)).strip()


def _entries(folder: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as found:
            visible = [e for e in found if e.name[0] != "." and e.name.lower() not in SYSTEM_NAMES]
    except OSError as error:
        raise InputError(f"cannot read the folder {folder}: {error.strerror}.") from None
    return sorted(visible, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry) -> bool:
    return os.path.splitext(entry.name)[1].lower() in EXTENSIONS and not entry.is_dir()


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def images_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:
        raise InputError(f"{folder} links back to a folder that holds it. Remove the link.")
    if len(above) > MAX_DEPTH:
        raise InputError(f"{folder} is nested deeper than the limit of {MAX_DEPTH} folders.")
    for entry in _entries(folder):
        if entry.is_dir():
            yield from images_under(Path(entry.path), (*above, folder.resolve()))
        elif _is_image(entry):
            yield Path(entry.path)


def _has_images(folder: Path) -> bool:
    return any(True for _ in images_under(folder))


def list_folder(root: Path) -> list[Labelled]:
    """The images of `root/<class>/` or of `root/<split>/<class>/`."""
    folders = subfolders(root)
    named = [folder for folder in folders if folder.name.lower() in SPLITS]
    # "train" with images directly inside is a class, as in train, car and plane.
    splits = [folder for folder in named if any(map(_has_images, subfolders(folder)))]
    if not splits:
        if len(named) > 1 and named == folders:
            raise InputError(
                f"{root} has splits but no class folders inside them. Sort the images into "
                f"{named[0].name}/<class>/, or pass a CSV of path and label as --data."
            )
        return _list_classes(root, TRAIN)
    if stray := [folder for folder in folders if folder not in named and _has_images(folder)]:
        raise InputError(
            f"{root} holds the split {splits[0].name!r} beside {stray[0].name!r}, which could be a "
            f"split or a class. Move it out, or rename it to one of: {', '.join(SPLITS)}."
        )
    by_role: dict[str, Path] = {}
    for folder in splits:
        other = by_role.setdefault(SPLITS[folder.name.lower()], folder)
        if other != folder:
            raise InputError(f"{other} and {folder} are the same kind of split. Keep one of them.")
    if VALIDATION in by_role:
        by_role.pop(TEST, None)
    return [image for role, folder in by_role.items() for image in _list_classes(folder, role)]


def _list_classes(parent: Path, split: str) -> list[Labelled]:
    images = []
    for folder in subfolders(parent):
        label = clean(folder.name)
        found = [Labelled(label, path, split) for path in images_under(folder)]
        if not found and split == TRAIN:
            logger.info("Note: %s has no images, so it is not a class.", folder)
        images += found
    if not images:
        raise InputError(
            f"{parent} has no class folders with images. Expected {parent / '<class>' / '<image>'}"
            ", or a CSV of path and label as --data."
        )
    if loose := sum(map(_is_image, _entries(parent))):
        logger.info(
            "Note: %d image(s) directly in %s have no class and are left out.", loose, parent
        )
    return images
