"""Cuts a Parquet footer into its row groups, since pyarrow can only parse all of them at once.

A footer is a struct in Thrift's compact protocol, whose field 4 is the list of row groups.
"""

from collections.abc import Iterator
from typing import NamedTuple

ROW_GROUPS = 4
COLUMNS, NULL_COUNT = 1, (3, 12, 3)  # of a row group; a column's metadata, statistics and count
TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT, UUID = range(1, 14)
WIDTHS = {TRUE: 1, FALSE: 1, BYTE: 1, DOUBLE: 8, UUID: 16}


class Group(NamedTuple):
    content: bytes
    nulls: list[int]  # the places of the columns that are known to have any


class Footer(NamedTuple):
    """`before`, any one of the `groups` and `after` make the footer of a file of that group."""

    before: bytes
    groups: list[Group]
    after: bytes


def cut(footer: bytes) -> Footer:
    """Takes a footer that pyarrow has parsed. Raises ValueError if it has no row groups."""
    at = field = 0
    while footer[at]:
        field, kind, at = _head(footer, at, field)
        if (field, kind) == (ROW_GROUPS, LIST):
            before, groups = footer[:at] + bytes([1 << 4 | STRUCT]), []
            count, _, at = _list(footer, at)
            for _ in range(count):
                group, end = _value(footer, at, STRUCT)
                groups.append(Group(footer[at:end], list(_with_nulls(group))))
                at = end
            return Footer(before, groups, footer[at:])
        at = at if kind <= FALSE else _value(footer, at, kind)[1]
    raise ValueError("its footer lists no row groups")


def _with_nulls(group: object) -> Iterator[int]:
    """pyarrow's `statistics` would abort the process where they are damaged."""
    columns = group.get(COLUMNS) if isinstance(group, dict) else None
    for place, found in enumerate(columns if isinstance(columns, list) else ()):
        for field in NULL_COUNT:
            found = found.get(field) if isinstance(found, dict) else None
        if found:
            yield place


def _value(content: bytes, at: int, kind: int) -> tuple[object, int]:
    """Returns the value that begins there, and its end. Only integers are read of the leaves."""
    if I16 <= kind <= I64:
        return _number(content, at)
    if kind == STRUCT:
        fields, field = {}, 0
        while content[at]:
            field, kind, at = _head(content, at, field)
            if kind > FALSE:  # a truth value is in its field's head
                fields[field], at = _value(content, at, kind)
        return fields, at + 1
    if kind == BINARY:
        return None, sum(_number(content, at))
    if kind in (LIST, SET):
        count, kind, at = _list(content, at)
        elements = []
        for _ in range(count):
            element, at = _value(content, at, kind)
            elements.append(element)
        return elements, at
    if kind not in WIDTHS:
        raise ValueError("its footer has a value of a type that Parquet does not use")
    return None, at + WIDTHS[kind]


def _head(content: bytes, at: int, last: int) -> tuple[int, int, int]:
    """Returns the number and the type of the field after `last`, and where its value begins."""
    step, kind = divmod(content[at], 16)
    if step:
        return last + step, kind, at + 1
    zigzag, at = _number(content, at + 1)
    return zigzag >> 1, kind, at


def _list(content: bytes, at: int) -> tuple[int, int, int]:
    """Returns a list's length, the type of its elements, and where those begin."""
    count, kind = divmod(content[at], 16)
    count, at = _number(content, at + 1) if count == 15 else (count, at + 1)
    return count, kind, at


def _number(content: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while content[at] > 127:
        number, shift, at = number | (content[at] & 127) << shift, shift + 7, at + 1
    return number | content[at] << shift, at + 1
