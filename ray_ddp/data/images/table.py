"""Reads a CSV or TSV of image paths and labels."""

import logging
import os
import re
import unicodedata
from pathlib import Path

from ray_ddp.data.images.cells import Rows, file_cells, read_rows
from ray_ddp.data.images.folders import Labelled, clean
from ray_ddp.data.images.holdout import is_legacy
from ray_ddp.data.images.locate import locate
from ray_ddp.data.images.splits import (
    SPLITS,
    TRAIN,
    VALIDATION,
    header_word,
    is_split_header,
    split_in_name,
    splits_of_paths,
    splits_of_rows,
)
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import escaped

logger = logging.getLogger(__name__)

# Most specific first: a table with both "path" and "image" columns means the path.
PATHS = ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img",
         "filepaths", "fname", "imagename", "imgname")  # fmt: skip
VAGUE_PATHS = ("imageid", "imgid", "idcode", "name", "id")
IDS = set(VAGUE_PATHS) - {"name"}  # which are never the label
LABELS = ("label", "class", "classname", "category", "target", "labels")


def list_table(table: Path) -> list[Labelled]:
    """Returns the images that a table lists, each once, with the split of its column or folder."""
    header, columns, rows = _find_columns(table, read_rows(table))
    lines = [line for line, _ in rows]
    names, labels = (_column(rows, at) for at in columns)
    for line, name, label in zip(lines, names, labels, strict=True):
        where = f"{table}, line {line}"
        if not (name and label):
            empty = "label" if name else "path"
            raise InputError(f"{where} has no {empty}. Fill it in, or delete the row.")
        if re.search(r"[\x00-\x1f]", label):
            raise InputError(f"{where}: the label {label!r} has a control character in it.")
    labels = [clean(label) for label in labels]
    _check_labels(table, lines, labels)
    others = {name: _column(rows, at) for at, name in enumerate(header) if at not in columns}
    splits = splits_of_rows(table, lines, others)
    paths = locate(table, names, splits)
    if splits is None and not is_legacy():
        splits = splits_of_paths(table, paths, labels)
    if splits is None:
        _note_unread_table(table)
    images: dict[Path, tuple[int, Labelled]] = {}
    for row, line in enumerate(lines):
        image = Labelled(labels[row], paths[row], splits[row] if splits else TRAIN)
        first_line, first = images.setdefault(image.path, (line, image))
        if first != image:
            raise InputError(
                f"{table}, line {line} and line {first_line} disagree about {names[row]!r}. "
                "Delete one of them."
            )
    return [image for _, image in images.values()]


def list_paths(table: Path) -> tuple[list[Path], dict[str, list[str]], list[str]]:
    """Returns each row's image, the columns by their headers, and the paths as they are written.

    It needs no labels, and keeps a row that repeats another.
    """
    line, first = (rows := read_rows(table))[0]
    header = [] if file_cells(first) else first
    if not (rows := [row for row in rows if row[1] != header]):
        raise InputError(f"{table} lists no images.")
    if not (paths := _path_columns([header_word(cell) for cell in header], rows)):
        raise InputError(
            f"cannot tell from line {line} of {table} which column holds the image. Begin the "
            "table with a row that has the header 'path'."
        )
    names = _column(rows, paths[0])
    columns = {name: _column(rows, at) for at, name in enumerate(header) if at != paths[0]}
    splits = splits_of_rows(table, [line for line, _ in rows], columns)
    return locate(table, names, splits), columns, names


def _path_columns(words: list[str], rows: Rows) -> list[int]:
    """Returns the columns that may name the images, the likeliest first."""
    named, files = {word: at for at, word in enumerate(words)}, file_cells(rows[0][1])
    paths = [named[word] for word in PATHS if word in named]
    paths += files if len(files) == 1 else []  # as in id,photo,label
    return paths + [named[word] for word in VAGUE_PATHS if word in named]


def _column(rows: Rows, at: int) -> list[str]:
    return [cells[at] if at < len(cells) else "" for _, cells in rows]


def _note_unread_table(table: Path) -> None:
    split, rest = split_in_name(table.stem)
    for other in sorted(table.parent.glob(f"*{table.suffix}")) if split == TRAIN else ():
        if split_in_name(other.stem) == (VALIDATION, rest):
            logger.info(
                "Note: %s is not read. To validate on it, join the tables with a column 'split'.",
                escaped(other),
            )


def _check_labels(table: Path, lines: list[int], labels: list[str]) -> None:
    spellings: dict[object, tuple[int, str]] = {}
    for line, label in zip(lines, labels, strict=True):
        first_line, spelling = spellings.setdefault(_meaning(label), (line, label))
        if spelling != label:
            raise InputError(
                f"{table}, line {line} has the label {label!r} and line {first_line} has "
                f"{spelling!r}. Spell one class the same way, or two classes more differently."
            )
    if all(spelling.lower() in SPLITS for _, spelling in spellings.values()):
        raise InputError(f"{table} has splits where labels should be. Add a 'label' column.")


def _find_columns(table: Path, rows: Rows) -> tuple[list[str], tuple[int, int], Rows]:
    """Returns the header, the columns of the path and the label, and the rows of images.

    The first row is the header, unless it names an image.
    """
    line, first = rows[0]
    header = [] if file_cells(first) else first
    rows = [row for row in rows if row[1] != header]
    if not rows:
        raise InputError(f"{table} lists no images.")
    words = [header_word(cell) for cell in header]
    named = {word: at for at, word in enumerate(words)}
    filled, paths = [at for at, cell in enumerate(first) if cell], _path_columns(words, rows)
    rest = [at for at in filled if at not in paths[:1] and not (header and words[at] in IDS)]
    labels = [named[word] for word in LABELS if named.get(word) in rest][:1]
    labels = labels or [at for at in rest if not (header and is_split_header(header[at]))]
    if paths and rest and not labels:
        raise InputError(f"{table} has splits where labels should be. Add a 'label' column.")
    # A first row that names a file without an image's extension is no header either.
    if not paths or len(labels) != 1 or (header and _is_file(table, header, paths[0])):
        raise InputError(
            f"cannot tell from line {line} of {table} which columns hold the image and its label. "
            "Begin the table with a row that has the headers 'path' and 'label'."
        )
    used = {words[at] for at in (paths[0], labels[0]) if header} - {""}
    for word in words:
        if (word in used or is_split_header(word)) and words.count(word) > 1:
            raise InputError(f"{table}, line {line} has two columns named {word!r}. Rename one.")
    return header, (paths[0], labels[0]), _within(table, rows, filled[-1] + 1)


def _is_file(table: Path, cells: list[str], at: int) -> bool:
    return at < len(cells) and os.path.isfile(table.parent / cells[at].replace("\\", "/"))


def _within(table: Path, rows: Rows, width: int) -> Rows:
    for line, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"{table}, line {line} has more cells than the table has columns. "
                "Put a value that contains the separator in double quotes."
            )
    return rows


def _meaning(label: str) -> object:
    """Equal for labels that a spreadsheet or a typist may have made of one class: 1 and 1.0."""
    plain = unicodedata.normalize("NFKC", label).removesuffix(".")
    return re.sub(r"^(\d+)[.,]0+$", r"\1", plain).casefold()
