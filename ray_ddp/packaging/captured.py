"""Tells which values that a recipe captures are samples, and stands in for what is left out."""

import dis
import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from types import FunctionType, ModuleType
from typing import NoReturn

import numpy as np
import torch

from ray_ddp.callback import Callback
from ray_ddp.errors import InputError
from ray_ddp.packaging.digests import codes_in

MAX_CONSTANT = 4  # numbers or items, as in a mean for each channel
MAX_NAME, MAX_TEXT = 40, 2000  # characters of a class's name, and of a prompt or a docstring
MAX_WORDS = 3  # of a class's name
MANY_ROWS = 100  # from which a value is taken for samples, whatever function captures it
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
        """Tells whether a value that `may_be_samples` is, or looks like, some of them."""
        is_held = id(value) in self._held
        if isinstance(value, torch.nn.Parameter):
            return False
        if isinstance(value, torch.Tensor | np.ndarray):
            if value.ndim > 1:
                fewest = min(self._rows.get(value.shape[1:], MANY_ROWS), MANY_ROWS)
                return len(value) >= max(fewest, MAX_CONSTANT + 1)
            if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
                return is_held or (len(value) >= MANY_ROWS and _are_rows(value))
            is_whole, is_long = (
                "int" in str(value.dtype),
                len(value) >= min(self._rows.values(), default=np.inf),
            )
            return is_held + is_whole + is_long >= 2  # labels, and not a mean for each feature
        if isinstance(value, dict):
            return (is_held or len(value) >= MANY_ROWS) and _are_rows(value.values())
        if isinstance(value, list | tuple | set | frozenset):
            if is_held:
                return not all(map(_is_name, value))
            return len(value) >= MANY_ROWS and _are_rows(value)
        return is_held or _is_table(value)


def _are_rows(items: Iterable[object]) -> bool:
    """Tells whether most are sentences or records. A vocabulary has names and numbers."""
    kinds = list, tuple, dict, np.ndarray, torch.Tensor
    rows = [not _is_name(each) if isinstance(each, str) else type(each) in kinds for each in items]
    return 2 * sum(rows) > len(rows)


def _is_name(value: object) -> bool:
    return isinstance(value, str) and len(value) <= MAX_NAME and len(value.split()) <= MAX_WORDS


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
    __hash__ = _refuse


def variables_read(function: FunctionType) -> Iterator[tuple[str, bool]]:
    """Yields each use of a variable from outside a function, and if it takes only the `shape`."""
    for code in codes_in(function.__code__):
        for step, following in itertools.pairwise(dis.get_instructions(code)):
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                yield step.argval, (following.opname, following.argval) == ("LOAD_ATTR", "shape")


def shape_of(value: object) -> list[int]:
    return list(getattr(value, "shape", [len(value) if isinstance(value, Sized) else 0]))


def data_left_out(*_args: object) -> NoReturn:
    """Stands in for a function that captured samples."""
    raise InputError(DATA_LEFT_OUT)


class CallbacksLeftOut(Callback):
    """Stands in for callbacks that captured samples."""

    def on_start(self, run: object) -> None:
        data_left_out()
