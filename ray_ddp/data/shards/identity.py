"""Tells which shards differ between two readings of a set, which may be copies of each other."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from ray_ddp.utils.wording import some_of


class ShardMark(NamedTuple):
    """What config.json holds of a shard, as a list."""

    name: str  # under the set's folder
    digest: str  # of its size, and of the bytes that its index was made from
    checksum: str  # of all its bytes, or "" if those were not read
    place: str  # a digest of its s3:// address, or ""
    version: str  # its ETag, or the time of its last write; "" if the user trusts copies


def shard_changes(before: Sequence[Sequence[str]], now: Sequence[Sequence[str]]) -> str | None:
    """Names the shards that differ, if any. So it does those that cannot be shown to be alike."""
    old, new = ([ShardMark(*mark) for mark in marks] for marks in (before, now))
    if len(old) == len(new) and not any(map(_differ, old, new)):
        pairs = zip(old, new, strict=True)
        unsure = [
            b.name for a, b in pairs if _is_rewritten(a, b) and not (a.checksum and b.checksum)
        ]
        if not unsure:
            return None
        return (
            f"copied or written again, and not compared in full: {some_of(unsure)}. If they are "
            "the same, give read_shards or read_tokens trust_copies=True"
        )
    were, are = ({mark.name: mark for mark in marks} for marks in (old, new))
    kinds = {
        "missing": were.keys() - are.keys(),
        "new": are.keys() - were.keys(),
        "changed": {name for name in were.keys() & are.keys() if _differ(were[name], are[name])},
    }
    found = [f"{kind}: {some_of(names)}" for kind, names in kinds.items() if names]
    return "; ".join(found) or "in another order"


def joined_mark(marks: Sequence[Sequence[str]]) -> ShardMark:
    """Returns one mark, which is the same for two sets only if `shard_changes` finds none."""
    kept = [(m.digest, m.checksum or m.version) for m in (ShardMark(*mark) for mark in marks)]
    return ShardMark("", hashlib.sha256(repr(kept).encode()).hexdigest(), "", "", "")


def _differ(one: ShardMark, other: ShardMark) -> bool:
    if one.digest != other.digest:
        return True
    if one.checksum and other.checksum:
        return one.checksum != other.checksum
    # Elsewhere the same bytes may get another ETag, by the upload's parts or its encryption.
    return bool(one.place) and one.place == other.place and _is_rewritten(one, other)


def _is_rewritten(one: ShardMark, other: ShardMark) -> bool:
    return bool(one.version and other.version) and one.version != other.version
