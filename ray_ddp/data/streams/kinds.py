"""What the libraries' streams need beyond `iter`. None of those libraries is imported."""

from collections.abc import Iterator, Mapping, Sized
from typing import Protocol, TypeAlias, TypeGuard

import numpy as np
from torch.utils.data import IterableDataset

from ray_ddp.callback import StateDict
from ray_ddp.recipe import Batch, RayDataset

Source: TypeAlias = IterableDataset | RayDataset


class Resumable(Protocol):
    def state_dict(self) -> StateDict: ...
    def load_state_dict(self, state: StateDict, /) -> object: ...


def is_stream(dataset: object) -> TypeGuard[Source]:
    return isinstance(dataset, IterableDataset) or is_ray_data(dataset)


def is_ray_data(dataset: object) -> TypeGuard[RayDataset]:
    return _is_from("ray.data", dataset) and hasattr(dataset, "iter_batches")


def samples_of(source: Source) -> Iterator[Batch]:
    """Begins a pass. A row of Ray Data is a dict of numpy values."""
    return _rows(source) if is_ray_data(source) else iter(source)  # type: ignore[arg-type]


def _rows(dataset: RayDataset) -> Iterator[Batch]:
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    # Not iter_rows, whose Python numbers would lose their column's type.
    for columns in dataset.iter_batches(batch_format="numpy"):
        for row in zip(*columns.values(), strict=True):
            yield dict(zip(columns, row, strict=True))


def has_whole_state(source: object) -> TypeGuard[Resumable]:
    """Tells whether the stream has a `state_dict`, of which no part is known to leave things out.

    That of Hugging Face's `shuffle` lacks its buffer. Among mixed streams, the loss may show only
    long after a resume.
    """
    if not (hasattr(source, "state_dict") and hasattr(source, "load_state_dict")):
        return False
    waiting, seen = [source], set()
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen.add(id(part))
        held = list(getattr(part, "__dict__", {}).values())
        if _is_from("datasets", part) and any(isinstance(v, np.random.Generator) for v in held):
            return False
        held += [each for value in held if isinstance(value, list | tuple) for each in value[:1000]]
        waiting += [v for v in held if isinstance(v, IterableDataset) or _is_from("datasets", v)]
    return True


def forget_loaded_state(source: Resumable) -> None:
    """Call once a pass has begun. Hugging Face would start later passes from that state too."""
    if _is_from("datasets", source):
        source.load_state_dict({})


def declared_classes(source: Source) -> tuple[str, ...]:
    """Returns the stream's `classes`, or the names of its ClassLabel. No sample is read."""
    names, features = getattr(source, "classes", None), getattr(source, "features", None)
    if names is None and isinstance(features, Mapping):
        feature = features.get("labels", features.get("label"))
        names = getattr(getattr(feature, "feature", feature), "names", None)
    return tuple(map(str, names)) if isinstance(names, Sized) else ()  # type: ignore[call-overload]


def _is_from(package: str, value: object) -> bool:
    return f"{type(value).__module__}.".startswith(f"{package}.")
