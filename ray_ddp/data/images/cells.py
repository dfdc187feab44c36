"""Reads the cells of a CSV or TSV file."""

import csv
import io
import os
import re
from pathlib import Path

from ray_ddp.data.images.decode import EXTENSIONS
from ray_ddp.errors import InputError

MAX_BYTES = 256 << 20
SEPARATORS = ",;\t|"
QUOTED = re.compile(r'"[^"]*"')

Rows = list[tuple[int, list[str]]]  # line number and cells


def read_rows(table: Path) -> Rows:
    """Returns the rows that are not blank, from the first that has two cells or names an image.

    That line gives the separator. The lines of one cell above it are titles.
    """
    lines = io.StringIO(_read_text(table), newline="").readlines()
    for skipped, line in enumerate(lines):
        bare = QUOTED.sub("x", line)
        cells = [cell.strip() for cell in re.split(f"[{SEPARATORS}]", bare) if cell.strip()]
        if len(cells) > 1 or file_cells(cells):
            return _rows(table, lines, skipped, _separator(table, skipped + 1, bare))
    raise InputError(
        f"{table} has no row of two cells. Separate the columns 'path' and 'label' by commas."
    )


def file_cells(cells: list[str]) -> list[int]:
    """Returns the positions of the cells that end in an image's extension."""
    return [at for at, cell in enumerate(cells) if os.path.splitext(cell)[1].lower() in EXTENSIONS]


def _read_text(table: Path) -> str:
    if table.stat().st_size > MAX_BYTES:
        raise InputError(f"{table} is larger than the limit of {MAX_BYTES >> 20} MB.")
    fix = "Save it as 'CSV UTF-8'."
    try:
        text = table.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{table}, line {line}, is not in UTF-8. {fix}") from None
    if "\0" in text:
        raise InputError(f"{table} has NUL characters, as UTF-16 has. {fix}")
    return text


def _separator(table: Path, number: int, line: str) -> str:
    found = [each for each in SEPARATORS if each in line.strip()]
    if "\t" in found and table.suffix.lower() == ".tsv":
        return "\t"
    if len(found) > 1:
        raise InputError(
            f"{table}, line {number}, has {' and '.join(map(repr, found))}, and either could "
            "separate the columns. Put the cell that contains one in double quotes."
        )
    return found[0] if found else ","


def _rows(table: Path, lines: list[str], skipped: int, separator: str) -> Rows:
    # Unless it is strict, a quote that is never closed swallows the rows below.
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = [], skipped + 1
    try:
        for cells in reader:
            rows.append((line, [cell.strip() for cell in cells]))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{table}, line {line}: {error}. Check its quotes.") from None
    return [(line, cells) for line, cells in rows if any(cells)]
