"""What a loop goes through: a range or any iterable, and what tells one from another."""

import gc
import itertools
from collections.abc import Iterable, Iterator, Sized
from types import GeneratorType, ModuleType
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ray_ddp.callback import StateDict
from ray_ddp.data import nested
from ray_ddp.data.fingerprint import fingerprint, same_data
from ray_ddp.data.seeding import preserved_generators
from ray_ddp.data.streams.digest import Digest, digest_of
from ray_ddp.engine.tracking.graph import is_tool
from ray_ddp.recipe import Batch
from ray_ddp.script.frames import WRAPPERS
from ray_ddp.utils.reachable import children, is_data

SKIPPED = (str, bytes, int, float, type, ModuleType)
Key = tuple[int | str, ...]  # from which the random draws of a loop's samples follow


class Source:
    """Any iterable. Every rank reads all of it, and a resume reads up to where the run stood."""

    def __init__(self, items: Iterable[Batch]) -> None:
        self.items = items
        self._last: Batch = None

    @property
    def length(self) -> int | None:
        try:
            return len(self.items) if isinstance(self.items, Sized) else None
        except TypeError:  # as a DataLoader of a stream raises
            return None

    def open(self, skip: int, key: Key) -> Iterator[Batch]:
        """Returns the items that follow the first `skip`, which it has passed by then."""
        iterator = map(self._note, self.items)
        next(itertools.islice(iterator, skip, skip), None)
        return iterator

    def last(self) -> Digest:
        """Returns a digest of the latest item."""
        return digest_of([self._last])

    def deciders(self) -> Iterator[object]:
        """Yields the objects that may decide the order, and change as it is read."""
        waiting: list[Batch] = [self.items]
        seen: set[int] = set()
        while waiting:
            value = waiting.pop()
            is_read = isinstance(value, Dataset) and is_map(value)
            if (
                id(value) in seen
                or is_read
                or isinstance(value, (*SKIPPED, nn.Module))
                or is_tool(value)
            ):
                continue
            seen.add(id(value))
            yield value
            if type(value) in (*WRAPPERS, GeneratorType):
                waiting += gc.get_referents(value)
            elif not is_data(value):
                waiting += [*children(value), *getattr(value, "__dict__", {}).values()]

    def state_dict(self) -> StateDict:
        """Returns what else decides the order, beside the random generators."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        pass

    def _note(self, item: Batch) -> Batch:
        self._last = nested.map_tensors(Tensor.detach, item)
        return item


class Range(Source):
    items: range

    def open(self, skip: int, key: Key) -> Iterator[Batch]:
        return iter(self.items[skip:])


def is_bar(value: Batch) -> TypeGuard[Batch]:
    return any(
        f"{kind.__module__}.{kind.__name__}" == "tqdm.std.tqdm" for kind in type(value).__mro__
    )


def describe_data(value: object) -> StateDict | None:
    """Returns what tells a loader or a data set from another, or None for anything else."""
    dataset = value.dataset if isinstance(value, DataLoader) else value
    if not (isinstance(value, DataLoader | Dataset) and is_map(dataset) and len(dataset)):  # type: ignore[arg-type]
        return None
    with preserved_generators():
        found: StateDict = {"samples": fingerprint(dataset, 0)}  # type: ignore[arg-type]
    if isinstance(value, DataLoader):
        found["batches"] = [value.batch_size, value.drop_last, type(value.sampler).__name__]
    return found


def is_same_data(one: StateDict | None, other: StateDict | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.get("batches") == other.get("batches") and same_data(
        one["samples"], other["samples"]
    )


def is_map(dataset: object) -> bool:
    return isinstance(dataset, Sized) and not isinstance(dataset, torch.utils.data.IterableDataset)
