"""Reads a CSV or TSV of image paths and labels, as spreadsheets save them."""

import codecs
import csv
import io
import os
import re
import unicodedata
from pathlib import Path

from ray_ddp.data.images.decode import EXTENSIONS
from ray_ddp.data.images.folders import SPLITS, TRAIN, Labelled, clean
from ray_ddp.errors import InputError

MAX_BYTES = 256 << 20
HEADER_WITHIN = 20  # rows
DELIMITERS = ",;\t|"
# Most specific first: a table with both "path" and "image" columns means the path.
COLUMNS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img"),
    "label": ("label", "class", "classname", "category", "target", "labels"),
    "split": ("split", "subset", "set"),
}

Rows = list[tuple[int, list[str]]]  # line number and cells


def list_table(table: Path) -> list[Labelled]:
    columns, rows = _find_columns(table, _read_text(table))
    images: dict[Path, tuple[int, Labelled]] = {}
    spellings: dict[object, tuple[int, str]] = {}
    for line, cells in rows:
        row = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
        where = f"{table}, line {line}"
        if empty := [name for name, value in row.items() if not value]:
            raise InputError(f"{where} has no {empty[0]}. Fill it in, or delete the row.")
        if re.search(r"[\x00-\x1f]", row["label"]):
            raise InputError(f"{where}: the label {row['label']!r} has a control character in it.")
        split = SPLITS.get(row.get("split", TRAIN).lower())
        if split is None:
            raise InputError(f"{where}: split {row['split']!r} is not train, val or test.")
        image = Labelled(clean(row["label"]), _locate(table.parent, row["path"]), split)
        first_line, first = images.setdefault(image.path, (line, image))
        if first != image:
            raise InputError(
                f"{where} and line {first_line} disagree about {row['path']}. Delete one of them."
            )
        first_line, spelling = spellings.setdefault(_meaning(image.label), (line, image.label))
        if spelling != image.label:
            raise InputError(
                f"{where} has the label {image.label!r} and line {first_line} has {spelling!r}. "
                "Spell one class the same way, or two classes more differently."
            )
    if not images:
        raise InputError(f"{table} lists no images.")
    if all(spelling.lower() in SPLITS for _, spelling in spellings.values()):
        raise InputError(f"{table} has splits where labels should be. Add a 'label' column.")
    return [image for _, image in images.values()]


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


def _find_columns(table: Path, text: str) -> tuple[dict[str, int], Rows]:
    """Which column is which, and the rows below the header."""
    head = text[:65536]
    for delimiter in DELIMITERS:
        for position, (line, cells) in enumerate(_rows(table, head, delimiter)[:HEADER_WITHIN]):
            if columns := _header(table, line, cells):
                rows = _rows(table, text, delimiter)[position + 1 :]
                width = max(at for at, cell in enumerate(cells) if cell) + 1
                return columns, _within(table, [row for row in rows if row[1] != cells], width)
    for delimiter in DELIMITERS:  # no header that we know: two columns, one of them image files
        for position, (_, cells) in enumerate(_rows(table, head, delimiter)[:HEADER_WITHIN]):
            filled = [at for at, cell in enumerate(cells) if cell]
            paths = [at for at in filled if os.path.splitext(cells[at])[1].lower() in EXTENSIONS]
            if len(filled) == 2 and len(paths) == 1:
                columns = {"path": paths[0], "label": sum(filled) - paths[0]}
                rows = _rows(table, text, delimiter)[position:]
                return columns, _within(table, rows, filled[-1] + 1)
            if paths:
                break
    raise InputError(
        f"cannot tell which columns of {table} hold the image and its label. "
        "Give them the headers 'path' and 'label'."
    )


def _header(table: Path, line: int, cells: list[str]) -> dict[str, int] | None:
    words = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    found = {
        column: next((name for name in names if name in words), None)
        for column, names in COLUMNS.items()
    }
    if not (found["path"] and found["label"]):
        return None
    for name in found.values():
        if name and words.count(name) > 1:
            raise InputError(f"{table}, line {line} has two columns named {name!r}. Rename one.")
    return {column: words.index(name) for column, name in found.items() if name}


def _within(table: Path, rows: Rows, width: int) -> Rows:
    for line, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"{table}, line {line} has more cells than the table has columns. "
                "Put a value that contains the separator in double quotes."
            )
    return rows


def _locate(base: Path, written: str) -> Path:
    path = written.replace("\\", "/")
    spellings = (path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD")))
    candidates = [base / os.path.expanduser(each) for each in dict.fromkeys(spellings)]
    return next(filter(os.path.exists, candidates), candidates[0])


def _meaning(label: str) -> object:
    """Equal for labels that a spreadsheet or a typist may have made of one class: 1 and 1.0."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", label).casefold()
