"""Finds the files that a pattern stands for: a glob, a brace range, a folder, or a list."""

import collections
import fnmatch
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

from ray_ddp.data.shards.files import S3, THREADS, ShardFile, open_file
from ray_ddp.data.shards.membership import is_data, refuse_gaps, refuse_splits, refuse_tables
from ray_ddp.data.shards.trees import Disk, Listing, Tree
from ray_ddp.errors import InputError
from ray_ddp.store.s3_settings import S3_SETTINGS
from ray_ddp.utils.wording import escaped, some_of

Pattern: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
# What a folder is searched for: the first group of suffixes of which it has any. "" is none.
Suffixes: TypeAlias = Sequence[tuple[str, ...]]
# Anywhere, since a recipe that appends to --data leaves it in the middle.
QUERY = re.compile(rf"\?((?:&?(?:{'|'.join(S3_SETTINGS)})=(?:https?://)?[^/&]*)+)")
BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
WILDCARD = re.compile(r"[*?[]")
ALSO_FOLDERS = (".parquet", ".csv", ".json")  # as Spark names them


class Found(NamedTuple):
    files: list[ShardFile]  # in the pattern's order, and those of a glob or a folder by name
    root: str  # the deepest folder that the pattern names outright, with its slash


def find_files(pattern: Pattern, suffixes: Suffixes) -> Found:
    """Raises InputError if there are none, or if those of a glob or a folder are not one set."""
    given = [pattern] if isinstance(pattern, str | os.PathLike) else pattern
    if not given:
        raise InputError(f"the pattern of the shards is {pattern!r}. Check --data.")
    parts = [part for each in given for part in _parts(os.fspath(each))]
    pool, seen = ThreadPoolExecutor(THREADS), set[str]()
    try:
        found = list(pool.map(lambda part: _search(part[0], part[1], suffixes, seen), parts))
    finally:
        pool.shutdown(cancel_futures=True)
    files = [file for each in found for file in each.files]
    counts = collections.Counter(file.path for file in files)
    # gunzip --keep leaves both.
    if twice := [path for path, times in counts.items() if times > 1 or f"{path}.gz" in counts]:
        raise InputError(f"the pattern names {some_of(twice)} more than once. Name each file once.")
    return Found(files, shared_folder([each.root for each in found]))


