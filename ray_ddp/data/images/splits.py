"""The names of splits, and how folders and a table's columns spell them."""

import functools
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ray_ddp.errors import InputError
from ray_ddp.utils.wording import escaped

logger = logging.getLogger(__name__)

TRAIN, VALIDATION, TEST = "train", "validation", "test"
ROLES = (TRAIN, VALIDATION, TEST)
SPLITS = {
    "train": TRAIN, "training": TRAIN,
    "val": VALIDATION, "valid": VALIDATION, "validation": VALIDATION,
    "test": TEST, "testing": TEST,
}  # fmt: skip
SPLIT_HEADERS = ("split", "subset", "set", "partition")
FLAG_HEADER = re.compile(rf"(?:is|in|for)?({'|'.join(SPLITS)})(?:set|split|image|img)?")
FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "1,0", "1.00"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "0,0", "0.00"), False),
}


def header_word(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def is_split_header(header: str) -> bool:
    word = header_word(header)
    return word in SPLIT_HEADERS or bool(FLAG_HEADER.fullmatch(word))


def split_in_name(name: str) -> tuple[str | None, list[str]]:
    """Returns the split in a name like seg_train, val2017 or trainLabels, and its other words."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    named = {SPLITS[word] for word in words if word in SPLITS}
    return named.pop() if len(named) == 1 else None, [w for w in words if w not in SPLITS]


def splits_of_rows(
    table: Path, lines: Sequence[int], columns: Mapping[str, Sequence[str]]
) -> list[str] | None:
    """Returns each row's split, or None if none of the columns, given by header, tells of splits.

    Raises:
        InputError: If a value has no clear meaning, or two columns disagree.
    """
    meanings = {
        header: meaning
        for header, cells in columns.items()
        if (meaning := _meanings(table, header, {cell.lower() for cell in cells}))
    }
    if not meanings:
        for header in columns:
            if re.search("fold(?!er)|split|holdout|heldout", header_word(header)):
                logger.info("Note: the column %r of %s is not read as a split.", header, table)
        return None
    if [header_word(header) for header in meanings] != ["split"]:
        logger.info("Note: the split is read from %s.", " and ".join(map(repr, meanings)))
    splits = []
    for row, line in enumerate(lines):
        possible = set(ROLES)
        for header, meaning in meanings.items():
            cell = columns[header][row]
            if cell.lower() not in meaning:
                expected = "true or false" if "true" in meaning else "train, val or test"
                raise InputError(f"{table}, line {line}: {header!r} is {cell!r}, not {expected}.")
            possible &= meaning[cell.lower()]
        if not possible:
            raise InputError(
                f"{table}, line {line}: the columns {' and '.join(map(repr, meanings))} disagree "
                "about the split. Keep one of them."
            )
        splits.append(min(possible, key=ROLES.index))
    return splits


def splits_of_paths(table: Path, paths: Sequence[Path], labels: Sequence[str]) -> list[str] | None:
    """Returns each row's split by the folders of its image, or None if they hold nothing out.

    Folders that all paths share do not count, nor does one that is named after the row's label.

    Raises:
        InputError: If some images lie in a held-out folder, and others in no split's folder.
    """
    folders = {
        row: os.path.dirname(os.path.abspath(path))
        for row, path in enumerate(paths)
        if os.path.isfile(path)  # the others are reported later
    }
    shared = len(os.path.commonpath(list(set(folders.values())))) if folders else 0

    @functools.cache
    def split_of(folder: str, label: str) -> str | None:
        parts = (p for p in Path(folder[shared:]).parts if header_word(p) != header_word(label))
        return next(filter(None, (split_in_name(part)[0] for part in parts)), None)

    splits = {row: split_of(folder, labels[row]) for row, folder in folders.items()}
    examples = {split: escaped(paths[row]) for row, split in splits.items()}
    held_out = examples.get(TEST) or examples.get(VALIDATION)
    if len(examples) < 2 or not held_out:
        return None
    if None in examples:
        raise InputError(
            f"{table} lists {held_out}, which its folder holds out, and {examples[None]}, which is "
            "in no split's folder. Add a column 'split' of train, val and test."
        )
    logger.info("Note: the split of %s is read from the folders of its images.", table)
    return [splits.get(row) or TRAIN for row in range(len(paths))]


def _meanings(table: Path, header: str, values: set[str]) -> dict[str, set[str]] | None:
    """The splits that each value allows, or None for a column about something else."""
    word, filled = header_word(header), values - {""}
    flag = FLAG_HEADER.fullmatch(word)
    unclear = word in SPLIT_HEADERS or word == "valid"  # "valid" may also mean "usable"
    if unclear and filled and filled <= FLAGS.keys():
        raise InputError(
            f"{table}: the column {header!r} holds {' and '.join(sorted(filled))}, which does not "
            "say which rows are held out. Name it is_valid or is_train, or write train and val."
        )
    if flag and not filled & SPLITS.keys() and (word not in SPLITS or filled & FLAGS.keys()):
        named = {SPLITS[flag[1]]}
        return {value: named if true else set(ROLES) - named for value, true in FLAGS.items()}
    trains = any(SPLITS.get(value) == TRAIN for value in filled)
    holds_out = any(re.search(r"\b(val|valid|validation|dev|eval)\b|test", v) for v in filled)
    if word in SPLIT_HEADERS or (trains and holds_out and len(filled) <= len(SPLITS)):
        return {value: {split} for value, split in SPLITS.items()}
    return None
