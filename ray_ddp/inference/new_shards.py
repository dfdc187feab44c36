"""Reads new shards as the run's recipe reads its own. The new ones need no labels."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from torch.utils.data import Subset

from ray_ddp.data.seeding import seed_all
from ray_ddp.data.sets import Sets
from ray_ddp.data.shards.columns import FLOAT, INTEGER, NULL, Kind, joined
from ray_ddp.data.shards.dataset import ShardedDataset
from ray_ddp.data.streams.materialized import pickled
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch
from ray_ddp.store.run import Document
from ray_ddp.utils.wording import escaped

TRIED_ROWS, TRIED_VALUES = 8, 4


@dataclass(frozen=True)
class AsOwnRow:
    """Gives a row the columns of the run's own rows, and then their transform."""

    transform: Callable[[Batch], Batch] | None
    columns: Mapping[str, Kind]  # in their order; none for a tar, whose samples may differ
    stand_ins: Mapping[str, Sequence[object]]  # for each column that the files lack, some values

    def __call__(self, row: Batch, others: Mapping[str, object] | None = None) -> Batch:
        if isinstance(row, Mapping):
            filled = {name: values[0] for name, values in self.stand_ins.items()}
            row = {**row, **copy.deepcopy(filled), **copy.deepcopy(others or {})}
            row = {name: row[name] for name in self.columns or row}
            whole = (n for n, kind in self.columns.items() if kind == FLOAT and type(row[n]) is int)
            row |= {name: float(row[name]) for name in whole}
        return self.transform(row) if self.transform else row


def has_shards(stored: Document) -> bool:
    """Tells by a run's config.json whether it trained on shards."""
    return any("shards" in (each or ()) for each in stored["data"].values())


def read_as_own(names: Sequence[str], sets: Sets) -> ShardedDataset:
    """Returns the files with the transform of the first validation set, or else of another set."""
    own = next(iter([*sets.vals.values(), *reversed(sets.parts.values())]))
    is_train = own is sets.train
    while type(own) is Subset:
        own = own.dataset  # type: ignore[assignment]
    if not isinstance(own, ShardedDataset):
        raise InputError(
            "the recipe's data() wraps its shards, so predict cannot tell how to prepare new ones. "
            "Give them as --data, in the layout that data() reads."
        )
    rows, new = _probes(own), own.read_alike(names)
    first = AsOwnRow(own.transform, {}, {})
    if is_train and len({_sample(first, rows[0], seed) for seed in range(8)}) > 1:
        raise InputError(
            "the recipe has only a training set, whose transform is random. Have its data() return "
            "a validation set too, and pass it as --recipe."
        )
    tables = [each for each in rows if isinstance(each, Mapping)]
    news = [each for each in _probes(new) if isinstance(each, Mapping)]

    def is_usable(name: str) -> bool:
        kinds = [each.columns.get(name, NULL) for each in (own, new)]
        kinds = [FLOAT if kind == INTEGER else kind for kind in kinds]
        values = [each[name] for each in news if name in each]
        may_be_empty = name in own.nulls or any(_is_empty(each.get(name)) for each in tables)
        has_values = bool(values) and (may_be_empty or not all(map(_is_empty, values)))
        return has_values and joined(*kinds) is not None

    lacking = [name for name in (tables[0] if tables else ()) if not is_usable(name)]
    stand_ins = {name: _values([each.get(name) for each in tables]) for name in lacking}
    new.transform = AsOwnRow(own.transform, own.columns, stand_ins)
    return new


def variants(new: ShardedDataset) -> Iterator[tuple[str, list[bytes], list[bytes]]]:
    """Yields each lacking column, with samples that differ only in what stands in for that.

    Raises InputError for a column of which no two values can be tried.
    """
    transform, rows = cast(AsOwnRow, new.transform), _probes(new)
    rows = rows[:: max(1, len(rows) // TRIED_ROWS)][:TRIED_ROWS]
    for name, (_, *others) in transform.stand_ins.items():
        try:
            usual = [_sample(transform, row, 0) for row in rows]
            changed = [[_sample(transform, row, 0, {name: v}) for row in rows] for v in others]
        except Exception:  # as where a label must be as long as its text
            raise lacks(name) from None
        if not changed:
            raise lacks(name)
        yield from ((name, usual, each) for each in changed)


def lacks(name: str) -> InputError:
    return InputError(
        f"the files lack {escaped(name)!r}, or have it empty or of another type than the run's "
        "own, and the predictions are not shown to be the same without it. Add or convert it."
    )


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _probes(dataset: ShardedDataset) -> list[Batch]:
    """Returns a few rows from all over the set, as they are stored."""
    indices = np.array(cast(Subset, dataset.probed()).indices)
    blocks = dataset.reader.layout.blocks_of(indices)
    parts = (indices[blocks == block].tolist() for block in np.unique(blocks))
    return [row for part in parts for row in dataset.stored(part, keep=False)]


def _values(seen: Sequence[object]) -> list[object]:
    """Returns a few unlike values. A rare label may not be among the seen ones."""
    unlike = {repr(each): each for each in seen if each is not None}
    values = list(unlike.values())[:TRIED_VALUES] or [None]
    if len(values) == 1 and isinstance(only := values[0], int | float):
        values.append(type(only)(not only))
    return values


def _sample(
    transform: AsOwnRow, row: Batch, seed: int, others: Mapping[str, object] | None = None
) -> bytes:
    seed_all("new shards", seed)
    return pickled(transform(copy.deepcopy(row), others))
