"""What a model needs to know of a data set: a sample's inputs and target, and the `DataInfo`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from ray_ddp.data.arrays import ArrayDataset, is_batched
from ray_ddp.data.chats.tokenized import TokenizedSet
from ray_ddp.data.classes import class_names
from ray_ddp.data.seeding import seed_all
from ray_ddp.data.transforms import Compose, Normalize
from ray_ddp.recipe import DataInfo, MapDataset
from ray_ddp.utils.snapshot import unchanged

TARGET_KEYS = ("label", "labels", "target", "targets", "y")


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
    if isinstance(train, TokenizedSet):
        return DataInfo(chat_template=train.chat_template)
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
