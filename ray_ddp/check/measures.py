"""What a pass of the check gives, and whether two of those agree but for rounding."""

import functools
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ray_ddp.data import nested
from ray_ddp.parallel.dtensors import local
from ray_ddp.utils.snapshot import Change

SKETCH = 64  # numbers that stand for one parameter's gradient
# Relative, by the bytes of a float. Many float64 models compute some layers in float32.
TOLERANCES = {8: 2e-6, 4: 3e-5, 2: 3e-2}
FLOOR_FACTOR = 4  # times what rounding is seen to do
SMALL_SHARE = 0.1  # of the usual size of a gradient, below which one counts as 0
MAX_DEPTH = 6  # of changed values that are compared


class Measure(NamedTuple):
    """A loss, and a row for each parameter's gradient. Both are linear, so parts can be added."""

    loss: float
    gradients: Tensor

    def minus(self, other: "Measure") -> "Measure":
        """Returns how far apart the two are, with one number for each parameter."""
        return Measure(abs(self.loss - other.loss), (self.gradients - other.gradients).norm(dim=1))


def weighted_sum(parts: Sequence[Measure], shares: Sequence[float]) -> Measure:
    """Leaves out a part without a share, which may be 0/0."""
    pairs = [(part, share) for part, share in zip(parts, shares, strict=True) if share]
    gradients = sum((p.gradients * s for p, s in pairs), torch.zeros_like(parts[0].gradients))
    return Measure(sum(part.loss * share for part, share in pairs), gradients)


def sketches(gradients: Sequence[Tensor | None]) -> Tensor:
    """Projects each gradient to a few numbers of about the same norm, so that none is kept."""
    rows = torch.zeros(len(gradients), SKETCH, dtype=torch.float64, device="cpu")
    if found := {n: _sketch(each) for n, each in enumerate(gradients) if each is not None}:
        rows[list(found)] = torch.stack(list(found.values())).cpu()
    return rows


def _sketch(gradient: Tensor) -> Tensor:
    dense = local(gradient.to_dense() if gradient.is_sparse else gradient)
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten()
    flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
    rows, rest = divmod(len(flat), SKETCH)
    signs = _signs(1 << rows.bit_length(), flat.dtype, flat.device)[:rows]
    sketch = signs @ flat[: rows * SKETCH].view(rows, SKETCH)
    sketch[:rest] += flat[rows * SKETCH :]
    return sketch.double()


@functools.lru_cache(maxsize=32)
def _signs(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    signs = np.random.default_rng(0).integers(2, size=count, dtype=np.int8) * 2 - 1
    return torch.from_numpy(signs).to(device, dtype)


def tolerance_of(dtypes: Sequence[torch.dtype]) -> float:
    """Returns the relative error that rounding explains in the narrowest of these types."""
    size = min((each.itemsize for each in dtypes if each.is_floating_point), default=4)
    return TOLERANCES.get(size, TOLERANCES[2])


def differing_gradients(
    found: Measure, expected: Measure, sizes: Tensor, tolerance: float, floor: Measure | None
) -> list[int]:
    """Returns the parameters, of these sizes, whose gradients differ by more than rounding."""
    norms = expected.gradients.norm(dim=1)
    usual = norms.norm() * (sizes / sizes.sum()).sqrt()
    allowed = tolerance * (norms + SMALL_SHARE * usual)
    allowed += FLOOR_FACTOR * floor.gradients if floor else 0
    return (~(found.minus(expected).gradients <= allowed)).nonzero().flatten().tolist()


def has_same_loss(
    found: Measure, expected: Measure, tolerance: float, floor: Measure | None
) -> bool:
    allowed = tolerance / 3 * abs(expected.loss) + (FLOOR_FACTOR * floor.loss if floor else 0)
    return abs(found.loss - expected.loss) <= allowed + 1e-12


def differing_state(
    one: Mapping[Hashable, Change], other: Mapping[Hashable, Change], tolerance: float
) -> list[Hashable]:
    """Returns the keys of the changes that are not the same in both."""
    return [
        key
        for key in {**one, **other}
        if not (
            key in one and key in other and is_close(one[key].value, other[key].value, tolerance)
        )
    ]


def tensors_among(keys: Container[Hashable], module: nn.Module) -> list[str]:
    """Returns the names of the module's buffers and parameters that these changes are of."""
    return [
        f"{path}.{name}".lstrip(".")
        for path, layer in module.named_modules()
        for registry in (layer._parameters, layer._buffers)
        for name, tensor in registry.items()
        if tensor is not None and (id(tensor) in keys or (id(registry), name) in keys)
    ]


def is_close(one: object, other: object, tolerance: float, depth: int = 0) -> bool:
    """Tells whether two values of any nesting are equal but for rounding."""
    if one is other or depth > MAX_DEPTH:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        if one.dtype.kind != "f":
            return np.array_equal(one, other)
        one, other = torch.tensor(one), torch.tensor(other)
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return _is_close_tensor(one.detach(), other.detach(), tolerance)
    if isinstance(one, float | np.floating) and isinstance(other, float | np.floating):
        return math.isclose(one, other, rel_tol=10 * tolerance) or (one != one and other != other)
    first, second = (
        nested.members_of(each) or getattr(each, "__dict__", None) for each in (one, other)
    )
    if first is None or second is None:
        return not isinstance(one, int | str | bytes | set | np.generic) or one == other
    return first.keys() == second.keys() and all(
        is_close(first[key], second[key], tolerance, depth + 1) for key in first
    )


def _is_close_tensor(one: Tensor, other: Tensor, tolerance: float) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    one, other = one.to_dense(), other.to_dense()
    if not (one.is_floating_point() or one.is_complex()):
        return one.equal(other)
    finite = one.isfinite()
    if not finite.equal(other.isfinite()):
        return False
    wide = torch.promote_types(one.dtype, torch.float32)
    one, other = (each.where(finite, 0).to(wide) for each in (one, other))
    allowed = max(10 * tolerance, tolerance_of([one.dtype]))
    return bool((one - other).norm() <= allowed * other.norm() + 1e-12)
