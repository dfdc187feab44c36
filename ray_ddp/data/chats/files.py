"""Finds the splits of --data, and reads their rows from JSON Lines, JSON, CSV or Parquet."""

import csv
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Collection, Iterator
from typing import IO, NamedTuple

from ray_ddp.data.shards.files import S3, ShardFile
from ray_ddp.data.shards.membership import HELD_OUT, is_data, refuse_gaps, split_words
from ray_ddp.data.shards.patterns import QUERY, files_under, has_suffix
from ray_ddp.data.shards.text import MAX_RECORD_BYTES, READ_BYTES
from ray_ddp.data.shards.trees import Disk, Listing, Tree
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import escaped, some_of

TEXT_SUFFIXES = ".jsonl", ".ndjson", ".json", ".csv", ".tsv"
SUFFIXES = (".parquet", *TEXT_SUFFIXES, *(f"{suffix}.gz" for suffix in TEXT_SUFFIXES))
OTHER_PACKED = tuple(f"{s}.{end}" for s in TEXT_SUFFIXES for end in ("zst", "bz2", "xz", "zip"))
MAX_ARRAY_CHARACTERS = 1 << 30  # of a JSON array, which is held in memory
BETWEEN_ITEMS = re.compile(r"\s*([,\]]?)\s*")


class Row(NamedTuple):
    place: str  # the file, with the line or the row
    value: object


def bad_row(place: str, problem: object) -> InputError:
    return InputError(f"{place}: {escaped(str(problem))}")


def find_splits(data: str | os.PathLike[str]) -> dict[str, list[ShardFile]]:
    """Returns the files of "train", and of any "validation" and "test" that a folder has.

    Files that name no split, beside others that do, are under "".
    """
    path, tree = _tree_of(os.fspath(data))
    if not tree.exists(path):
        raise InputError(f"{escaped(path)} does not exist. Check --data.")
    paths = sorted(files_under(tree, path)) if tree.is_folder(path) else [path]
    packed = {each.rpartition(".")[0]: each for each in paths if has_suffix(each, OTHER_PACKED)}
    if unread := some_of(packed[each] for each in sorted(packed.keys() - paths)):
        raise InputError(f"{unread} cannot be read. Unpack it, or pack it with gzip.")
    if not (paths := [each for each in paths if has_suffix(each, SUFFIXES)]):
        raise InputError(
            f"{escaped(path)} has no data in a known format. Save it with a name that ends in "
            ".jsonl, .json, .csv or .parquet."
        )
    if not tree.is_folder(path):
        return {"train": [tree.open(path)]}
    splits: dict[str, list[str]] = {}
    for each in paths:
        splits.setdefault(_split_of(each.removeprefix(f"{path}/")), []).append(each)
    if splits.keys() == {""}:
        splits["train"] = splits.pop("")
    if "train" not in splits:
        raise InputError(
            f"{escaped(path)} has {some_of(map(os.path.basename, paths))}. Put `train` into the "
            "name of the training set's files."
        )
    for own in (own for split, own in splits.items() if split):
        refuse_gaps(own, is_data)
        if len({each.removesuffix(".gz").rpartition(".")[2] for each in own}) > 1:
            raise InputError(
                f"{some_of(own)} are of one split and in several formats, and may be the same "
                "rows. Keep one format, or name one file as --data."
            )
    return {split: [tree.open(each) for each in own] for split, own in splits.items()}


def _tree_of(data: str) -> tuple[str, Tree]:
    if not data.startswith(S3):
        if "://" in data:
            raise InputError(f"data cannot be read from {escaped(data)}. Use a path or s3://.")
        return os.path.abspath(os.path.expanduser(data)).rstrip("/"), Disk()
    query = QUERY.search(data)
    path = (data.replace(query[0], "") if query else data).rstrip("/")
    return path, Listing(path, query[1] if query else "")


def _split_of(name: str) -> str:
    words = split_words(name)
    if words & {"test", "testing"}:
        return "test"
    if words & {*HELD_OUT, "eval", "evaluation"}:
        return "validation"
    return "train" if words & {"train", "training"} else ""


def read_rows(file: ShardFile, known_columns: Collection[str]) -> Iterator[Row]:
    """Yields the file's rows. A table's header is split so as to have one of the known columns."""
    content: IO[bytes] = io.BufferedReader(_Seekable(file), READ_BYTES)
    name = file.path.lower()
    if name.endswith(".parquet"):
        yield from _parquet_rows(file, content)
        return
    unpacked = gzip.open(content) if name.endswith(".gz") else content  # noqa: SIM115
    with io.TextIOWrapper(unpacked, "utf-8-sig", "surrogateescape", newline="") as text:
        try:
            if name.removesuffix(".gz").endswith((".csv", ".tsv")):
                yield from _table_rows(file, _lines(file, text), known_columns)
            else:
                yield from _json_rows(file, text)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise bad_row(str(file), f"the file is damaged ({error}). Replace it.") from None


