"""Reads and sets what the user's running functions hold: variables, and `enumerate`'s count."""

import ctypes
import gc
import inspect
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType, GeneratorType

from ray_ddp.errors import PACKAGE
from ray_ddp.script.bytecode import flow_of, globals_of
from ray_ddp.utils.reachable import is_users_file

OURS, OUTERMOST = f"{PACKAGE}{os.sep}", str(PACKAGE / "script" / "session.py")
HARMLESS = (enumerate, map, filter)  # around a loop's iterator
WRAPPERS = {*HARMLESS, zip, *(each for each in vars(itertools).values() if isinstance(each, type))}


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yields the script's frames and those of the libraries that it has called, innermost first."""
    frame = frame or sys._getframe()
    while frame and frame.f_code.co_filename != OUTERMOST:
        if not frame.f_code.co_filename.startswith(OURS):
            yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def users_frames(package: str, frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yields those of the user's own files, and of the `package` that has started the run."""
    return (
        f for f in stack(frame) if is_users_file(f.f_code.co_filename) or package_of(f) == package
    )


def line_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def live_variables(frames: Sequence[FrameType]) -> dict[str, object]:
    """Returns the variables that those frames may yet read, each under its function's name."""
    found: dict[str, object] = {}
    for frame in reversed(frames):
        code, held = frame.f_code, frame.f_globals
        live = flow_of(code).live(frame.f_lasti)
        shared = globals_of(code) if _is_function(frame) else live
        found |= {_module(frame) + name: held[name] for name in sorted(shared & held.keys())}
        if _is_function(frame):
            own = frame.f_locals
            found |= {f"{code.co_qualname}.{name}": own[name] for name in sorted(live & {*own})}
            _release(own)
    return {name: value for name, value in found.items() if not name.endswith("__")}


def assign(frames: Sequence[FrameType], values: Mapping[str, object]) -> None:
    """Sets those of the variables that belong to the frames."""
    for frame in frames:
        frame.f_globals.update(_within(_module(frame), values))
        if _is_function(frame) and (new := _within(f"{frame.f_code.co_qualname}.", values)):
            own = frame.f_locals
            own.update(new)
            if isinstance(own, dict):  # before Python 3.13 it is a copy
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
            _release(own)


def consumers() -> list[FrameType]:
    """Returns the running generators from the caller outwards, then the frame that they serve."""
    frames, frame = [], sys._getframe().f_back
    while frame:
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_generator or not frame.f_code.co_filename.startswith(OURS):
            frames.append(frame)
            if not is_generator:
                break
        frame = frame.f_back
    return frames


def wrappers_of(generators: Sequence[FrameType]) -> list[Iterator[object]]:
    """Returns the built-in iterators that draw from those generators, the nearest first."""

    def distance(value: object, depth: int = 0) -> tuple[int, int] | None:
        if isinstance(value, GeneratorType):
            frame = value.gi_frame
            return (generators.index(frame), depth) if frame in generators else None
        if depth > 4 or not (type(value) is tuple or type(value) in WRAPPERS):
            return None
        return next(filter(None, (distance(e, depth + 1) for e in gc.get_referents(value))), None)

    found = [(distance(each), each) for each in gc.get_objects() if type(each) in WRAPPERS]
    return [each for _, each in sorted((p for p in found if p[0]), key=lambda p: p[0] or ())]


def count_of(counter: Iterator[object]) -> int:
    """Returns the number that an `enumerate` gives next."""
    return _index_in(counter).value


def set_count(counter: Iterator[object], count: int) -> None:
    _index_in(counter).value = count


def _index_in(counter: Iterator[object]) -> ctypes.c_ssize_t:
    """Python offers no way to set it, and the loop has the object where no name reaches it."""
    index = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    assert type(counter) is enumerate and index.value == counter.__reduce__()[1][1]
    return index


def _is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _module(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__", "__main__")
    return "" if name == "__main__" else f"{name}:"


def _within(scope: str, values: Mapping[str, object]) -> dict[str, object]:
    own = (
        (key.removeprefix(scope), value) for key, value in values.items() if key.startswith(scope)
    )
    return {name: value for name, value in own if name.isidentifier()}


def _release(variables: object) -> None:
    if isinstance(variables, dict):  # or the frame's copy would keep a step's tensors alive
        variables.clear()
