"""Digests of all the labels behind a data set, which are taken without reading its samples."""

import contextlib
import hashlib
import inspect
import json
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from ray_ddp.data.cache import cache_root
from ray_ddp.utils.reachable import is_users_class

MAX_DEPTH = 6  # of sets inside sets
MAX_COLUMN_BYTES, MAX_ROWS = 64 << 20, 1 << 21  # a larger column is sampled evenly
ROWS_AT_ONCE = 1024
MAX_FILES, MAX_READ_BYTES = 50_000, 64 << 20
FOLDERS = re.compile(r'"[^"]*/')  # the front of a path, which may change

Digest: TypeAlias = str | float  # a checksum, or for fractions a sum that is compared loosely


def digests_of_columns(dataset: Sized) -> dict[str, Digest]:
    """Returns a digest of each list, array or table column that the set holds for its samples.

    It leaves out a column that is the same in every row, as a cache or a counter is at first.
    """
    found: dict[str, Digest] = {}
    with contextlib.suppress(Exception):  # a set may hold anything, and so may a row
        for name, column in _columns("", dataset, len(dataset), 0):
            with contextlib.suppress(Exception):
                if digest := _digest(column):
                    found[name.removeprefix(".") or "the list"] = digest
    return found


def _columns(name: str, value: object, samples: int, depth: int) -> Iterator[tuple[str, object]]:
    if depth > MAX_DEPTH:
        return
    parts: Mapping[object, object] = {}
    if hasattr(value, "column_names") and hasattr(value, "with_format"):  # Hugging Face's
        table = value.with_format("arrow")
        for column in value.column_names:
            if hasattr(table.features[column], "dtype") and "int" in table.features[column].dtype:
                yield f"{name}.{column}", table.select_columns(column)[:].column(0).to_numpy()
    elif hasattr(type(value), "iloc") and hasattr(value, "columns"):  # a DataFrame
        parts = dict(value.items())  # type: ignore[attr-defined]
    elif isinstance(value, Dataset) or is_users_class(type(value)):
        is_set = isinstance(value, Sized) and hasattr(value, "__getitem__")
        samples, parts = len(value) if is_set else samples, getattr(value, "__dict__", {})  # type: ignore[arg-type]
        if is_set and inspect.isfunction(read := type(value).__getitem__):  # type: ignore[index]
            parts = dict([*inspect.getclosurevars(read).nonlocals.items(), *parts.items()])
        if isinstance(value, ConcatDataset):
            parts = dict(enumerate(value.datasets))
    elif isinstance(value, torch.Tensor | np.ndarray) or hasattr(type(value), "iloc"):
        if value.ndim and len(value) >= samples:  # type: ignore[attr-defined, arg-type]
            yield name, value
    elif isinstance(value, list | tuple | dict):
        if len(value) >= samples:
            yield name, value
        elif len(value) <= ROWS_AT_ONCE:
            parts = value if isinstance(value, dict) else dict(enumerate(value))
    for key, part in parts.items():
        yield from _columns(f"{name}.{key}", part, samples, depth + 1)


def are_same(one: Digest, other: Digest) -> bool:
    if isinstance(one, str) or isinstance(other, str):
        return one == other
    return math.isclose(one, other, rel_tol=1e-6)


def _digest(column: object) -> Digest | None:
    if hasattr(type(column), "iloc"):
        column = column.tolist()  # type: ignore[attr-defined]
    if isinstance(column, np.ndarray) and column.dtype.kind in "OUS":
        column = column.tolist()
    if isinstance(column, torch.Tensor | np.ndarray):
        rows = _as_array(column[:: 1 + column.nbytes // MAX_COLUMN_BYTES])
        if (rows == rows[0]).all():
            return None
        if _is_exact(rows):
            return f"{zlib.crc32(np.ascontiguousarray(rows).data):08x}"
        sums = (
            np.abs(np.nan_to_num(rows, posinf=0, neginf=0) + 0.5)
            .reshape(len(rows), -1)
            .sum(1, float)
        )
        return float(sums @ (1 + np.arange(len(rows)) * 0.618 % 1))  # so that order counts
    if not isinstance(column, list | tuple | dict):
        return None
    items = list(column.values()) if isinstance(column, dict) else column
    items = items[:: 1 + len(items) // MAX_ROWS]
    if all(item is items[0] for item in items):
        return None
    digest = 0
    for start in range(0, len(items), ROWS_AT_ONCE):
        text = json.dumps(items[start : start + ROWS_AT_ONCE], default=_as_json, skipkeys=True)
        digest = zlib.crc32(FOLDERS.sub('"', text).encode(), digest)
    return f"{digest:08x}"


def _as_array(value: torch.Tensor | np.ndarray | np.generic) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _is_exact(array: np.ndarray) -> bool:
    """Is false for fractions, which another processor may compute a little differently."""
    return array.dtype.kind in "biu" or (array.dtype.kind == "f" and (array == array.round()).all())


def _as_json(value: object) -> object:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return zlib.crc32(array.tobytes()) if _is_exact(array := _as_array(value)) else None
    if isinstance(value, os.PathLike):
        return os.path.basename(value)
    if isinstance(value, Mapping):
        return dict(value)
    return getattr(value, "__dict__", None) if is_users_class(type(value)) else None


def digest_of_files(data: Path, storage: Path) -> str | None:
    """Returns a digest of the names and sizes of the files in `data`, and of the smallest's bytes.

    It is None for a folder in which runs or logs are written.
    """
    if any(each.is_relative_to(data) for each in (storage, Path.cwd(), cache_root())):
        return None
    sizes: dict[Path, int] = {}
    for path in _files(data):
        with contextlib.suppress(OSError):
            sizes[path] = path.stat().st_size
        if len(sizes) >= MAX_FILES:
            break
    digest, room = hashlib.sha256(), MAX_READ_BYTES
    for path in sorted(sizes, key=sizes.__getitem__):
        digest.update(ascii((path.relative_to(data).as_posix(), sizes[path])).encode())
        if (room := room - sizes[path]) >= 0:
            with contextlib.suppress(OSError):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _files(data: Path) -> Iterator[Path]:
    if data.is_file():
        yield data
    for parent, folders, names in os.walk(data):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)
