"""Checks what a recipe's `data` returns, and names its sets."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ray_ddp.data.arrays import ArrayDataset
from ray_ddp.data.streams.kinds import Source, is_stream
from ray_ddp.data.streams.stream import Stream
from ray_ddp.errors import InputError
from ray_ddp.recipe import MapDataset

VALIDATION_NAMES = ("validation", "val", "valid", "dev")


class Sets(NamedTuple):
    train: MapDataset | Stream
    val: MapDataset | Stream | None
    test: MapDataset | Stream | None

    @property
    def val_is_test(self) -> bool:
        """Whether the set that training scores is the test set, for want of a validation set."""
        return self.val is not None and self.val is self.test

    @property
    def sources(self) -> list[Source]:
        """The streams that training reads, as `data` returned them."""
        return [each.source for each in (self.train, self.val) if isinstance(each, Stream)]


def sets_of(data: Callable[[], object]) -> Sets:
    """Returns the sets out of what `data` returns. An empty map-style one becomes None."""

    def wrapped(number: int, dataset: Any) -> Any:
        if is_stream(dataset):
            return Stream(dataset, lambda: _checked(data())[number])
        return dataset if dataset is not None and len(dataset) else None

    _, val, test = given = _checked(data())
    sets = Sets(*itertools.starmap(wrapped, enumerate(given)))
    if sets.train is None:
        raise InputError("the training set is empty. Check --data.")
    is_test = val is test or (test is None and isinstance(val, ArrayDataset) and val.is_test)
    return sets._replace(test=sets.val) if is_test else sets


def _checked(returned: object) -> tuple[Any, Any, Any]:
    if isinstance(returned, Mapping):
        returned = _named_sets(returned)
    if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
        raise InputError(
            "the recipe's data() must return (train_set, val_set) or (train_set, val_set, "
            f"test_set), and val_set may be None; it returned a {type(returned).__name__}."
        )
    train, val, test = returned[0], returned[1], returned[2] if len(returned) == 3 else None
    for name, dataset in {"training": train, "validation": val, "test": test}.items():
        if (dataset is None and name != "training") or is_stream(dataset):
            continue
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(
                f"the {name} set is a {type(dataset).__name__}. Return a map-style Dataset, with "
                "__len__ and __getitem__, or an IterableDataset; ray_ddp makes the DataLoader."
            )
    return train, val, test


def _named_sets(named: Mapping[str, object]) -> list[object]:
    """Takes a DatasetDict's splits. With none to validate on, "test" is scored in its place."""
    held_out = [name for name in VALIDATION_NAMES if name in named][:1]
    if "train" not in named or not (held_out or set(named) <= {"train", "test"}):
        raise InputError(
            f"the recipe's data() returned a {type(named).__name__} of {', '.join(map(str, named))}"
            ", which does not name a 'train' and a 'validation' set. Return (train_set, val_set)."
        )
    return [named.get(name) for name in ("train", *(held_out or ["test"]), "test")]
