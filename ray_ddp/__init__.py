"""Distributed PyTorch training on Ray. Names load on first use, so --help needs no torch."""

from importlib import import_module
from typing import Any

from ray_ddp.version import VERSION as __version__  # noqa: F401

_MODULES = {
    "recipe": ("Recipe", "DataInfo"),
    "errors": ("RayDDPError", "InputError", "TrainingError", "RunStopped"),
    "launch.fit": ("fit", "Result"),
    "launch.ray.local": ("local_cluster",),
    "inference.saved": ("load_model", "load_run"),
    "data.arrays": ("ArrayDataset",),
    "data.transforms": ("Compose", "Normalize", "RandomCrop", "RandomHorizontalFlip"),
    "data.standard": ("read_digits", "read_mnist", "read_cifar10"),
    "data.images.sets": ("read_images",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ray_ddp' has no attribute {name!r}")
    return getattr(import_module(f"ray_ddp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
