"""Checksums of tensors' bits."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from ray_ddp.utils.device import read_numbers

WORDS_AT_ONCE = 1 << 21
MAX_ITEM_BYTES = 16  # of complex128. Bytes that are not aligned count as a word each
MIXER = 0x2545F4914F6CDD1D  # odd, with well-spread bits


def checksum(tensors: Iterable[Tensor]) -> int:
    """Returns the same on any device, and in any release. It copies the tensors to the CPU."""
    value = 0
    for tensor in tensors:
        value = zlib.crc32(_bytes_of(tensor).cpu().numpy().data, value)
    return value


def checksums(tensors: Iterable[Tensor]) -> list[float]:
    """Returns one for each tensor, computed where it is, so only like devices' compare."""
    held = list(tensors)
    elsewhere = [tensor for tensor in held if not tensor.is_cpu]
    factors = _factors(max(elsewhere, key=Tensor.numel)) if elsewhere else torch.empty(0)
    read = iter(read_numbers([_weighted_sum(tensor, factors) for tensor in elsewhere]))
    return [checksum([tensor]) if tensor.is_cpu else next(read) for tensor in held]


def _factors(largest: Tensor) -> Tensor:
    """Returns an odd number for each place. A plain sum would miss changes that cancel."""
    count = min(WORDS_AT_ONCE, largest.numel() * MAX_ITEM_BYTES)
    mixed = torch.arange(1, count + 1, device=largest.device) * MIXER
    return (mixed ^ (mixed >> 29)) * MIXER | 1


def _weighted_sum(tensor: Tensor, factors: Tensor) -> Tensor:
    data = _bytes_of(tensor)
    is_aligned = len(data) % 4 == data.storage_offset() % 4 == 0
    total = factors.new_zeros(())
    for words in (data.view(torch.int32) if is_aligned else data).split(WORDS_AT_ONCE):
        total = total * MIXER + (words * factors[: len(words)]).sum()  # which wraps around
    return total


def _bytes_of(tensor: Tensor) -> Tensor:
    dense = tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values()
    flat = dense.detach().resolve_conj().contiguous().view(-1)
    return flat.as_strided((dense.numel(),), (1,)).view(torch.uint8)
