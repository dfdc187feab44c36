"""Refuses files that a search has found and that are not one whole set."""

import collections
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator

from ray_ddp.data.shards.files import S3
from ray_ddp.data.shards.trees import Tree
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import escaped, some_of

HELD_OUT = {"val", "valid", "validation", "dev", "test"}
# A subfolder, a file in it, and the kind of table of which that is the log.
LOGS = (
    ("_delta_log", ".", "a Delta Lake table"),
    ("_spark_metadata", ".", "the output of a Spark stream"),
    (".hoodie", ".", "a Hudi table"),
    ("metadata", r"\.metadata\.json|-m\d+\.avro$", "an Iceberg table"),
)
NUMBERED = re.compile(r"(.*\D)(\d{1,6})(?:-of-|_of_)(\d{1,6})(?!\d)([^/]*)")
HASH = re.compile(r"-[0-9a-f]{16}")  # which older Hugging Face sets add to each name
MAPPED = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")  # what `Dataset.map` leaves beside a saved set


def is_data(name: str) -> bool:
    """Hidden names are none, and nor are Spark's _SUCCESS and _temporary. _column=1 is data."""
    is_hidden = name.startswith(".") or (name.startswith("_") and "=" not in name)
    return not (is_hidden or MAPPED.fullmatch(name))


def refuse_tables(tree: Tree, paths: Iterable[str], seen: set[str]) -> None:
    """Looks for a table's log in every folder above the files, but for those already `seen`."""
    for folder in {path.rpartition("/")[0] for path in paths}:
        for above in (*_upwards(folder), *_upwards(tree.real(folder))):
            if above in seen:
                continue
            seen.add(above)
            for log, entries, kind in LOGS:
                if any(re.search(entries, name) for name in tree.names_in(above, log)):
                    raise InputError(
                        f"{escaped(above)} is {kind}. It keeps files with deleted and replaced "
                        f"rows, and only {log}/ says which count. Export it as plain Parquet, or "
                        "give read_shards the list of its current files from the table's library."
                    )


def refuse_splits(folder: str, paths: list[str]) -> None:
    """Refuses a folder that has both training and held-out files."""
    words = {name: split_words(name) for name in (p.removeprefix(f"{folder}/") for p in paths)}
    train = [name for name in words if "train" in words[name] and not words[name] & HELD_OUT]
    held_out = [name for name in words if words[name] & HELD_OUT]
    if train and held_out:
        raise InputError(
            f"{escaped(folder)} holds both {escaped(min(train))} and {escaped(min(held_out))}, "
            "which would be read as one set. Give a pattern for each, such as 'FOLDER/*train*'."
        )


def refuse_gaps(paths: list[str], is_wanted: Callable[[str], bool]) -> None:
    """Names each absent NAME-00002-of-00004 that the pattern would have matched."""
    series = collections.defaultdict[tuple[str, str], list[re.Match[str]]](list)
    for found in filter(None, map(NUMBERED.fullmatch, paths)):
        series[found[1], HASH.sub("", found[4]).removesuffix(".gz")].append(found)
    for files in series.values():
        first, numbers = files[0], {int(each[2]) for each in files}
        if other := next((each for each in files if int(each[3]) != int(first[3])), None):
            raise InputError(
                f"{escaped(first[0])} and {escaped(other[0])} are of two writings of a set. Remove "
                f"the older, or put its number of files into the pattern, as in '*of-{first[3]}*'."
            )
        total, before, after = int(first[3]), first[1], first[0][first.end(2) :]
        start = int(total in numbers)  # some writers count from 1
        absent = (n for n in range(start, start + total) if n not in numbers)
        names = (f"{before}{number:0{len(first[2])}}{after}" for number in absent)
        if missing := some_of(HASH.sub("-*", name) for name in names if is_wanted(name)):
            raise InputError(
                f"the set has {total:,} shards, and lacks {missing}. Fetch what is missing. To "
                "train on a part, name its files by a list or braces, such as {00000..00009}."
            )


def _upwards(folder: str) -> Iterator[str]:
    while folder and folder != S3[:-1]:
        yield folder
        folder = folder.rpartition("/")[0]


def split_words(path: str) -> set[str]:
    """The words of a column's value, as in label=test tube/, count only if it names the split."""
    *folders, name = path.lower().split("/")
    words = set(re.findall("[a-z]+", name))
    for folder in folders:
        column, is_column, value = urllib.parse.unquote(folder).rpartition("=")
        words |= {value} if is_column and "split" not in column else {*re.findall("[a-z]+", value)}
    return words
