"""What the files of a set say between them. Where they disagree, the set is refused."""

from collections.abc import Collection, Sequence

from ray_ddp.data.shards.columns import NULL, Kind, joined, shown
from ray_ddp.data.shards.files import ShardFile
from ray_ddp.data.shards.format import Scan
from ray_ddp.errors import InputError
from ray_ddp.utils.wording import some_of

Scans = dict[ShardFile, Scan]  # of the files that have samples
TEXT_FIX = "For JSON Lines and CSV, column_types= gives a column one type in all files."


def columns(scans: Scans, named: Collection[str]) -> dict[str, Kind]:
    """Returns the kind of each column. `named` are those that the user expects."""
    first, usual = next(iter(scans.items()))
    kinds, shown_by = dict(usual.columns), dict.fromkeys(usual.columns, first)
    for file, scan in scans.items():
        if scan.columns.keys() != kinds.keys():
            raise InputError(
                f"the shard {file} has the columns {', '.join(sorted(scan.columns))}, and {first} "
                f"has {', '.join(sorted(kinds))}. Leave one kind out of the pattern. A key that "
                "only some JSON Lines files have needs its type in column_types=."
            )
        for name, kind in scan.columns.items():
            if (both := joined(kinds[name], kind)) is None:
                raise InputError(
                    f"the column {name} is {shown(kind)} in the shard {file}, and "
                    f"{shown(kinds[name])} in {shown_by[name]}. Write the odd file again, or leave "
                    f"it out of the pattern. {TEXT_FIX}"
                )
            if both != kinds[name]:
                kinds[name], shown_by[name] = both, file
    if unknown := some_of(set(named) - kinds.keys()):
        raise InputError(f"column_types names {unknown}, which {first} does not have.")
    return kinds


def classes(scans: Scans) -> list[str]:
    """Returns the names that the files give their labels, if any."""
    stated = {tuple(scan.classes): file for file, scan in scans.items() if scan.classes}
    if len(stated) > 1:
        (names, file), (others, other), *_ = stated.items()
        raise InputError(
            f"the labels of {file} stand for {list(names[:20])}, and those of {other} for "
            f"{list(others[:20])}. Write both with the same ClassLabel."
        )
    return list(next(iter(stated), ()))


def nulls(scans: Sequence[Scan]) -> dict[str, int]:
    """Returns, for each column with a missing value, a block of the set that has one."""
    found: dict[str, int] = {}
    first = 0
    for scan in filter(lambda scan: len(scan.blocks), scans):
        own = {name: 0 for name, kind in scan.columns.items() if kind == NULL} | scan.nulls
        found = {name: first + own[name] for name in own if name in scan.columns} | found
        first += len(scan.blocks)
    return found


def refuse_dotted_keys(scans: Scans) -> None:
    """Refuses tars with an extension for each sample, since those are parts of the names."""
    odd = {name: file for file, scan in scans.items() for name in scan.odd_extensions}
    if len(odd) >= max(2, sum(scan.blocks["rows"].sum() for scan in scans.values())):
        raise InputError(
            f"the names in {odd[min(odd)]} have several dots, and WebDataset takes all after the "
            f"first for an extension: {some_of(odd)}. If the dots belong to a sample's name, give "
            "read_shards key_ends='last dot', and else key_ends='first dot'."
        )
