"""Randomness is derived from a position in the run, so a checkpoint carries none of it."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from ray_ddp.utils.device import accelerator, generator_of
from ray_ddp.utils.reachable import Generator


def derive(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_all(*parts: int | str, device: torch.device | None = None) -> None:
    """Seeds torch, numpy and `random`. torch.manual_seed would cost a quarter of a small step."""
    seed = derive(*parts)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 31)  # other bits than torch takes: both are the same Mersenne Twister
    random.seed(seed)
    if own := generator_of(device):
        own.manual_seed(seed)


def seed_cpu_torch(*parts: int | str) -> None:
    """Is the part of `seed_all` that seeds torch on the CPU."""
    torch.default_generator.manual_seed(derive(*parts))


def watch_draws(*parts: int | str) -> Callable[[], bool]:
    """Is `seed_all`. Call the result, once, to learn if numpy or `random` has been used since.

    Code that reads their state and leaves it as it was is not noticed.
    """

    def were_used() -> bool:
        following = np.random.random(), random.random()
        seed_all(*parts)
        return following != (np.random.random(), random.random())

    seed_all(*parts)
    return were_used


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
    on_gpu = [(own, own.get_state()) for own in filter(None, [generator_of(device)])]

    def rewind() -> None:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
        for own, state in on_gpu:
            own.set_state(state)

    return rewind


def seed_torch(seed: int) -> None:
    """Is torch.manual_seed, but leaves no seed waiting for a GPU that is not yet in use."""
    for generator in (torch.default_generator, *accelerator().generators()):
        generator.manual_seed(seed)


@contextlib.contextmanager
def preserved_generators() -> Iterator[None]:
    """Puts back the global generators of torch, numpy and `random`, and of the GPUs in use."""
    rewind = bookmark(torch.device("cpu"))
    on_gpus = [(own, own.get_state()) for own in accelerator().generators()]
    try:
        yield
    finally:
        rewind()
        for own, state in on_gpus:
            own.set_state(state)
