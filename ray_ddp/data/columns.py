"""Makes a model's keyword arguments of samples that are dicts, such as a `datasets.Dataset`'s."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from ray_ddp.data.describe import TARGET_KEYS
from ray_ddp.data.loader import Collate
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch

Row = Mapping[str, object]
LABEL_NAMES = ("labels", *TARGET_KEYS, "label_ids")  # the first that a sample has is its target


@dataclass(frozen=True)
class Columns:
    """Which columns a model is given. With no `names`, that is all but those of text."""

    names: Collection[str] | None = None
    takes_others: bool = True  # whether it also gets what the collate function adds

    def kept(self, row: Row, extra: Collection[str] = ()) -> list[str]:
        if self.names is None:
            return [name for name, value in row.items() if not _is_text(value)]
        label = self._label_in(row)
        return [name for name in row if name in self.names or name in extra or name == label]

    def of_batch(self, batch: Row, columns: Collection[str]) -> dict[str, object]:
        """Returns the model's keywords, with the label under the model's name for it."""
        added = [n for n in batch if self.takes_others and n not in (*columns, *LABEL_NAMES)]
        found = {name: batch[name] for name in self.kept(batch, added)}
        if label := self._label_in(batch):
            found[self._own_label() or label] = found.pop(label)
        return found

    def _own_label(self) -> str | None:
        return _first_label(self.names or ())

    def _label_in(self, row: Row) -> str | None:
        own, numeric = self._own_label(), [name for name in row if not _is_text(row[name])]
        if own in numeric:
            return own
        return _first_label([name for name in numeric if name not in (self.names or ())])


def collated(
    collate: Collate | None, columns: Columns, selects_first: bool, samples: Sequence[Row], /
) -> Batch:
    """Returns a batch of the model's keywords. With `selects_first`, `collate` sees no others."""
    first = samples[0] if samples else {}
    if selects_first:
        kept = columns.kept(first, read_by(collate))
        samples = [{name: sample[name] for name in kept} for sample in samples]
    batch = (collate or stacked)(list(samples))
    if not isinstance(batch, Mapping):
        return batch
    return columns.of_batch(batch, first if isinstance(first, Mapping) else ())


def stacked(samples: Sequence[Row]) -> dict[str, Batch]:
    """Is torch's `default_collate`, but a list of numbers is a row, where that transposes it."""
    return {name: _stack(name, [sample[name] for sample in samples]) for name in samples[0]}


def _stack(name: str, values: list[Batch]) -> Batch:
    first = values[0]
    if _is_text(first) or not isinstance(first, Tensor | np.ndarray | list | tuple | int | float):
        return default_collate(values)
    if isinstance(first, int | float):
        return torch.tensor(values)
    tensors = [torch.as_tensor(value) for value in values]
    if len(shapes := list(dict.fromkeys(tuple(each.shape) for each in tensors))) > 1:
        raise InputError(
            f"the samples' {name!r} have unequal shapes, such as {shapes[0]} and {shapes[1]}. Give "
            "the recipe a collate that pads them, such as DataCollatorWithPadding(tokenizer)."
        )
    return torch.stack(tensors)


def read_by(collate: Collate | None) -> tuple[str, ...]:
    """Returns the columns that a masked-language-model collator uses up."""
    if getattr(collate, "whole_word_mask", False):
        return "special_tokens_mask", "offset_mapping"
    return ("special_tokens_mask",) if hasattr(collate, "mlm") else ()


def _first_label(names: Iterable[str]) -> str | None:
    return next((name for name in LABEL_NAMES if name in names), None)


def _is_text(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_text, value[:1]))
    return isinstance(value, str | bytes)