class _Seekable(io.RawIOBase):
    def __init__(self, file: ShardFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        content = self._file.read(self._position, self._position + len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _lines(file: ShardFile, text: IO[str]) -> Iterator[str]:
    """Yields the lines. The first may be as long as a JSON array."""
    for number in itertools.count(1):
        most = MAX_ARRAY_CHARACTERS if number == 1 else MAX_RECORD_BYTES
        if not (line := text.readline(most)):
            return
        if len(line) == most:
            raise bad_row(f"{file}, line {number:,}", "it is too long. Save one row on each line.")
        try:
            line.encode()
        except UnicodeEncodeError:
            problem = "it is not UTF-8. Save the file as UTF-8."
            raise bad_row(f"{file}, line {number:,}", problem) from None
        yield line


def _json_rows(file: ShardFile, text: IO[str]) -> Iterator[Row]:
    lines, is_first = _lines(file, text), True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if is_first and line.lstrip().startswith("["):
            yield from _array_rows(file, itertools.chain(["\n" * (number - 1), line], lines))
            return
        place, is_first = f"{file}, line {number:,}", False
        try:
            value = json.loads(line.removeprefix("\ufeff"))  # as `cat` leaves one
        except (ValueError, RecursionError) as error:
            raise bad_row(place, _not_json(error)) from None
        yield Row(place, value)


def _array_rows(file: ShardFile, lines: Iterator[str]) -> Iterator[Row]:
    with io.StringIO() as whole:
        for each in lines:
            whole.write(each)
            if whole.tell() > MAX_ARRAY_CHARACTERS:
                raise bad_row(str(file), "a JSON array may have 1 GiB. Save it as JSON Lines.")
        text = whole.getvalue()
    decoder, at, counted, line = json.JSONDecoder(), text.index("[") + 1, 0, 1
    for number in itertools.count(1):
        gap = BETWEEN_ITEMS.match(text, at)
        assert gap
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        place = f"{file}, line {line:,} (row {number:,})"
        if gap[1] == "]" and gap.end() == len(text):
            return
        if gap[1] != ("," if number > 1 else ""):
            raise bad_row(place, "it is not JSON. Give one array, or one object on each line.")
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raise bad_row(place, _not_json(error)) from None
        yield Row(place, value)


def _not_json(error: Exception) -> str:
    cause = getattr(error, "msg", "it is nested too deeply")
    return f"it is not JSON ({cause}). Give one array, or one object on each line."


def _table_rows(file: ShardFile, lines: Iterator[str], known: Collection[str]) -> Iterator[Row]:
    first = next(lines, "")
    headers = {d: next(csv.reader([first], delimiter=d, skipinitialspace=True), []) for d in ",;\t"}
    delimiter = max(headers, key=lambda d: sum(n.strip().lower() in known for n in headers[d]))
    names = [name.strip() for name in headers[delimiter]]
    if first and not any(name.lower() in known for name in names):
        problem = f"it must name the columns, such as prompt,completion, and is {first.strip():.80}"
        raise bad_row(f"{file}, line 1", problem)
    # A completion often begins with a space on purpose, and a column's name never does.
    is_spaced, start = f"{delimiter} " in first, 2
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    before = csv.field_size_limit(MAX_RECORD_BYTES)
    try:
        for cells in reader:
            place, start = f"{file}, line {start:,}", reader.line_num + 2
            if not any(cell.strip() for cell in cells):
                continue
            if len(cells) < len([*filter(None, names)]) or any(cells[len(names) :]):
                problem = f"it has {len(cells)} cells, and the header {len(names)}."
                raise bad_row(place, f"{problem} Put quotes around a cell with a {delimiter!r}.")
            yield Row(place, {n: cell for n, cell in zip(names, cells, strict=False) if n and cell})
    except csv.Error as error:
        problem = f"it is not CSV ({error}). Close each quote, and double those inside a cell."
        raise bad_row(f"{file}, line {start:,}", problem) from None
    finally:
        csv.field_size_limit(before)


def _parquet_rows(file: ShardFile, content: IO[bytes]) -> Iterator[Row]:
    import pyarrow as pa  # which is slow to import
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(content).iter_batches(256, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from (Row(f"{file}, row {number:,}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, OSError) as error:
        raise bad_row(str(file), f"the file is damaged ({error}). Replace it.") from None
