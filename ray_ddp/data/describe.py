"""What a data set is: the facts a model needs, and a fingerprint that notices a change."""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from ray_ddp.data.arrays import ArrayDataset, is_batched
from ray_ddp.data.classes import class_names
from ray_ddp.data.seeding import seed_all, seed_generators
from ray_ddp.data.transforms import Compose, Normalize
from ray_ddp.errors import InputError
from ray_ddp.reachable import generators_of, unchanged
from ray_ddp.recipe import DataInfo, MapDataset

HASHED_BYTES = 256 << 20  # of an ArrayDataset's inputs; a larger one is sampled evenly
PROBED_SAMPLES = 32  # of an ordinary Dataset, whose samples may be slow to make
TARGET_KEYS = ("label", "labels", "target", "targets", "y")
VALIDATION_NAMES = ("validation", "val", "valid", "dev")


class Fingerprint(TypedDict):
    samples: int
    digest: str
    level: float
    labels: NotRequired[str]  # the digest of the whole-number targets, if they are stable
    varies: NotRequired[bool]  # reading a sample twice with one seed gives two results
    reseeded: NotRequired[bool]  # the set keeps generators, which were seeded for the reading


class Sets(NamedTuple):
    train: MapDataset
    val: MapDataset | None
    test: MapDataset | None


def check_sets(returned: object) -> Sets:
    """Returns the sets out of what a recipe's `data` returned. An empty one becomes None."""
    if isinstance(returned, Mapping):
        returned = _named_sets(returned)
    if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
        raise InputError(
            "the recipe's data() must return (train_set, val_set) or (train_set, val_set, "
            f"test_set), and val_set may be None; it returned a {type(returned).__name__}."
        )
    train, val, test = returned[0], returned[1], returned[2] if len(returned) == 3 else None
    for name, dataset in {"training": train, "validation": val, "test": test}.items():
        if dataset is None and name != "training":
            continue
        if isinstance(dataset, IterableDataset):
            raise InputError(
                f"the {name} set is an IterableDataset, whose samples cannot be dealt to workers "
                "or resumed exactly. Use a map-style Dataset, with __len__ and __getitem__."
            )
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(
                f"the {name} set is a {type(dataset).__name__}. Return a map-style Dataset, with "
                "__len__ and __getitem__; ray_ddp makes the DataLoader."
            )
    if len(train) == 0:
        raise InputError("the training set is empty. Check --data.")
    return Sets(train, *(each if each is not None and len(each) else None for each in (val, test)))


def _named_sets(named: Mapping[str, object]) -> list[object]:
    """Takes a DatasetDict's splits. With no other to validate on, "test" is the one."""
    held_out = [name for name in VALIDATION_NAMES if name in named][:1]
    if "train" not in named or not (held_out or set(named) <= {"train", "test"}):
        raise InputError(
            f"the recipe's data() returned a {type(named).__name__} of {', '.join(map(str, named))}"
            ", which does not name a 'train' and a 'validation' set. Return (train_set, val_set)."
        )
    return [named.get(name) for name in ("train", *held_out, "test")]


def split_sample(sample: Any) -> tuple[Any, Any]:
    """The inputs (a tuple or dict) and the target of a sample or batch; None if it has none."""
    if isinstance(sample, Mapping):
        key = next((key for key in TARGET_KEYS if key in sample), None)
        rest = {name: value for name, value in sample.items() if name != key}
        return (tuple(rest.values()) if len(rest) == 1 else rest), sample[key] if key else None
    if isinstance(sample, tuple | list) and len(sample) > 1:
        return tuple(sample[:-1]), sample[-1]
    return (sample,), None


def describe(train: MapDataset, val: MapDataset | None, seed: int) -> DataInfo:
    shown = train if val is None else val
    seed_all(seed, "describe")
    with unchanged(shown, tensors=False):
        inputs, _ = split_sample(shown[0])
    found: dict[str, Any] = {"classes": class_names(train, val)}
    found["pixel_range"] = _pixel_range(train)
    single = isinstance(inputs, tuple) and len(inputs) == 1
    if single and isinstance(inputs[0], torch.Tensor | np.ndarray):
        found["input_shape"] = tuple(inputs[0].shape)
        found["input_dtype"] = str(inputs[0].dtype).removeprefix("torch.")
    if is_batched(shown) and shown.inputs.dtype == np.uint8 and shown.inputs.ndim == 4:
        only = shown.transform
        if isinstance(only, Compose) and len(only.transforms) == 1:
            only = only.transforms[0]
        if isinstance(only, Normalize):
            found["mean"] = tuple(map(float, only.mean))
            found["std"] = tuple(map(float, only.std))
    return DataInfo(**found)


