"""A digest of samples that is cheap enough to take of all. It is part of the stored format."""

import dataclasses
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ray_ddp.recipe import Batch

LOOKED_AT = 256  # values, spread over a larger array


class Digest(NamedTuple):
    """Floats go into `level`, which is compared loosely: processors round them differently."""

    exact: int = 0
    level: float = 0.0

    def followed_by(self, other: "Digest") -> "Digest":
        return Digest(zlib.crc32(other.exact.to_bytes(4), self.exact), self.level + other.level)

    def matches(self, other: "Digest") -> bool:
        return self.exact == other.exact and math.isclose(self.level, other.level, rel_tol=1e-6)


def digest_of(samples: Sequence[Batch]) -> Digest:
    exact, floats = len(samples), []
    for sample in samples:
        for leaf in _leaves(sample):
            if isinstance(leaf, np.ndarray):
                values = leaf.ravel()[:: (1 + leaf.size // LOOKED_AT) | 1]
                if is_float := values.dtype.kind == "f":
                    floats.append(values)
                leaf = leaf.size.to_bytes(8) if is_float else values.tobytes()
            exact = zlib.crc32(leaf, exact)
    if not floats:
        return Digest(exact)
    joined = np.concat(floats, dtype=np.float64)
    joined[~np.isfinite(joined)] = 0
    # Uneven weights, so that reordered values are noticed too.
    weights = 1 + (np.arange(len(joined)) * 633 & 1023) / 1024
    return Digest(exact, float((np.abs(joined + 0.5) * weights).sum()))


def _leaves(value: object) -> Iterator[np.ndarray | bytes]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        value = value.cpu()
        yield (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    elif isinstance(value, str | bytes):
        yield value.encode(errors="replace") if isinstance(value, str) else value
    elif isinstance(value, np.ndarray | np.generic | int | float | Image.Image) or is_flat(value):
        array = np.asarray(value)
        yield array if array.dtype != object else repr(array.shape).encode()
    elif isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    elif dataclasses.is_dataclass(value):
        yield from _leaves([getattr(value, field.name) for field in dataclasses.fields(value)])
    else:
        yield type(value).__name__.encode()


def is_flat(value: object) -> bool:
    """Tells a list of numbers, such as tokens, which would be slow to take one by one."""
    return isinstance(value, list) and set(map(type, value)) <= {int, float}
