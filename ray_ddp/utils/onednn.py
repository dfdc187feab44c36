"""Gives large float32 matrix products to oneDNN, on the processors where MKL is half as fast.

The kernels stand in for torch's CPU kernels, below autograd and autocast. So every way to a product
is served, and derivatives of any order stay torch's own. The choice goes by the operands alone.
"""

import functools
import math
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

LEAST_VOLUME = 1 << 22  # multiplications, below which oneDNN's call costs what it gains
LEAST_SIDE = 8  # a thinner product is bound by memory
ROUND_SIZE, SIZES_AN_OCTAVE = 64, 16

_enabled = False


@functools.cache
def outruns_mkl() -> bool:
    """Tells whether this is an AMD processor with AVX-512, which MKL uses only on Intel's."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not has_both or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    facts = Path("/proc/cpuinfo")
    return facts.exists() and "AuthenticAMD" in facts.read_text()


def is_enabled() -> bool:
    return _enabled


def set_enabled(enabled: bool) -> None:
    """Switches the kernels on or off for the whole process."""
    global _enabled
    if enabled:
        _register()
    _enabled = enabled


@functools.cache  # for good, since torch cannot take a kernel back while another thread runs it
def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name, product in (("mm", _mm), ("addmm", _addmm), ("bmm", _bmm)):
        for overload in (name, f"{name}.out"):  # compiled code calls the second
            kernel = _kernel(
                product, torch.library.get_kernel(f"aten::{overload}", "CPU").call_boxed
            )
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                library.impl(overload, kernel, "CPU", with_keyset=True)
    return library


def _kernel(product: Callable[..., Tensor | None], stock: Callable[..., Tensor]) -> Callable:
    """Returns a kernel that tries `product` on large operands, and else calls torch's own."""

    def kernel(keys: object, *operands: Tensor, **named: Tensor) -> Tensor:
        right = operands[-1]
        if _enabled and right.ndim > 1 and operands[-2].numel() * right.size(-1) >= LEAST_VOLUME:
            out = named.get("out")
            tensors = operands if out is None else (*operands, out)
            is_plain = named.keys() <= {"out"} and all(map(_is_plain, tensors))
            result = product(*operands) if is_plain and torch.backends.mkldnn.enabled else None
            if result is not None and (out is None or out.shape == result.shape):
                return result if out is None else out.copy_(result)
        return stock(keys, *operands, **named)

    return torch._disable_dynamo(kernel)  # which would compile it when code around it is compiled


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter) and tensor.dtype is torch.float32 and tensor.is_cpu
    )


def _mm(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Pads the axis that follows the batch to a round size.

    oneDNN compiles a kernel for each shape in a millisecond, and keeps half a megabyte for it.
    """
    if not (left.ndim == right.ndim == 2 and _fit(left, right)):
        return None
    rows, columns = len(left), right.size(1)
    if left.stride(0) == 1:  # transposed, as in a weight's gradient, which sums over the batch
        return _linear(_padded(left.t()).t(), _padded(right), bias)
    return _linear(_padded(left), right, bias).resize_(rows, columns)


def _addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    return _mm(left, right, bias.contiguous()) if bias.shape == right.shape[1:] else None


def _bmm(left: Tensor, right: Tensor) -> Tensor | None:
    """Takes only round sizes, since any of the three may follow the batch."""
    if not (left.ndim == right.ndim == 3 and len(left) == len(right) and _fit(left, right)):
        return None
    sizes = rows, _, columns = *left.shape[1:], right.size(2)
    if math.prod(sizes) < LEAST_VOLUME or any(size % ROUND_SIZE for size in sizes):
        return None
    result = left.new_empty(len(left), rows, columns)
    for out, *pair in zip(result, left, right, strict=True):
        out.copy_(_linear(*pair))
    return result


def _fit(left: Tensor, right: Tensor) -> bool:
    return left.size(-1) == right.size(-2) and min(*left.shape[-2:], right.size(-1)) >= LEAST_SIDE


def _linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    # With gaps in its weight, oneDNN falls back on a kernel that is a thousand times slower.
    weight = right.t() if right.t().is_contiguous() else right.contiguous().t()
    return torch.ops.mkldnn._linear_pointwise.default(left, weight, bias, "none", [], "")


def _padded(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    missing = -rows % max(LEAST_SIDE, (1 << rows.bit_length() - 1) // SIZES_AN_OCTAVE)
    if not missing or rows % ROUND_SIZE == 0:
        return matrix
    return torch.cat([matrix, matrix.new_zeros(missing, columns)])
