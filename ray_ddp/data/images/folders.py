"""Finds labelled images in class folders."""

import collections
import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ray_ddp.data.images.decode import EXTENSIONS
from ray_ddp.data.images.splits import SPLITS, TEST, TRAIN, VALIDATION, split_in_name
from ray_ddp.errors import InputError
from ray_ddp.wording import count, escaped, printable

logger = logging.getLogger(__name__)

MAX_DEPTH = 8
TABLE_EXTENSIONS = (".csv", ".tsv", ".txt")
KINDS_NAMED = 5
SYSTEM_NAMES = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information",
                "lost+found", "#recycle", "thumbs.db", "desktop.ini")  # fmt: skip


class Labelled(NamedTuple):
    label: str
    path: Path
    split: str = TRAIN


def clean(name: str) -> str:
    """macOS and Linux spell the same accented name differently."""
    return unicodedata.normalize("NFC", printable(name)).strip()


def _entries(folder: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as found:
            visible = [e for e in found if e.name[0] != "." and e.name.lower() not in SYSTEM_NAMES]
    except OSError as error:
        raise InputError(f"cannot read the folder {escaped(folder)}: {error.strerror}.") from None
    return sorted(visible, key=lambda entry: entry.name)


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in EXTENSIONS


def _files_in(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if not entry.is_dir()]


def images_in(folder: Path) -> list[Path]:
    """The images directly in the folder."""
    return list(filter(_is_image, _files_in(folder)))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def images_under(folder: Path) -> list[Path]:
    """The images at any depth. A note counts the other files."""
    files = list(_files_under(folder))
    _note_passed_over(folder, files)
    return list(filter(_is_image, files))


def _files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:
        raise InputError(
            f"{escaped(folder)} links back to a folder that holds it. Remove the link."
        )
    if len(above) > MAX_DEPTH:
        raise InputError(
            f"{escaped(folder)} is nested deeper than the limit of {MAX_DEPTH} folders."
        )
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files_under(Path(entry.path), (*above, folder.resolve()))
        else:
            yield Path(entry.path)


def _has_images(folder: Path) -> bool:
    return any(map(_is_image, _files_under(folder)))


def _note_passed_over(folder: Path, files: Iterable[Path]) -> None:
    kinds = collections.Counter(file.suffix.lower() for file in files if not _is_image(file))
    if kinds:
        named = [f"{n:,} {kind or 'with none'}" for kind, n in kinds.most_common(KINDS_NAMED)]
        # A warning goes to standard error, and so stays out of the CSV that predict prints.
        logger.warning(
            "Note: passed over %s in %s without a known image extension: %s%s.",
            count(kinds.total(), "file"), escaped(folder), escaped(", ".join(named)),
            " and others" if len(kinds) > KINDS_NAMED else "",
        )  # fmt: skip


def list_folder(root: Path, with_test: bool = False) -> list[Labelled]:
    """The images of `root/<class>/` or of `root/<split>/<class>/`.

    A test folder beside a validation folder is read only `with_test`.
    """
    folders = subfolders(root)
    named = [folder for folder in folders if folder.name.lower() in SPLITS]
    # "train" with images directly inside is a class, as in train, car and plane.
    splits = [folder for folder in named if any(map(_has_images, subfolders(folder)))]
    if not splits:
        if named and named == folders:
            raise InputError(
                f"{root} has splits but no class folders inside them. Sort the images into "
                f"{named[0].name}/<class>/, or pass {_a_table(root)} as --data."
            )
        _refuse_splits_as_classes(root, folders)
        return _list_classes(root, TRAIN)
    if stray := [folder for folder in folders if folder not in named and _has_images(folder)]:
        raise InputError(
            f"{root} holds the split {splits[0].name!r} beside {stray[0].name!r}, which could be a "
            f"split or a class. Move it out, or rename it to one of: {', '.join(SPLITS)}."
        )
    for folder in named:
        if folder not in splits:
            _pass_over_split(root, folder)
    by_role: dict[str, Path] = {}
    for folder in splits:
        other = by_role.setdefault(SPLITS[folder.name.lower()], folder)
        if other != folder:
            raise InputError(f"{other} and {folder} are the same kind of split. Keep one of them.")
    if VALIDATION in by_role and not with_test:
        by_role.pop(TEST, None)
    return [image for role, folder in by_role.items() for image in _list_classes(folder, role)]


def _a_table(root: Path) -> str:
    tables = [file.name for file in _files_in(root) if file.suffix.lower() in (".csv", ".tsv")]
    examples = f" (here: {escaped(', '.join(tables[:KINDS_NAMED]))})" if tables else ""
    return f"a CSV of path and label{examples}"


def _refuse_splits_as_classes(root: Path, folders: list[Path]) -> None:
    """A model would learn to tell train_images from test_images, and get a score for it."""
    alike: dict[tuple[str, ...], tuple[str, Path]] = {}
    for folder in folders:
        split, rest = split_in_name(folder.name)
        if split and _has_images(folder):
            first_split, first = alike.setdefault(tuple(rest), (split, folder))
            if first_split != split:
                raise InputError(
                    f"{root} holds {first.name!r} and {folder.name!r}, which look like splits, not "
                    "classes. Arrange them as train/<class>/ and val/<class>/, or pass "
                    f"{_a_table(root)} as --data."
                )


def _pass_over_split(root: Path, folder: Path) -> None:
    """Deals with a split that has no class folders. Only a test set is published unlabelled."""
    loose = len(images_under(folder))
    if loose and SPLITS[folder.name.lower()] != TEST:
        raise InputError(
            f"{folder} has {count(loose, 'image')} but no class folders, so their labels are "
            f"unknown. Sort them into {folder.name}/<class>/, move the folder out, or pass "
            f"{_a_table(root)} as --data."
        )
    logger.info("Note: %s is left out: it has %s and no classes.", folder, count(loose, "image"))


def _list_classes(parent: Path, split: str) -> list[Labelled]:
    files = {folder: list(_files_under(folder)) for folder in subfolders(parent)}
    _note_passed_over(parent, (file for each in files.values() for file in each))
    images, empty = [], []
    for folder, inside in files.items():
        label = clean(folder.name)
        found = [Labelled(label, path, split) for path in inside if _is_image(path)]
        images += found
        if not found:
            empty.append(folder)
    if not images:
        raise InputError(
            f"{parent} has no class folders with images. Expected {parent / '<class>' / '<image>'}"
            f", or {_a_table(parent)} as --data."
        )
    if empty and split == TRAIN:
        others = f" Nor are {count(len(empty) - 1, 'other folder')}." if empty[1:] else ""
        logger.info("Note: %s has no images, so it is not a class.%s", escaped(empty[0]), others)
    if loose := len(images_in(parent)):
        logger.info(
            "Note: %d image(s) directly in %s have no class and are left out.", loose, parent
        )
    return images
