"""Tells which values that a recipe captures are samples, and stands in for what is left out."""

import math
from collections.abc import Iterable, Sized
from types import ModuleType
from typing import NoReturn

import numpy as np
import torch

from ray_ddp.errors import InputError
from ray_ddp.hooks import Callback

MAX_CONSTANT = 4  # numbers or items, as in a mean for each channel
MAX_NAME, MAX_TEXT = 40, 2000  # characters of a class's name, and of a prompt or a docstring
MAX_ATTRIBUTES = 100  # a larger dict is no object's or module's
PASS_THE_RECIPE = "Pass the run's recipe as --recipe, or as recipe= in Python."
DATA_LEFT_OUT = (
    f"this run's recipe held its data in memory, which no run folder keeps. {PASS_THE_RECIPE}"
)


def may_be_samples(value: object) -> bool:
    """Tells whether a value that `data` captures is more than a constant."""
    if _is_table(value):
        return True
    if isinstance(value, torch.Tensor | np.ndarray):
        return math.prod(value.shape) > MAX_CONSTANT
    if isinstance(value, str | bytes):
        return len(value) > MAX_TEXT
    if isinstance(value, dict):
        is_namespace = all(map(_is_identifier, value)) and len(value) <= MAX_ATTRIBUTES
        return len(value) > MAX_CONSTANT and not is_namespace
    if isinstance(value, tuple):  # pickle and code are full of tuples of names and of mixed ones
        is_alike = len(set(map(type, value))) == 1 and not all(map(_is_identifier, value))
        return len(value) > MAX_CONSTANT and is_alike
    if isinstance(value, list | set | frozenset) and len(value) > MAX_CONSTANT:
        return not all(callable(each) or isinstance(each, ModuleType) for each in value)
    return False


class Samples:
    """What `data` captures, by which samples are told from the constants that a model needs."""

    def __init__(self, held: Iterable[object]) -> None:
        self._held = {id(each): each for each in held}
        self._rows: dict[tuple[int, ...], int] = {}  # a row's shape -> the fewest rows of any array
        for shape in (tuple(shape_of(each)) for each in self._held.values()):
            if len(shape) > 1:
                self._rows[shape[1:]] = min(shape[0], self._rows.get(shape[1:], shape[0]))

    def include(self, value: object) -> bool:
        """Tells whether a value that `may_be_samples` is, or is a copy of, some of them."""
        is_held = id(value) in self._held
        if isinstance(value, torch.nn.Parameter | dict):
            return False
        if isinstance(value, torch.Tensor | np.ndarray):
            if value.ndim > 1:
                return len(value) >= max(self._rows.get(value.shape[1:], np.inf), MAX_CONSTANT + 1)
            is_whole, is_long = (
                "int" in str(value.dtype),
                len(value) >= min(self._rows.values(), default=np.inf),
            )
            return is_held + is_whole + is_long >= 2  # labels, and not a mean for each feature
        if isinstance(value, list | tuple | set | frozenset):
            return is_held and not all(isinstance(v, str) and len(v) <= MAX_NAME for v in value)
        return is_held or _is_table(value)


def _is_table(value: object) -> bool:
    library = type(value).__module__.partition(".")[0]
    if library == "pandas":
        return hasattr(type(value), "iloc")
    return library in ("pyarrow", "polars", "scipy") and hasattr(value, "shape")


def _is_identifier(value: object) -> bool:
    return isinstance(value, str) and value.lstrip(".").isalnum() | value.isidentifier()


class LeftOut:
    """Stands in for a value that the run folder does not hold. It knows only that value's shape."""

    def __init__(self, message: str, shape: Iterable[int]) -> None:
        self._message, self.shape = message, torch.Size(shape)
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def size(self, axis: int | None = None) -> torch.Size | int:
        return self.shape if axis is None else self.shape[axis]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else InputError(self._message)

    def _refuse(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise InputError(self._message)

    __call__ = __getitem__ = __iter__ = __contains__ = __eq__ = __array__ = _refuse
    __str__ = __format__ = __fspath__ = __add__ = __radd__ = __float__ = __int__ = _refuse
    __hash__ = object.__hash__


def shape_of(value: object) -> list[int]:
    return list(getattr(value, "shape", [len(value) if isinstance(value, Sized) else 0]))


def data_left_out(*_args: object) -> NoReturn:
    """Stands in for a function that captured samples."""
    raise InputError(DATA_LEFT_OUT)


class CallbacksLeftOut(Callback):
    """Stands in for callbacks that captured samples."""

    def on_start(self, run: object) -> None:
        data_left_out()
