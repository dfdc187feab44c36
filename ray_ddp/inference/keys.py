"""The columns that tell which sample a prediction is of."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from torch.utils.data import Subset

from ray_ddp.data.arrays import is_batched
from ray_ddp.data.images.sets import ImageSet
from ray_ddp.data.shards.dataset import ShardedDataset, probed_part
from ray_ddp.errors import InputError, suggestion
from ray_ddp.inference.pieces import Keys
from ray_ddp.recipe import Batch, MapDataset
from ray_ddp.utils.wording import printable

USUAL_KEYS = ("__key__", "id", "key")
# The names of predict's own columns. One of the data's that has such a name gets a prefix.
TAKEN = (
    "set", "path", "file", "row", "index", "array", "label", "confidence", "scores", "prompt",
    "answer",
)  # fmt: skip


def key_names(given: Sequence[str], columns: Collection[str]) -> list[str]:
    """Returns --key, or else the usual ones that the data has."""
    for name in (name for name in given if name not in columns):
        known = f"its columns are {', '.join(map(str, columns))}" if columns else "it has none"
        raise InputError(
            f"--key {name} is no column of the data: {known}.{suggestion(name, map(str, columns))}"
        )
    return list(given) or [str(name) for name in columns if str(name).lower() in USUAL_KEYS]


def columns_in(sample: Batch) -> list[str]:
    return list(sample) if isinstance(sample, Mapping) else []


def columns_of(dataset: MapDataset) -> list[str]:
    """Returns the columns that `keys_of` can take. Those of shards are from before a transform."""
    if _is_subset(dataset):
        return columns_of(dataset.dataset)  # type: ignore[attr-defined]
    if isinstance(dataset, ShardedDataset):
        return list(dataset.columns) or columns_in(dataset.stored([0])[0])
    return columns_in(probed_part(dataset)[0])


def keys_of(dataset: MapDataset, indices: np.ndarray, names: Sequence[str]) -> Keys:
    """Returns where the samples lie in the user's data, and the named columns of them."""
    if _is_subset(dataset):
        inner = np.array([int(dataset.indices[index]) for index in indices])  # type: ignore[attr-defined]
        return keys_of(dataset.dataset, inner, names)  # type: ignore[attr-defined]
    if isinstance(dataset, ImageSet):
        return {"path": dataset.paths_at(indices)}
    if hasattr(dataset, "class_to_idx") and hasattr(dataset, "imgs"):  # torchvision's ImageFolder
        return {"path": [printable(dataset.imgs[index][0]) for index in indices]}
    if isinstance(dataset, ShardedDataset):
        files, rows = dataset.reader.places_of(indices)
        stored = dataset.stored(indices.tolist()) if names else []
        return {"file": list(map(printable, files)), "row": rows, **named_keys(stored, names)}
    samples = [dataset[index] for index in indices.tolist()] if names else []
    places = dataset.rows[indices] if is_batched(dataset) else indices
    return {"index": places.tolist()} | named_keys(samples, names)


def named_keys(samples: Sequence[Batch], names: Sequence[str]) -> dict[str, Sequence[object]]:
    return {
        column_name(name): [
            each.get(name) if isinstance(each, Mapping) else None for each in samples
        ]
        for name in names
    }


def column_name(name: str) -> str:
    return f"data_{name}" if name in TAKEN or name.partition("_")[0] == "output" else name


def _is_subset(dataset: object) -> bool:
    """Is false for a subclass that picks its samples in a way of its own."""
    return type(dataset) is Subset
