"""Checks what a recipe's `data` returns, and names its sets."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ray_ddp.data.arrays import ArrayDataset
from ray_ddp.data.mixture import Mixture
from ray_ddp.data.streams.kinds import Source, is_stream
from ray_ddp.data.streams.stream import Stream
from ray_ddp.errors import InputError
from ray_ddp.recipe import MapDataset

VALIDATION_NAMES = ("validation", "val", "valid", "dev")
TITLES = {"train": "training", "val": "validation", "test": "test"}
SET_NAME = re.compile(r"[\w.-]{1,64}")
MAX_NAMED_SETS = 100


class Sets(NamedTuple):
    """`parts` has the sets that there are: "train", "val" or each "val NAME", and "test"."""

    parts: dict[str, MapDataset | Stream]

    @property
    def train(self) -> MapDataset | Stream:
        return self.parts["train"]

    @property
    def vals(self) -> dict[str, MapDataset | Stream]:
        """The validation sets by name. A lone one has the name ""."""
        return {part[4:]: each for part, each in self.parts.items() if part.startswith("val")}

    @property
    def val_is_test(self) -> bool:
        """Whether the set that training scores is the test set, for want of a validation set."""
        return "val" in self.parts and self.parts["val"] is self.parts.get("test")

    @property
    def sources(self) -> list[Source]:
        """The streams that training reads, as `data` returned them."""
        read = self.train, *self.vals.values()
        return [each.source for each in read if isinstance(each, Stream)]


def val_part(name: str) -> str:
    """Returns the key of a validation set among a run's sets."""
    return f"val {name}".rstrip()


def title_of(part: str, noun: str = "set") -> str:
    """Returns words such as "training set" or "validation set news"."""
    kind, _, name = part.partition(" ")
    return f"{TITLES[kind]} {noun} {name}".rstrip()


def sets_of(data: Callable[[], object]) -> Sets:
    """Returns the sets out of what `data` returns, but for an empty lone validation or test set."""

    def wrapped(part: str, dataset: Any) -> MapDataset | Stream:
        if is_stream(dataset):
            return Stream(dataset, lambda: _checked(data())[part])
        return dataset.parts if part == "train" and isinstance(dataset, Mixture) else dataset

    given = _checked(data())
    parts = {p: wrapped(p, each) for p, each in given.items() if is_stream(each) or len(each)}
    for part in given.keys() - parts.keys() - {"val", "test"}:
        raise InputError(f"the {title_of(part)} is empty. Check --data.")
    val, test = given.get("val"), given.get("test")
    is_test = val is test or (test is None and isinstance(val, ArrayDataset) and val.is_test)
    return Sets(parts | {"test": parts["val"]} if is_test and "val" in parts else parts)


def _checked(returned: object) -> dict[str, Any]:
    if isinstance(returned, Mapping):
        returned = _named_sets(returned)
    if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
        raise InputError(
            "the recipe's data() must return (train_set, val_set) or (train_set, val_set, "
            f"test_set), and val_set may be None; it returned a {type(returned).__name__}."
        )
    parts = dict(zip(TITLES, returned, strict=False))
    parts = {part: each for part, each in parts.items() if each is not None or part == "train"}
    if _has_names(parts.get("val")):
        named = parts.pop("val")
        if len(named) > MAX_NAMED_SETS or not all(map(SET_NAME.fullmatch, named)):
            raise InputError(
                f"there can be {MAX_NAMED_SETS} validation sets, and their scores carry their "
                "names. Name each with up to 64 letters, digits, dots, hyphens and underscores."
            )
        parts |= {val_part(name): each for name, each in named.items()}
    for part, dataset in parts.items():
        if _has_names(dataset):
            fix = "ray_ddp.mix(sets, weights)" if part == "train" else "torch's ConcatDataset"
            raise InputError(f"the {title_of(part)} is a dict. Make one set of it, with {fix}.")
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not (is_indexed or is_stream(dataset)):
            raise InputError(
                f"the {title_of(part)} is a {type(dataset).__name__}. Return a map-style Dataset, "
                "with __len__ and __getitem__, or an IterableDataset; ray_ddp makes the DataLoader."
            )
    return parts


def _has_names(value: object) -> bool:
    return isinstance(value, dict) and isinstance(next(iter(value), None), str)


def _named_sets(named: Mapping[str, object]) -> list[object]:
    """Takes a DatasetDict's splits. With none to validate on, "test" is scored in its place."""
    held_out = [name for name in VALIDATION_NAMES if name in named][:1]
    if "train" not in named or not (held_out or set(named) <= {"train", "test"}):
        raise InputError(
            f"the recipe's data() returned a {type(named).__name__} of {', '.join(map(str, named))}"
            ", which does not name a 'train' and a 'validation' set. Return (train_set, val_set)."
        )
    return [named.get(name) for name in ("train", *(held_out or ["test"]), "test")]
