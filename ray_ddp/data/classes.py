"""The classes of a data set, also through Subset and ConcatDataset."""

from collections.abc import Iterator, Mapping, Sized

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

MAX_INFERRED_CLASSES = 100_000


def class_names(*datasets: object) -> tuple[str, ...]:
    """Returns the names in the first set that has any, else the numbers up to the top label."""
    for dataset in datasets:
        if names := max(map(_names, _parts(dataset)), key=len):
            return names
    count = max(_top_label(part) for dataset in datasets for part in _parts(dataset)) + 1
    return tuple(map(str, range(count))) if count <= MAX_INFERRED_CLASSES else ()


def class_conflict(classes: tuple[str, ...], dataset: object, title: str) -> str | None:
    """Describes a label that means another class in the data set than it does in `classes`."""
    known = dict(enumerate(classes))
    for part in _parts(dataset):
        names, numbers = _names(part), getattr(part, "class_to_idx", None)
        wrong = [(n, name) for n, name in enumerate(names) if known.get(n) != name]
        if getattr(part, "classes_are_stated", False):  # a recipe may word its files' names anew
            wrong = [(n, name) for n, name in wrong if name in classes]
        renumbered = isinstance(numbers, Mapping) and all(
            known.get(number) == str(name) for name, number in numbers.items()
        )
        if wrong and not renumbered and getattr(part, "target_transform", None) is None:
            number, name = wrong[0]
            meaning = repr(known[number]) if number in known else "no class"
            return (
                f"label {number} is {name!r} in the {title} set, and {meaning} to the model. Give "
                "every set the same `classes` and labels; for an ImageFolder, add the missing "
                "class folders and pass allow_empty=True."
            )
    return None


def _parts(dataset: object) -> Iterator[object]:
    if isinstance(dataset, Subset) and not _names(dataset):
        yield from _parts(dataset.dataset)
    elif isinstance(dataset, ConcatDataset) and not _names(dataset):
        for each in dataset.datasets:
            yield from _parts(each)
    else:
        yield dataset


def _names(dataset: object) -> tuple[str, ...]:
    names = getattr(dataset, "classes", None)
    if names is None and (column := _label_column(dataset)):
        feature = column[1]
        names = getattr(getattr(feature, "feature", feature), "names", None)  # a list's, or its own
    return tuple(str(name) for name in names) if isinstance(names, Sized) else ()  # type: ignore[attr-defined]


def _label_column(dataset: object) -> tuple[str, object] | None:
    """Returns the name and the feature of a `datasets.Dataset`'s labels."""
    features = getattr(dataset, "features", None)
    if not (isinstance(features, Mapping) and hasattr(dataset, "column_names")):
        return None
    return next(((name, features[name]) for name in ("labels", "label") if name in features), None)


def _top_label(dataset: object) -> int:
    if (column := _label_column(dataset)) and "int" in getattr(column[1], "dtype", ""):
        # The set's own `unique` would first write out a copy of a selection from it.
        table = dataset.select_columns(column[0]).with_format("arrow")[:]  # type: ignore[attr-defined]
        found = table.column(0).unique().to_pylist()
        return max((label for label in found if label is not None), default=-1)
    held = dataset.tensors[-1] if isinstance(dataset, TensorDataset) else None
    targets = getattr(dataset, "targets", held)
    if isinstance(targets, list) and all(isinstance(target, int) for target in targets):
        targets = np.array(targets)
    if isinstance(targets, torch.Tensor) and not targets.is_floating_point():
        targets = targets.cpu().numpy()
    if isinstance(targets, np.ndarray) and targets.ndim == 1 and targets.dtype.kind in "iu":
        return int(targets.max()) if len(targets) else -1
    return -1
