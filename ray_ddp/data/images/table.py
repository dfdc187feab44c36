"""Reads a CSV or TSV of image paths and labels, as spreadsheets save them."""

import codecs
import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

from ray_ddp.data.images.decode import EXTENSIONS
from ray_ddp.data.images.folders import Labelled, clean
from ray_ddp.data.images.locate import locate
from ray_ddp.data.images.splits import (
    SPLITS,
    TRAIN,
    VALIDATION,
    header_word,
    is_split_header,
    split_in_name,
    splits_of_rows,
)
from ray_ddp.errors import InputError
from ray_ddp.wording import escaped

logger = logging.getLogger(__name__)

MAX_BYTES = 256 << 20
HEADER_WITHIN = 20  # rows
DELIMITERS = ",;\t|"
# Most specific first: a table with both "path" and "image" columns means the path.
COLUMNS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img",
             "filepaths", "fname", "imagename", "imgname", "imageid", "imgid", "idcode", "name",
             "id"),
    "label": ("label", "class", "classname", "category", "target", "labels"),
}  # fmt: skip
VAGUE_PATHS = ("imageid", "imgid", "idcode", "name", "id")

Rows = list[tuple[int, list[str]]]  # line number and cells
HeaderReader = Callable[[list[str]], dict[str, int] | None]


def list_table(table: Path) -> list[Labelled]:
    """The images that a table lists, each once. Without a split column all are for training."""
    header, columns, rows = _find_columns(table, _read_text(table))
    if not rows:
        raise InputError(f"{table} lists no images.")
    lines = [line for line, _ in rows]
    names, labels = (_column(rows, columns[name]) for name in ("path", "label"))
    for line, name, label in zip(lines, names, labels, strict=True):
        where = f"{table}, line {line}"
        if not (name and label):
            empty = "label" if name else "path"
            raise InputError(f"{where} has no {empty}. Fill it in, or delete the row.")
        if re.search(r"[\x00-\x1f]", label):
            raise InputError(f"{where}: the label {label!r} has a control character in it.")
    labels = [clean(label) for label in labels]
    _check_labels(table, lines, labels)
    others = {
        name: _column(rows, at) for at, name in enumerate(header) if at not in columns.values()
    }
    splits = splits_of_rows(table, lines, others)
    if splits is None:
        _note_unused_splits(table, names)
    paths = locate(table, names, splits)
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


def _column(rows: Rows, at: int) -> list[str]:
    return [cells[at] if at < len(cells) else "" for _, cells in rows]


def _note_unused_splits(table: Path, names: list[str]) -> None:
    split, rest = split_in_name(table.stem)
    for other in sorted(table.parent.glob(f"*{table.suffix}")) if split == TRAIN else ():
        if split_in_name(other.stem) == (VALIDATION, rest):
            logger.info(
                "Note: %s is not read. To validate on it, join the tables with a column 'split'.",
                escaped(other),
            )
    folders = {part.lower() for name in names for part in re.split(r"[/\\]", name)[:-1]}
    if len({SPLITS[folder] for folder in folders if folder in SPLITS}) > 1:
        logger.info(
            "Note: the paths in %s run through %s, but it has no split column, so all its rows "
            "are one set. Add a column 'split' to keep them apart.",
            table, " and ".join(sorted(folders & SPLITS.keys())),
        )  # fmt: skip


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


def _read_text(table: Path) -> str:
    if table.stat().st_size > MAX_BYTES:
        raise InputError(f"{table} is larger than the limit of {MAX_BYTES >> 20} MB.")
    raw = table.read_bytes()
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-32", "utf-16"]
    elif b"\0" in raw[:2]:
        encodings = ["utf-16-be" if raw[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.rstrip("\x1a")
    raise InputError(f"{table} is not text in a known encoding. Save it as 'CSV UTF-8'.")


def _rows(table: Path, text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{table}, line {reader.line_num}: {error}. Check its quotes.") from None
    return [(line, cells) for line, cells in rows if any(cells)]


def _find_columns(table: Path, text: str) -> tuple[list[str], dict[str, int], Rows]:
    """The header if there is one, the columns of the path and the label, and the rows below."""
    tops = {each: _rows(table, text[:65536], each)[:HEADER_WITHIN] for each in DELIMITERS}

    def below_header(find: HeaderReader) -> tuple[list[str], dict[str, int], Rows] | None:
        for delimiter, top in tops.items():
            for position, (line, cells) in enumerate(top):
                if columns := find(cells):
                    _refuse_twins(table, line, cells, columns)
                    rows = _rows(table, text, delimiter)[position + 1 :]
                    width = max(at for at, cell in enumerate(cells) if cell) + 1
                    rows = _within(table, [row for row in rows if row[1] != cells], width)
                    files = _file_cells(rows[0][1]) if rows else []
                    if header_word(cells[columns["path"]]) in VAGUE_PATHS and len(files) == 1:
                        columns["path"] = files[0]  # as in id,photo,label
                    return cells, columns, rows
        return None

    if found := below_header(_named_columns):
        return found
    for delimiter, top in tops.items():  # no header that we know: two columns, one of image files
        for position, (_, cells) in enumerate(top):
            filled, paths = [at for at, cell in enumerate(cells) if cell], _file_cells(cells)
            if len(filled) == 2 and len(paths) == 1:
                columns = {"path": paths[0], "label": sum(filled) - paths[0]}
                if position and len(above := top[position - 1][1]) > columns["label"]:
                    _refuse_split_as_label(table, above[columns["label"]])
                rows = _rows(table, text, delimiter)[position:]
                return [], columns, _within(table, rows, filled[-1] + 1)
            if paths:
                break
    if found := below_header(_id_and_one_more):
        _refuse_split_as_label(table, found[0][found[1]["label"]])
        return found
    raise InputError(
        f"cannot tell which columns of {table} hold the image and its label. "
        "Give them the headers 'path' and 'label'."
    )


def _file_cells(cells: list[str]) -> list[int]:
    return [at for at, cell in enumerate(cells) if os.path.splitext(cell)[1].lower() in EXTENSIONS]


def _position(cells: list[str], column: str) -> int | None:
    words = [header_word(cell) for cell in cells]
    return next((words.index(name) for name in COLUMNS[column] if name in words), None)


def _named_columns(cells: list[str]) -> dict[str, int] | None:
    path, label = _position(cells, "path"), _position(cells, "label")
    return None if path is None or label is None else {"path": path, "label": label}


def _id_and_one_more(cells: list[str]) -> dict[str, int] | None:
    """As in id,breed or id,breed,split."""
    path = _position(cells, "path")
    rest = [at for at, cell in enumerate(cells) if cell and at != path]
    labels = [at for at in rest if not is_split_header(cells[at])] or rest
    return {"path": path, "label": labels[0]} if path is not None and len(labels) == 1 else None


def _refuse_split_as_label(table: Path, header: str) -> None:
    if is_split_header(header):
        raise InputError(f"{table} has splits where labels should be. Add a 'label' column.")


def _refuse_twins(table: Path, line: int, cells: list[str], columns: dict[str, int]) -> None:
    words = [header_word(cell) for cell in cells]
    for at, word in enumerate(words):
        if (at in columns.values() or is_split_header(word)) and words.count(word) > 1:
            raise InputError(f"{table}, line {line} has two columns named {word!r}. Rename one.")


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