def _pixel_range(dataset: object) -> tuple[float, ...]:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return getattr(dataset, "pixel_range", ()) if isinstance(dataset, ArrayDataset) else ()


def fingerprint(dataset: MapDataset | None, seed: int) -> Fingerprint | None:
    """Summarises a data set, exactly for whole numbers and text.

    Floats go into `level`, which is compared loosely: another processor rounds them differently.
    """
    if dataset is None:
        return None
    if is_batched(dataset):
        digest, level = _digest(_array_contents(dataset))
        return {"samples": len(dataset), "digest": digest, "level": level}
    generators = generators_of(dataset)
    indices = np.unique(np.linspace(0, len(dataset) - 1, PROBED_SAMPLES, dtype=int)).tolist()
    labels: list[np.ndarray] = []

    def probed() -> Iterator[Any]:
        for index in indices:
            seed_all(seed, "fingerprint", index)
            seed_generators(generators, seed, "fingerprint", index)
            sample = dataset[index]
            labels.extend(filter(_is_label, _leaves(split_sample(sample)[1])))
            yield from _leaves(sample)

    with unchanged(dataset, tensors=False):
        first, second = (
            _digest(itertools.chain(_tensor_contents(dataset), probed())) for _ in range(2)
        )
    half = len(labels) // 2
    return {
        "samples": len(dataset),
        "digest": first[0],
        "level": first[1],
        "labels": _digest(labels)[0] if labels[:half] == labels[half:] else "",
        "varies": first != second,
        "reseeded": bool(generators),
    }


def same_data(one: Fingerprint | None, other: Fingerprint | None) -> bool:
    """Compares only what is stable, if a set has randomness that no seed of ours decides."""
    if one is None or other is None:
        return one is other
    if one["samples"] != other["samples"]:
        return False
    if one.get("varies") or other.get("varies"):
        return len({one.get("labels"), other.get("labels")} - {None, ""}) <= 1
    if {one.get("reseeded"), other.get("reseeded")} == {None, True}:  # stored by release 8e2e648
        return True
    same_level = math.isclose(one["level"], other["level"], rel_tol=1e-6)
    return one["digest"] == other["digest"] and same_level


def _digest(parts: Iterable[Any]) -> tuple[str, float]:
    digest, level = 0, 0.0
    for position, part in enumerate(parts):
        if isinstance(part, np.ndarray) and part.dtype.kind == "f":
            # Uneven weights, so that reordered values are noticed too.
            weights = 1 + (np.arange(position, position + part.size) * 0.618) % 1
            values = np.nan_to_num(part.ravel().astype(np.float64), posinf=0, neginf=0)
            level += float(np.abs(values + 0.5) @ weights)
            part = part.shape
        exact = isinstance(part, np.ndarray)
        digest = zlib.crc32(part.tobytes() if exact else repr(part).encode(), digest)
    return f"{digest:08x}", level


def _is_label(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.ndim == 0 and leaf.dtype.kind in "iu"


def _tensor_contents(dataset: MapDataset) -> Iterator[Any]:
    for tensor in dataset.tensors if isinstance(dataset, TensorDataset) else ():
        yield from _leaves(tensor[:: 1 + 8 * tensor.nbytes // HASHED_BYTES])


def _array_contents(dataset: ArrayDataset) -> Iterator[np.ndarray]:
    yield dataset.targets_at(np.arange(len(dataset)))
    for part in dataset.chunks(stride=1 + dataset.nbytes // HASHED_BYTES):
        yield dataset.inputs_at(part)


def _leaves(value: object) -> Iterator[Any]:
    if isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
        value = value.detach().cpu()
        yield (value.double() if value.is_floating_point() else value).numpy()
    elif isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        yield array if array.dtype != object else array.shape
    else:
        yield value if isinstance(value, str | bytes) else type(value).__name__
