"""Distributed PyTorch training on Ray. Names load on first use, so --help needs no torch."""

import random
from importlib import import_module
from typing import TYPE_CHECKING

from ray_ddp.utils.logs import set_up_logging
from ray_ddp.version import VERSION

if TYPE_CHECKING:
    from ray_ddp.callback import Callback
    from ray_ddp.cli.start import start
    from ray_ddp.data.arrays import ArrayDataset
    from ray_ddp.data.images.sets import read_images
    from ray_ddp.data.mixture import mix
    from ray_ddp.data.shards.sets import read_shards, read_tokens
    from ray_ddp.data.standard import read_cifar10, read_digits, read_mnist
    from ray_ddp.data.transforms import Compose, Normalize, RandomCrop, RandomHorizontalFlip
    from ray_ddp.engine.per_sample import per_sample
    from ray_ddp.errors import (
        Diverged,
        InputError,
        RayDDPError,
        RunStopped,
        StorageError,
        TrainingError,
    )
    from ray_ddp.inference.saved import load_model, load_run
    from ray_ddp.launch.fit import Result, fit
    from ray_ddp.launch.ray.local import local_cluster
    from ray_ddp.loop.run import Run
    from ray_ddp.recipe import DataInfo, Recipe
    from ray_ddp.script.run import ScriptRun
    from ray_ddp.sweeps.driver import run_sweep
    from ray_ddp.sweeps.result import SweepResult, Trial

__version__ = VERSION
__all__ = [
    "ArrayDataset",
    "Callback",
    "Compose",
    "DataInfo",
    "Diverged",
    "InputError",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RayDDPError",
    "Recipe",
    "Result",
    "Run",
    "RunStopped",
    "ScriptRun",
    "StorageError",
    "SweepResult",
    "TrainingError",
    "Trial",
    "fit",
    "load_model",
    "load_run",
    "local_cluster",
    "mix",
    "per_sample",
    "read_cifar10",
    "read_digits",
    "read_images",
    "read_mnist",
    "read_shards",
    "read_tokens",
    "run_sweep",
    "start",
]

_MODULES = {
    "recipe": ("Recipe", "DataInfo"),
    "errors": (
        "RayDDPError",
        "InputError",
        "TrainingError",
        "Diverged",
        "StorageError",
        "RunStopped",
    ),
    "callback": ("Callback",),
    "loop.run": ("Run",),
    "cli.start": ("start",),
    "script.run": ("ScriptRun",),
    "engine.per_sample": ("per_sample",),
    "launch.fit": ("fit", "Result"),
    "launch.ray.local": ("local_cluster",),
    "sweeps.driver": ("run_sweep",),
    "sweeps.result": ("SweepResult", "Trial"),
    "inference.saved": ("load_model", "load_run"),
    "data.mixture": ("mix",),
    "data.arrays": ("ArrayDataset",),
    "data.transforms": ("Compose", "Normalize", "RandomCrop", "RandomHorizontalFlip"),
    "data.standard": ("read_digits", "read_mnist", "read_cifar10"),
    "data.images.sets": ("read_images",),
    "data.shards.sets": ("read_shards", "read_tokens"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'ray_ddp' has no attribute {name!r}")
        state = random.getstate()  # importing rich draws from the caller's generator
        try:
            return getattr(import_module(f"ray_ddp.{_HOMES[name]}"), name)
        finally:
            random.setstate(state)


def __dir__() -> list[str]:
    return __all__


set_up_logging()