def shared_folder(paths: Sequence[str]) -> str:
    """Returns the deepest folder that holds all the paths, with its slash."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return "".join(f"{names[0]}/" for names in shared)


def has_suffix(path: str, suffixes: tuple[str, ...]) -> bool:
    name = path.rpartition("/")[2].lower()
    return any(name.endswith(suffix) if suffix else "." not in name for suffix in suffixes)


def _parts(pattern: str) -> Iterator[tuple[str, str]]:
    """Yields each path or glob that the braces stand for, with the settings of its address."""
    query = ""
    if pattern.startswith("s3:/") and not pattern.startswith(S3):
        raise InputError(f"{escaped(pattern)} has lost a slash. Keep an s3:// address as text.")
    if pattern.startswith(S3):
        if found := QUERY.search(pattern):
            query, pattern = found[1], pattern.replace(found[0], "")
        pattern = S3 + re.sub("/+", "/", pattern.removeprefix(S3))
    elif "://" in pattern:
        raise InputError(f"shards cannot be read from {escaped(pattern)}. Use a path or s3://.")
    else:
        pattern = os.path.abspath(os.path.expanduser(pattern))
    return ((each, query) for each in _expanded(pattern))


def _expanded(pattern: str) -> Iterator[str]:
    if not (found := BRACES.search(pattern)):
        yield pattern
        return
    first, last, listed = found.groups()
    if listed:
        choices = listed.split(",")
    else:
        way = 1 if int(first) <= int(last) else -1
        width = max(len(end) if end.startswith("0") else 0 for end in (first, last))
        choices = [f"{number:0{width}}" for number in range(int(first), int(last) + way, way)]
    for choice in choices:
        yield from _expanded(pattern[: found.start()] + choice + pattern[found.end() :])


def _search(path: str, query: str, suffixes: Suffixes, seen: set[str]) -> Found:
    """A file that is named outright is taken as it is."""
    path, every = (
        path.rstrip("/"),
        tuple(suffix for group in suffixes for suffix in group if suffix),
    )
    tree: Tree = Disk()
    if path.startswith(S3):
        if has_suffix(path, every) and not (WILDCARD.search(path) or path.endswith(ALSO_FOLDERS)):
            return Found([open_file(path, query)], shared_folder([path]))
        tree = Listing(WILDCARD.split(path)[0], query)
    base, wanted = _split(tree, path)
    if not (wanted or tree.is_folder(base)) and (tree.exists(base) or isinstance(tree, Disk)):
        return Found([tree.open(base)], shared_folder([base]))
    paths = []
    for match in _matched(tree, base, wanted):
        paths += _in_folder(tree, match, suffixes) if tree.is_folder(match) else [match]
    if not paths:
        raise InputError(
            f"there are no shards at {escaped(path)}. Check the pattern and --data. A folder is "
            f"searched for {', '.join(every)}; for files without an extension give read_shards "
            "their format=, and read other formats as a stream, with an IterableDataset."
        )
    refuse_tables(tree, paths, seen)
    refuse_gaps(paths, lambda other: _fits(other.removeprefix(f"{base}/").split("/"), wanted))
    return Found([tree.open(each) for each in _once(tree, base, paths)], f"{base}/")


def _split(tree: Tree, path: str) -> tuple[str, list[str]]:
    """Returns the path up to its first wildcard, and the names after. One that exists is none."""
    names = path.split("/")
    for depth, name in enumerate(names):
        if WILDCARD.search(name) and not tree.exists("/".join(names[: depth + 1])):
            return "/".join(names[:depth]), names[depth:]
    return path, []


def _matched(tree: Tree, path: str, wanted: list[str]) -> Iterator[str]:
    """Yields the files and folders under `path` that match. After ** those are only files."""
    if not wanted:
        yield from [path] * tree.exists(path)
    elif wanted[0] == "**":
        for folder in _folders(tree, path):
            matches = _matched(tree, folder, wanted[1:] or ["*"])
            yield from (each for each in matches if not tree.is_folder(each))
    elif not WILDCARD.search(wanted[0]):
        yield from _matched(tree, f"{path}/{wanted[0]}", wanted[1:])
    else:
        for name in fnmatch.filter(tree.names(path), wanted[0]):
            if is_data(name) or not is_data(wanted[0]):
                yield from _matched(tree, f"{path}/{name}", wanted[1:])


def _folders(tree: Tree, folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the folder and those under it. A link that leads back up is not followed."""
    real = f"{tree.real(folder)}/"
    if not any(each.startswith(real) for each in above):
        yield folder
        for name in filter(is_data, tree.names(folder)):
            if tree.is_folder(inner := f"{folder}/{name}"):
                yield from _folders(tree, inner, (*above, real))


def files_under(tree: Tree, folder: str) -> list[str]:
    """Returns the files at any depth, but for hidden ones."""
    return list(_matched(tree, folder, ["**"]))


def _in_folder(tree: Tree, folder: str, suffixes: Suffixes) -> list[str]:
    files = files_under(tree, folder)
    groups = ([file for file in files if has_suffix(file, group)] for group in suffixes)
    chosen = next(filter(None, groups), [])
    refuse_splits(folder, chosen)
    return chosen


def _fits(names: list[str], wanted: list[str]) -> bool:
    """Tells whether the pattern takes a file, given that it takes another of the same folder."""
    is_by_name = wanted and ("**" in wanted or len(wanted) == len(names))
    return not is_by_name or fnmatch.fnmatchcase(names[-1], wanted[-1])


def _once(tree: Tree, base: str, paths: list[str]) -> list[str]:
    """Sorts the files. One that links also lead to is kept once, under its own name if possible."""
    kept: dict[str, str] = {}
    real_base = tree.real(base)
    for path in sorted(paths):
        real = tree.real(path)
        if real not in kept or real == real_base + path.removeprefix(base):
            kept[real] = path
    return sorted(kept.values())
