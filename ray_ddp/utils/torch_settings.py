"""torch's process-wide settings, so that a new process computes as its parent does."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ray_ddp.utils import onednn


class _Setting(NamedTuple):
    get: Callable[[], object]
    set: Callable[[Any], object]


def _flag(path: str) -> _Setting:
    *modules, name = path.split(".")
    owner = functools.reduce(getattr, modules, torch.backends)
    return _Setting(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


# The older TF32 switches come first, since setting one also sets the newer `fp32_precision` flags.
_FLAGS = (
    "cudnn.allow_tf32",
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "mkldnn.enabled",
    "mkldnn.deterministic",
)
_SETTINGS = {
    "default dtype": _Setting(
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "deterministic mode": _Setting(  # 0: off, 1: warn, 2: raise
        torch.get_deterministic_debug_mode,
        lambda mode: torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
    ),
    "anomaly detection": _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "matmul precision": _Setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    ),
    "oneDNN products": _Setting(onednn.is_enabled, onednn.set_enabled),
    **{path: _flag(path) for path in _FLAGS},
}


def get_torch_settings() -> dict[str, object]:
    """Returns the settings as plain values, which can be unpickled without torch."""
    return {name: _read(setting) for name, setting in _SETTINGS.items()}


def set_torch_settings(values: Mapping[str, object]) -> None:
    """Takes on what `get_torch_settings` returned. A setting that already agrees is not touched."""
    for name, value in values.items():
        if value is not None and _read(_SETTINGS[name]) != value:
            _SETTINGS[name].set(value)


def _read(setting: _Setting) -> object:
    try:
        return setting.get()
    except RuntimeError:  # an older TF32 switch cannot be read once a newer flag contradicts it
        return None
