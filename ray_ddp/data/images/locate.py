"""Finds the files that a table names: by path, or by an id without its folder or extension."""

import collections
import functools
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ray_ddp.data.images.folders import clean, images_in, subfolders
from ray_ddp.data.images.splits import TEST, TRAIN, VALIDATION, split_in_name
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import escaped

logger = logging.getLogger(__name__)

IMAGE_FOLDER = re.compile("train|val|test|ima?g|photo|pic|jpe?g|png|tif|data", re.IGNORECASE)
# Where a split's images are looked for first. Validation rows are often a part of train/.
HOMES = {TRAIN: (TRAIN,), VALIDATION: (VALIDATION, TRAIN), TEST: (TEST,)}

Index = dict[str, list[Path]]  # a folder's images, by name with and without the extension


def locate(table: Path, names: Sequence[str], splits: Sequence[str] | None) -> list[Path]:
    """Returns a path for each name. One that is not found stays as written, to be reported later.

    Raises:
        InputError: If a name fits two files, or no name fits any.
    """
    names = [name.replace("\\", "/") for name in names]
    paths = [_as_written(table.parent, name) for name in names]
    missing = collections.defaultdict(list)
    of_table = split_in_name(table.stem)[0]
    for row, path in enumerate(paths):
        if not os.path.isfile(path):
            missing[splits[row] if splits else of_table].append(row)
    none_as_written = sum(map(len, missing.values())) == len(names)
    folders = [table.parent, *(_image_folders(table) if none_as_written else ())]
    index, used = functools.cache(_index), set()
    for split, rows in missing.items():
        hits = {folder: _matches(folder, names, rows, index) for folder in folders}
        searched = _nearest(table, [folder for folder in folders if hits[folder]], split)
        used.update(searched)
        for row in rows:
            files = [file for folder in searched for file in hits[folder].get(row, ())]
            if len({file.resolve() for file in files} if files[1:] else files) > 1:
                raise InputError(
                    f"{table}: {names[row]!r} could be {escaped(files[0])} or {escaped(files[1])}. "
                    "Write the paths in full, with their folder and extension."
                )
            paths[row] = files[0] if files else paths[row]
    if none_as_written and not used:
        raise InputError(
            f"none of the images in {table} was found; {escaped(paths[0])}: no such file. Write "
            "paths relative to the table, or put it beside the folder of images."
        )
    if elsewhere := sorted(escaped(folder) for folder in used - {table.parent}):
        logger.info("Note: the images of %s are taken from %s.", table, ", ".join(elsewhere))
    return paths


def _as_written(base: Path, path: str) -> Path:
    spellings = (path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD")))
    candidates = [base / os.path.expanduser(each) for each in dict.fromkeys(spellings)]
    return next(filter(os.path.exists, candidates), candidates[0])


def _image_folders(table: Path) -> Iterator[Path]:
    """Folders such as train, images, train/train and images/val, beside the table."""

    def likely(parent: Path) -> list[Path]:
        return [
            f for f in subfolders(parent) if IMAGE_FOLDER.search(f.name) or f.name == table.stem
        ]

    for folder in likely(table.parent):
        yield folder
        yield from likely(folder)


def _index(folder: str) -> Index:
    index = collections.defaultdict(list)
    for file in images_in(Path(folder)) if os.path.isdir(folder) else ():
        for name in (file.name, file.stem):
            index[clean(name)].append(file)
    return index


def _matches(
    folder: Path, names: Sequence[str], rows: list[int], index: Callable[[str], Index]
) -> dict[int, list[Path]]:
    places = ((row, *os.path.split(os.path.join(folder, names[row]))) for row in rows)
    return {row: files for row, parent, name in places if (files := index(parent).get(clean(name)))}


def _nearest(table: Path, folders: list[Path], split: str | None) -> list[Path]:
    """Leaves out the folders of other splits: train/ and test/ often both count from 1."""
    named = {folder: split_in_name(str(folder.relative_to(table.parent)))[0] for folder in folders}
    for home in HOMES[split] if split else ():
        if home in named.values():
            return [folder for folder in folders if named[folder] in (home, None)]
    return folders
