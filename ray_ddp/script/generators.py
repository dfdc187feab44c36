"""The random generators that a script draws from, as one state."""

import array
import functools
import random
import zlib
from collections.abc import Mapping

import numpy as np
import torch

from ray_ddp.callback import StateDict
from ray_ddp.engine.tracking.nodes import Draws
from ray_ddp.utils.device import generator_of

SEEDS = 1 << 32  # that numpy takes, and that torch tells apart on the CPU


class Generators:
    """Those of torch, numpy and `random`, and any of the script's `own`, by their names."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.own: Mapping[str, Draws] = {}

    def state_dict(self) -> StateDict:
        on_gpu, (version, words, gauss) = generator_of(self._device), random.getstate()
        return {
            "torch": torch.get_rng_state(),
            "gpu": on_gpu and on_gpu.get_state(),
            "numpy": np.random.get_state(),
            "python": (version, np.frombuffer(array.array("q", words), np.int64), gauss),
            "own": {name: each.take() for name, each in self.own.items()},
        }

    def load_state_dict(self, state: StateDict) -> None:
        torch.set_rng_state(state["torch"])
        if (on_gpu := generator_of(self._device)) and state["gpu"] is not None:
            on_gpu.set_state(state["gpu"])
        np.random.set_state(state["numpy"])
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        for name in state["own"].keys() & self.own.keys():
            self.own[name].put(state["own"][name])

    def digest(self) -> int:
        """Returns a number that differs if the states do."""
        on_gpu, own = generator_of(self._device), [each.take() for each in self.own.values()]
        states = torch.get_rng_state(), on_gpu and on_gpu.get_state(), np.random.get_state(), *own
        return functools.reduce(_digest, states, hash(random.getstate()[1]) & 0xFFFFFFFF)


def seed_script(seed: int) -> None:
    """Seeds as a script's first lines would."""
    torch.manual_seed(seed)
    np.random.seed(seed % SEEDS)
    random.seed(seed)


def _digest(digest: int, value: object) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return zlib.crc32(value.numpy() if isinstance(value, torch.Tensor) else value, digest)  # type: ignore[arg-type]
    if isinstance(value, dict) or (isinstance(value, tuple) and len(value) < 8):
        for each in value.values() if isinstance(value, dict) else value:
            digest = _digest(digest, each)
        return digest
    return zlib.crc32(repr(value).encode(), digest)
