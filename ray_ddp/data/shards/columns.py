"""The columns of a table: their types as a sample shows them, and the names of its classes."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import pyarrow as pa

# A type's name, a list of one element's kind, or the kinds of a struct's fields.
Kind: TypeAlias = "str | list[Kind] | dict[str, Kind]"
ColumnTypes: TypeAlias = "tuple[tuple[str, pa.DataType], ...]"  # that the user has given
NULL, INTEGER, FLOAT, TEXT = "null", "integer", "float", "text"


def kinds_of(schema: "pa.Schema | pa.StructType") -> dict[str, Kind]:
    """Types that give the same Python values, such as int32 and int64, are of one kind."""
    return {field.name: _kind(field.type) for field in schema}


def joined(one: Kind, other: Kind) -> "Kind | None":
    """Returns the kind that both are, or None. Where there are only nulls, any kind fits."""
    if NULL in (one, other) or one == other:
        return other if one == NULL else one
    if isinstance(one, list) and isinstance(other, list):
        return None if (inner := joined(one[0], other[0])) is None else [inner]
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        fields = {name: kind for name in one if (kind := joined(one[name], other[name]))}
        return fields if len(fields) == len(one) else None
    return None


def shown(kind: Kind) -> str:
    if isinstance(kind, dict):
        return "{" + ", ".join(f"{name}: {shown(each)}" for name, each in kind.items()) + "}"
    return f"list of {shown(kind[0])}" if isinstance(kind, list) else kind


def classes_of(schema: "pa.Schema") -> list[str]:
    """Returns the names that Hugging Face's `datasets` has stored for the column of labels."""
    found = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    for keys in (["info"], ["features"], ["labels", "label"]):
        found = next((found[key] for key in keys if key in (found or ())), None)
    found = found[0] if isinstance(found, list) else found
    names = found.get("feature", found).get("names") if isinstance(found, Mapping) else None
    return [str(name) for name in names] if isinstance(names, list) else []


def _kind(type: "pa.DataType") -> Kind:
    import pyarrow as pa  # which is slow to import

    if isinstance(type, pa.BaseExtensionType):
        return _kind(type.storage_type)
    if pa.types.is_dictionary(type):
        return _kind(type.value_type)
    if pa.types.is_struct(type):
        return kinds_of(type)
    if pa.types.is_nested(type) and type.num_fields == 1:
        return [_kind(type.field(0).type)]
    if pa.types.is_integer(type) or pa.types.is_floating(type):
        return INTEGER if pa.types.is_integer(type) else FLOAT
    # Without a width, a unit or a layout, as in timestamp[ms] or large_string.
    name = str(type).partition("[")[0].partition("(")[0].rstrip("0123456789")
    name = name.removeprefix("large_").removeprefix("fixed_size_").removesuffix("_view")
    return TEXT if name == "string" else name + " with a zone" * bool(getattr(type, "tz", None))
