"""Randomness is derived from a position in the run, so a checkpoint carries none of it."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from ray_ddp.reachable import Generator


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


def seed_generators(generators: Iterable[Generator], *parts: int | str) -> None:
    """Seeds generators that a user's objects keep, each in its own way."""
    for number, generator in enumerate(generators):
        seed = derive("generator", number, *parts)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed >> 31)


def bookmark(device: torch.device) -> Callable[[], None]:
    """Returns a function that sets the global generators back to where they are now."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def rewind() -> None:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)

    return rewind


def seed_torch(seed: int) -> None:
    """Is torch.manual_seed, but leaves no seed waiting for a GPU that is not yet in use."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextlib.contextmanager
def preserved_generators() -> Iterator[None]:
    """Puts back the global generators of torch, numpy and `random`, and of the GPUs in use."""
    rewind = bookmark(torch.device("cpu"))
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        rewind()
