"""Randomness is derived from a position in the run, so a checkpoint carries none of it."""

import hashlib
import random

import numpy as np
import torch


def derive(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_all(*parts: int | str, device: torch.device | None = None) -> None:
    """Seed torch, numpy and `random`. torch.manual_seed would cost a quarter of a small step."""
    seed = derive(*parts)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 31)  # other bits than torch takes: both are the same Mersenne Twister
    random.seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
