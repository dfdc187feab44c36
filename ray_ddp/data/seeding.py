"""Randomness is derived from a position in the run, so a checkpoint carries none of it."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def derive(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_all(*parts: int | str, device: torch.device | None = None) -> None:
    """Seeds torch, numpy and `random`. torch.manual_seed would cost a quarter of a small step."""
    seed = derive(*parts)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 31)  # other bits than torch takes: both are the same Mersenne Twister
    random.seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def seed_torch(seed: int) -> None:
    """Is torch.manual_seed, but leaves no seed waiting for a GPU that is not yet in use."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextlib.contextmanager
def preserved_generators() -> Iterator[None]:
    """Puts back the global generators of torch, numpy and `random`, and of the GPUs in use."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
