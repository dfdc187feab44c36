"""What a data set is: the facts a model needs, and a fingerprint that notices a change."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from ray_ddp.data.arrays import ArrayDataset, is_batched
from ray_ddp.data.seeding import seed_all
from ray_ddp.data.transforms import Compose, Normalize
from ray_ddp.errors import InputError
from ray_ddp.recipe import DataInfo, MapDataset

HASHED_BYTES = 256 << 20  # of an ArrayDataset's inputs; a larger one is sampled evenly
PROBED_SAMPLES = 32  # of an ordinary Dataset, whose samples may be slow to make
MAX_INFERRED_CLASSES = 100_000
TARGET_KEYS = ("label", "labels", "target", "targets", "y")


class Fingerprint(TypedDict):
    samples: int
    digest: str
    level: float


def check_sets(returned: object) -> tuple[MapDataset, MapDataset | None]:
    """Returns the training and validation sets out of what a recipe's `data` returned."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise InputError(
            "the recipe's data() must return (train_set, val_set), and val_set may be None; "
            f"it returned a {type(returned).__name__}."
        )
    train, val = returned
    for name, dataset in [("training", train)] + ([] if val is None else [("validation", val)]):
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
    return train, val if val is not None and len(val) else None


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
    inputs, _ = split_sample(shown[0])
    found: dict[str, Any] = {"classes": _classes(train, val)}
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


def _classes(*datasets: object) -> tuple[str, ...]:
    count = 0
    for dataset in datasets:
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        names: Any = getattr(dataset, "classes", None)
        if hasattr(names, "__len__") and len(names):
            return tuple(str(name) for name in names)
        held = dataset.tensors[-1] if isinstance(dataset, TensorDataset) else None
        targets: Any = getattr(dataset, "targets", held)
        if isinstance(targets, list) and all(isinstance(target, int) for target in targets):
            targets = np.array(targets)
        if isinstance(targets, torch.Tensor) and not targets.is_floating_point():
            targets = targets.cpu().numpy()
        if isinstance(targets, np.ndarray) and targets.ndim == 1 and targets.dtype.kind in "iu":
            count = max(count, int(targets.max(initial=-1)) + 1)
    return tuple(map(str, range(count))) if count <= MAX_INFERRED_CLASSES else ()


def fingerprint(dataset: MapDataset | None, seed: int) -> Fingerprint | None:
    """Summarises a data set, exactly for whole numbers and text.

    Floats go into `level`, which is compared loosely: another processor rounds them differently.
    """
    if dataset is None:
        return None
    digest, level = 0, 0.0
    for position, part in enumerate(_contents(dataset, seed)):
        if isinstance(part, np.ndarray) and part.dtype.kind == "f":
            # Uneven weights, so that reordered values are noticed too.
            weights = 1 + (np.arange(position, position + part.size) * 0.618) % 1
            values = np.nan_to_num(part.ravel().astype(np.float64), posinf=0, neginf=0)
            level += float(np.abs(values + 0.5) @ weights)
            part = part.shape
        exact = isinstance(part, np.ndarray)
        digest = zlib.crc32(part.tobytes() if exact else repr(part).encode(), digest)
    return {"samples": len(dataset), "digest": f"{digest:08x}", "level": level}


def same_data(one: Fingerprint | None, other: Fingerprint | None) -> bool:
    if one is None or other is None:
        return one is other
    exact = (one["samples"], one["digest"]) == (other["samples"], other["digest"])
    return exact and math.isclose(one["level"], other["level"], rel_tol=1e-6)


def _contents(dataset: MapDataset, seed: int) -> Iterator[Any]:
    if is_batched(dataset):
        yield from _array_contents(dataset)
        return
    if isinstance(dataset, TensorDataset):
        for tensor in dataset.tensors:
            yield from _leaves(tensor[:: 1 + 8 * tensor.nbytes // HASHED_BYTES])
    for index in np.unique(np.linspace(0, len(dataset) - 1, PROBED_SAMPLES, dtype=int)).tolist():
        seed_all(seed, "fingerprint", index)
        yield from _leaves(dataset[index])


def _array_contents(dataset: ArrayDataset) -> Iterator[np.ndarray]:
    yield dataset.targets[dataset.rows]
    for part in dataset.chunks(stride=1 + dataset.nbytes // HASHED_BYTES):
        yield dataset.raw(part)[0]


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
