"""Finds labelled images in class folders."""

import collections
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ray_ddp.data.images.decode import EXTENSIONS, FORMATS, begins_as_image
from ray_ddp.data.images.holdout import is_legacy
from ray_ddp.data.images.splits import SPLITS, TEST, TRAIN, VALIDATION, split_in_name
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import count, escaped, printable

logger = logging.getLogger(__name__)

MAX_DEPTH = 8
TABLE_EXTENSIONS = (".csv", ".tsv", ".txt")
KINDS_NAMED = 5
EXTENSION = re.compile(r"\.[a-z][a-z0-9]{0,9}~?")  # unlike the ends of IMG.0042 and a.jpg?w=300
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
    """A file of another extension is not looked into: a .nef or a .bak would pass for an image."""
    suffix = file.suffix.lower()
    if is_legacy() or EXTENSION.fullmatch(suffix):
        return suffix in EXTENSIONS
    return begins_as_image(file)


def _files_in(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if not entry.is_dir()]


def images_in(folder: Path) -> list[Path]:
    """The images directly in the folder."""
    return list(filter(_is_image, _files_in(folder)))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def images_under(folder: Path) -> list[Path]:
    """The images at any depth. A note counts the other files."""
    images, others = _sorted_out(folder)
    _note_passed_over(folder, others)
    return images


def _sorted_out(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns the images at any depth, and the other files."""
    images: list[Path] = []
    others: list[Path] = []
    for file in _files_under(folder):
        (images if _is_image(file) else others).append(file)
    return images, others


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
    kinds = collections.Counter(file.suffix.lower() for file in files)
    if kinds:
        named = [f"{n:,} {kind or 'with none'}" for kind, n in kinds.most_common(KINDS_NAMED)]
        # A warning goes to standard error, and so stays out of the CSV that predict prints.
        logger.warning(
            "Note: passed over %s in %s of no known image format. By extension: %s%s.",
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
    files = {folder: _sorted_out(folder) for folder in subfolders(parent)}
    images = [
        Labelled(label, path, split)
        for label, (found, _) in zip((clean(f.name) for f in files), files.values(), strict=True)
        for path in found
    ]
    if not images:
        raise InputError(
            f"{parent} has no class folders with images. Expected {parent / '<class>' / '<image>'}"
            f", or {_a_table(parent)} as --data."
        )
    empty = [folder for folder, (found, _) in files.items() if not found]
    for folder in empty:
        if (unread := files[folder][1]) and not is_legacy():
            raise InputError(
                f"{escaped(folder)} has {count(len(unread), 'file')}, such as "
                f"{escaped(unread[0].name)}, and no image. If it is a class, save them as one of "
                f"{', '.join(FORMATS)}, with that extension. If not, move it out."
            )
    _note_passed_over(parent, (file for _, rest in files.values() for file in rest))
    if empty and split == TRAIN:
        others = f" Nor are {count(len(empty) - 1, 'other folder')}." if empty[1:] else ""
        logger.info("Note: %s has no images, so it is not a class.%s", escaped(empty[0]), others)
    if loose := len(images_in(parent)):
        logger.info(
            "Note: %d image(s) directly in %s have no class and are left out.", loose, parent
        )
    return images
