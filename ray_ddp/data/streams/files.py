"""The files that a stream lists. A resume checks the samples so far, and by these the rest."""

import contextlib
import os
import re
from typing import TypeAlias

from ray_ddp.data.streams.kinds import Source
from ray_ddp.utils.reachable import instances_of

MAX_FILES = 10_000  # of one list, since each checkpoint holds them
ADDRESS = re.compile(r"\w+://\S+")
Files: TypeAlias = list[tuple[str, int]]  # each one's name without its folder, and its size


def listed_files(source: Source) -> Files:
    """Returns the files of each list of paths or addresses that the stream keeps."""
    found: dict[str, int] = {}
    for paths in instances_of((list, tuple), source):
        if len(paths) <= MAX_FILES and all(isinstance(each, str | os.PathLike) for each in paths):
            with contextlib.suppress(OSError, ValueError):  # some other text
                found |= {os.fspath(each): _size(os.fspath(each)) for each in paths}
    return sorted((os.path.basename(path.partition("?")[0]), size) for path, size in found.items())


def lost_files(before: Files, now: Files) -> list[str]:
    """Names those that are gone or shorter. More files and longer ones lose no sample."""
    sizes: dict[str, list[int]] = {}
    for name, size in sorted(now):
        sizes.setdefault(name, []).append(size)
    largest_first = sorted(before, reverse=True)
    return [name for name, size in largest_first if (sizes.get(name) or [-1]).pop() < size]


def _size(path: str) -> int:
    if ADDRESS.fullmatch(path):
        return 0
    if not os.path.isfile(path):
        raise FileNotFoundError(path)
    return os.path.getsize(path)
