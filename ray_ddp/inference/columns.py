"""Makes a model's outputs, and the keys of their samples, into the columns of an Arrow table."""

import decimal
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ray_ddp.data import nested
from ray_ddp.errors import InputError
from ray_ddp.inference.pieces import Keys
from ray_ddp.recipe import Batch
from ray_ddp.report.pictures import class_name

# By the column's name, a tensor with the samples on its first axis, or an item for each.
Outputs: TypeAlias = dict[str, Tensor | Sequence[Batch]]
Columns: TypeAlias = dict[str, pa.Array]


def by_sample(outputs: Batch, layout: nested.Layout, path: nested.Path = (0,)) -> Outputs:
    """Names each of the outputs. One that is the same for all samples is left out."""
    rule, name = layout.get(path, 0), "_".join(["output", *map(str, path[1:])])
    if rule is nested.Rule.ITEMS:
        return {name: list(outputs)}
    if isinstance(outputs, np.ndarray) and outputs.dtype.kind not in "biuf":
        return {name: outputs.tolist()}
    if isinstance(outputs, Tensor | np.ndarray):
        if rule is nested.Rule.SHARED:
            return {}
        tensor = torch.atleast_1d(torch.as_tensor(outputs))  # a model may squeeze a lone sample
        return {name: tensor.movedim(rule if isinstance(rule, int) else 0, 0)}
    members = (nested.members_of(outputs) or {}).items()
    return {
        name: each
        for key, member in members
        for name, each in by_sample(member, layout, (*path, key)).items()
    }


def class_columns(scores: Tensor, classes: Sequence[str], with_scores: bool) -> Columns:
    confidences, numbers = scores.float().softmax(1).max(1)
    labels = pa.array([class_name(classes, n) for n in numbers.tolist()], pa.string())
    found = {"label": labels, "confidence": _of_tensor(confidences)}
    return found | ({"scores": _of_tensor(scores)} if with_scores else {})


def output_columns(outputs: Outputs) -> Columns:
    """A regression's one output is a number, and not a list of one."""
    return {
        name: _of_tensor(each[:, 0] if _is_one_float(each) else each)
        if isinstance(each, Tensor)
        else _of_items(name, each)
        for name, each in outputs.items()
    }


def table_of(keys: Keys, columns: Columns) -> pa.Table:
    return pa.table({name: _of_items(name, each) for name, each in keys.items()} | columns)


def _is_one_float(tensor: Tensor) -> bool:
    return tensor.shape[1:] == (1,) and tensor.is_floating_point()


def _of_tensor(tensor: Tensor) -> pa.Array:
    """Each further axis is a list, whose length may differ from batch to batch."""
    array = pa.array(nested.widened(tensor).numpy(force=True).ravel())
    for axis in range(tensor.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(tensor.shape[:axis]) + 1) * tensor.shape[axis]
        array = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), array)
    return array


def _of_items(name: str, items: Sequence[Batch]) -> pa.Array:
    """Takes the types from tensors where it can, since an empty list has none."""
    first = items[0] if len(items) else None
    is_nested = isinstance(first, list | tuple | np.ndarray)
    try:
        if isinstance(first, Tensor):
            return pa.concat_arrays([_of_tensor(each[None]) for each in items])
        if isinstance(first, Mapping) and any(nested.tensors(first)):
            fields = [_of_items(name, [each[key] for each in items]) for key in first]
            return pa.StructArray.from_arrays(fields, list(map(str, first)))
        return pa.array(list(map(_plain, items)) if is_nested else items)
    except OverflowError:  # as hashes of 64 bits do
        numbers = [None if each is None else decimal.Decimal(each) for each in items]
        return pa.array(numbers, pa.decimal128(38))
    except (pa.ArrowException, TypeError) as error:
        raise InputError(
            f"the values of {name!r} do not fit into a column ({error}). They must be numbers, "
            "text or lists, of one type."
        ) from None


def _plain(value: Batch) -> Batch:
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def joined_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """A column that has only nulls in one of them takes its type from the others."""
    try:
        return pa.concat_tables(tables, promote_options="permissive").combine_chunks()
    except pa.ArrowException as error:
        raise InputError(
            f"a column changes its type from row to row ({error}). Give a --key of one type."
        ) from None
