"""Finds the files that a pattern stands for: a glob, a brace range, a folder, or a list."""

import collections
import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

from ray_ddp.data.shards.files import S3, THREADS, ShardFile, bucket_of, open_file, with_retries
from ray_ddp.errors import InputError
from ray_ddp.store.s3_settings import S3_SETTINGS
from ray_ddp.wording import escaped, some_of

Pattern: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
# Anywhere, since a recipe that appends to --data leaves it in the middle.
QUERY = re.compile(rf"\?((?:&?(?:{'|'.join(S3_SETTINGS)})=(?:https?://)?[^/&]*)+)")
BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
WILDCARD = re.compile(r"[*?[]")
HELD_OUT = {"val", "valid", "validation", "dev", "test"}


def find_files(pattern: Pattern, suffixes: tuple[str, ...]) -> list[ShardFile]:
    """Returns the files in the pattern's order, and those of a glob or a folder by name.

    A folder stands for the files under it that have one of the suffixes.
    """
    given = [pattern] if isinstance(pattern, str | os.PathLike) else pattern
    if not given:
        raise InputError(f"the pattern of the shards is {pattern!r}. Check --data.")
    parts = [part for each in given for part in _parts(os.fspath(each))]
    pool = ThreadPoolExecutor(THREADS)
    try:
        found = pool.map(lambda part: _files(part[0], part[1], suffixes), parts)
        files = [file for each in found for file in each]
    finally:
        pool.shutdown(cancel_futures=True)
    counts = collections.Counter(file.path for file in files)
    if twice := [path for path, times in counts.items() if times > 1]:
        raise InputError(f"the pattern names {some_of(twice)} more than once. Name each file once.")
    return files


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


def _files(path: str, query: str, suffixes: tuple[str, ...]) -> list[ShardFile]:
    find = _in_s3 if path.startswith(S3) else _on_disk
    if not (files := find(path, query, suffixes)):
        raise InputError(
            f"there are no shards at {escaped(path)}. Check the pattern and --data; a folder is "
            f"searched for {', '.join(suffixes)}."
        )
    return sorted(files, key=lambda file: file.path)


def _on_disk(path: str, query: str, suffixes: tuple[str, ...]) -> list[ShardFile]:
    if os.path.lexists(path) or not WILDCARD.search(path):
        matches = [path]
    else:
        matches = [each for each in glob.glob(path, recursive=True) if _is_data(Path(each).name)]
    found = []
    for match in matches:
        if not os.path.isdir(match):
            found.append(match)
        elif "**" not in path:  # which has matched its files too
            found += [os.path.join(match, name) for name in _chosen(match, _walk(match), suffixes)]
    return [open_file(each, query) for each in found]


def _walk(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot list {escaped(error.filename)}: {error.strerror}.")

    walked = os.walk(folder, onerror=refuse, followlinks=True)
    return [os.path.relpath(f"{at}/{name}", folder) for at, _, names in walked for name in names]


def _in_s3(path: str, query: str, suffixes: tuple[str, ...]) -> list[ShardFile]:
    bucket, key = bucket_of(path, query)
    is_glob = bool(WILDCARD.search(key))
    # Spark calls a folder NAME.parquet, so only a listing tells what that is.
    if not is_glob and key.lower().endswith(suffixes) and not key.endswith(".parquet"):
        return [open_file(path, query)]
    root, key = path.removesuffix(key).rstrip("/"), key.rstrip("/")
    listed = with_retries(path, lambda: bucket.list(WILDCARD.split(key)[0]))
    objects = {name: (size, etag) for name, size, etag in listed if not name.endswith("/")}
    pattern, names = key.split("/") if key else [], []
    folders = collections.defaultdict(list)
    for name in objects:
        parts = name.split("/")
        if _matches(parts, pattern):
            names += [name] if not is_glob or _is_data(parts[-1]) else []
        elif "**" not in pattern and _matches(parts[: len(pattern)], pattern):
            folders[tuple(parts[: len(pattern)])].append("/".join(parts[len(pattern) :]))
    for folder, inside in folders.items():
        if not (is_glob and not _is_data(folder[-1])):
            chosen = _chosen("/".join((root, *folder)), inside, suffixes)
            names += ["/".join((*folder, name)) for name in chosen]
    return [ShardFile(f"{root}/{name}", *objects[name], query) for name in names]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Matches as glob does: a wildcard stays within a folder, and skips hidden names."""
    if not (parts and pattern):
        return not (parts or pattern)
    if parts[0].startswith(".") and not pattern[0].startswith("."):
        return False
    if pattern[0] == "**":
        return _matches(parts, pattern[1:] or ["*"]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _chosen(folder: str, names: list[str], suffixes: tuple[str, ...]) -> list[str]:
    """Returns the shards among a folder's files, unless they are of several splits."""
    chosen = [n for n in names if n.lower().endswith(suffixes) and all(map(_is_data, n.split("/")))]
    words = {name: set(re.findall("[a-z]+", name.lower())) for name in chosen}
    train = [name for name in chosen if "train" in words[name] and not words[name] & HELD_OUT]
    held_out = [name for name in chosen if words[name] & HELD_OUT]
    if train and held_out:
        raise InputError(
            f"{escaped(folder)} holds both {escaped(min(train))} and {escaped(min(held_out))}, "
            "which would be read as one set. Give a pattern for each, such as 'FOLDER/*train*'."
        )
    return chosen


def _is_data(name: str) -> bool:
    """Spark's _SUCCESS and _temporary are none, and nor are hidden files."""
    return not name.startswith((".", "_"))
