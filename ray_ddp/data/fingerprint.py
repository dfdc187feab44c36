"""A summary of a data set that notices a change between launches or nodes."""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch.utils.data import TensorDataset

from ray_ddp.data.arrays import ArrayDataset, is_batched
from ray_ddp.data.contents import Digest, are_same, digests_of_columns
from ray_ddp.data.describe import split_sample
from ray_ddp.data.seeding import seed_all, seed_generators
from ray_ddp.data.shards.dataset import probed_part, shard_marks
from ray_ddp.data.shards.identity import joined_mark, shard_changes
from ray_ddp.data.streams.materialized import Materialized
from ray_ddp.recipe import MapDataset
from ray_ddp.utils.reachable import generators_of
from ray_ddp.utils.snapshot import unchanged

HASHED_BYTES = 256 << 20  # of an ArrayDataset's inputs; a larger one is sampled evenly
PROBED_SAMPLES = 32  # of an ordinary Dataset, whose samples may be slow to make


class Fingerprint(TypedDict):
    samples: int
    digest: str
    level: float
    labels: NotRequired[str]  # the digest of the whole-number targets, if they are stable
    varies: NotRequired[bool]  # reading a sample twice with one seed gives two results
    reseeded: NotRequired[bool]  # the set keeps generators, which were seeded for the reading
    stream: NotRequired[bool]  # in training, the rest then tells of its first samples alone
    columns: NotRequired[dict[str, Digest]]  # a digest of each thing that it holds for every sample
    shards: NotRequired[list[list[str]]]  # a ShardMark for each file that it reads


def fingerprint(dataset: MapDataset | None, seed: int) -> Fingerprint | None:
    """Summarises a data set, exactly for whole numbers and text.

    Floats go into `level`, which is compared loosely: another processor rounds them differently.
    """
    if dataset is None:
        return None
    if is_batched(dataset):
        digest, level = _digest(_array_contents(dataset))
        return {"samples": len(dataset), "digest": digest, "level": level}
    samples, marks, dataset = len(dataset), shard_marks(dataset), probed_part(dataset)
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
    found: Fingerprint = {
        "samples": samples,
        "digest": first[0],
        "level": first[1],
        "labels": _digest(labels)[0] if labels[:half] == labels[half:] else "",
        "varies": first != second,
        "reseeded": bool(generators),
    }
    if isinstance(dataset, Materialized):
        found["stream"] = True
    elif not marks:
        found["columns"] = digests_of_columns(dataset)
    if marks:
        found["shards"] = marks
    return found


def abridged(whole: Fingerprint | None) -> Fingerprint | None:
    """Returns it with one mark for all its shards. Sets that are alike by it are alike."""
    if whole is None or "shards" not in whole:
        return whole
    brief = whole.copy()
    brief["shards"] = [list(joined_mark(whole["shards"]))]
    return brief


def changed_shards(one: Fingerprint | None, other: Fingerprint | None) -> str:
    """Returns words that name the shards in which two sets differ, or "" if there are none."""
    if not (one and other and "shards" in one and "shards" in other):
        return ""
    changes = shard_changes(one["shards"], other["shards"])
    return f" (shards {changes})" if changes else ""


def changed_columns(one: Fingerprint | None, other: Fingerprint | None) -> list[str]:
    """Returns the names of the lists and arrays that both sets hold, with other contents."""
    first, second = (each.get("columns", {}) if each else {} for each in (one, other))
    return [name for name in first if name in second and not are_same(first[name], second[name])]


def same_data(one: Fingerprint | None, other: Fingerprint | None) -> bool:
    """Compares only what is stable, if a set has randomness that no seed of ours decides."""
    if one is None or other is None:
        return one is other
    if (one["samples"], "stream" in one) != (other["samples"], "stream" in other):
        return False
    if changed_shards(one, other) or changed_columns(one, other):
        return False
    if one.get("varies") or other.get("varies"):
        return len({one.get("labels"), other.get("labels")} - {None, ""}) <= 1
    if {one.get("reseeded"), other.get("reseeded")} == {
        None,
        True,
    }:  # format 1 did not seed the set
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
