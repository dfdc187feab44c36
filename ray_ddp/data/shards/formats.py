"""Picks the format in which `read_shards` reads each file."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ray_ddp.data.shards import gzipped
from ray_ddp.data.shards.columns import NULL, TEXT, ColumnTypes, Kind
from ray_ddp.data.shards.format import Format
from ray_ddp.data.shards.layout import block_bytes
from ray_ddp.data.shards.patterns import Found, Suffixes, has_suffix, shared_folder
from ray_ddp.data.shards.tar import Tar
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import some_of

if TYPE_CHECKING:
    import pyarrow as pa

JSON = (".json", ".json.gz")
JSON_LINES = (".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz")
SUFFIXES = {
    "parquet": (".parquet", ".parq", ".pq"),
    "tar": (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst"),  # three to be refused
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "jsonl": JSON_LINES + JSON,
    "csv": (".csv", ".csv.gz"),
}
KEY_ENDS = (None, "first dot", "last dot")


def searched_for(format: str | None) -> Suffixes:
    """Text beside binary shards only describes them, as a .json beside other text does."""
    if format is None:
        binary = SUFFIXES["parquet"] + SUFFIXES["tar"]
        return [binary, SUFFIXES["arrow"], JSON_LINES + SUFFIXES["csv"], JSON]
    if format not in SUFFIXES:
        raise InputError(f"format must be one of {', '.join(SUFFIXES)}, not {format!r}.")
    return [JSON_LINES, JSON, ("",)] if format == "jsonl" else [SUFFIXES[format], ("",)]


def chosen(
    found: Found,
    format: str | None,
    column_types: "Mapping[str, str | pa.DataType]",
    key_ends: str | None,
    like: Mapping[str, Kind] | None = None,
) -> list[Format]:
    """Returns the format of each file. Raises InputError if the files are of several.

    `like` has the columns of an earlier set, for which `column_types` was meant.
    """
    if key_ends not in KEY_ENDS:
        raise InputError(f"key_ends must be 'first dot' or 'last dot', not {key_ends!r}.")
    paths = [file.path for file in found.files]
    format, size = format or _by_extension(paths), block_bytes(sum(f.size for f in found.files))
    plain: Format = Tar(size, key_ends == "last dot")
    if format != "tar":
        plain = _table(found, format, _types(column_types), size, like)
    packed = gzipped.Gzipped(plain)
    return [packed if has_suffix(path, gzipped.SUFFIXES) else plain for path in paths]


def _by_extension(paths: list[str]) -> str:
    known = (name for path in paths for name in SUFFIXES if has_suffix(path, SUFFIXES[name]))
    if (format := next(known, None)) is None:
        raise InputError(
            f"read_shards does not know the extension of {some_of(paths)}. Give format= as one of "
            f"{', '.join(SUFFIXES)}, or read another format as a stream, with an IterableDataset."
        )
    if others := [path for path in paths if not has_suffix(path, SUFFIXES[format])]:
        raise InputError(
            f"a set has one format, and beside {format} files the pattern also matches "
            f"{some_of(others)}. End it in the shards' extension."
        )
    return format


def _table(
    found: Found, format: str, types: ColumnTypes, size: int, like: Mapping[str, Kind] | None
) -> Format:
    from ray_ddp.data.shards import arrow, csv, jsonl, parquet, rows  # pyarrow is slow to import

    root, numbered = found.root, rows.numbered_folders(found.root, found.files, types)
    folders = {name for file in found.files for name in rows.folder_columns(file, root)}
    types = tuple(pair for pair in types if pair[0] not in folders)
    if format == "csv" and like is not None:
        numeric = tuple(name for name, kind in like.items() if kind not in (TEXT, NULL))
        return csv.CsvLike(root, numbered, size, types, numeric)
    if format in ("jsonl", "csv"):
        return (csv.Csv if format == "csv" else jsonl.JsonLines)(root, numbered, size, types)
    if types and like is None:
        raise InputError(
            f"{format} files state their types, so column_types cannot set {types[0][0]}. Convert "
            "it in `transform`."
        )
    if format == "arrow":
        return arrow.Arrow(root, numbered, size)
    return parquet.Parquet(root, numbered, shared_folder([file.path for file in found.files]))


def _types(given: "Mapping[str, str | pa.DataType]") -> ColumnTypes:
    import pyarrow as pa

    try:
        return tuple((name, pa.field(name, type).type) for name, type in given.items())
    except (ValueError, TypeError) as error:
        raise InputError(
            f"column_types takes Arrow's types, such as 'string', 'int64' or 'float64': {error}."
        ) from None
