"""The .pt files: streamed, and loadable with torch.load(weights_only=True) as it is."""

import copy
import hashlib
import io
import pickle
import re
import shutil
import tempfile
import weakref
import zipfile
from typing import IO, Any, TypedDict, TypeVar, cast

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ray_ddp.checkpoint.numpy_values import with_numpy, without_numpy
from ray_ddp.errors import InputError

State = TypeVar("State")
# What pickle needs for the numpy values that older files hold as they are.
NUMPY_PARTS: list[Any] = [
    np.ndarray,
    np.dtype,
    np.float64(0).__reduce__()[0],
    np.zeros(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDU"},
]


class FileRecord(TypedDict):
    bytes: int
    sha256: str


class _Sink:
    """Measures what passes through it. It holds an OSError back, since torch would disguise it."""

    def __init__(self, file: IO[bytes] | None, hashes: bool = True) -> None:
        self._file, self._hashes = file, hashes
        self.size, self.digest = 0, hashlib.sha256()
        self._error: OSError | None = None

    def take(self, state: object) -> None:
        if isinstance(state, Spooled):
            state.file.seek(0)
            shutil.copyfileobj(state.file, self, 1 << 20)
        else:
            torch.save(without_numpy(state), cast(IO[bytes], self))
        if self._error:
            raise self._error

    def write(self, piece: bytes, /) -> int:
        if self._error is None:
            self.size += len(piece)
            if self._hashes:
                self.digest.update(piece)
            try:
                if self._file:
                    self._file.write(piece)
            except OSError as error:
                self._error = error
        return len(piece)

    def flush(self) -> None:
        pass


class Spooled:
    """A state as it is now, in a temporary file. Raises OSError if there is no room."""

    def __init__(self, state: object) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        _Sink(self.file, hashes=False).take(state)
        self.file.flush()


def save(state: object, file: IO[bytes] | None) -> FileRecord:
    """Writes the state without a copy of its tensors. Without a file it only measures."""
    sink = _Sink(file)
    sink.take(state)
    return {"bytes": sink.size, "sha256": sink.digest.hexdigest()}


def tensors_in(state: object) -> list[torch.Tensor]:
    """Returns each only once."""
    leaves = tree_leaves(state)
    return list({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())


def copy_to_cpu(state: State) -> State:
    """Copies all that training could change. A tensor that appears twice stays one tensor."""
    copies = {id(each): each.detach().to("cpu", copy=True) for each in tensors_in(state)}
    return copy.deepcopy(state, copies)


def detached(state: State) -> State:
    """Is `copy_to_cpu`, but its tensors are the state's own, and change with them."""
    return copy.deepcopy(state, {id(each): each.detach() for each in tensors_in(state)})


def load(file: IO[bytes], mapped: bool = False) -> Any:
    """Loads tensors and plain Python and numpy values, and closes the file. Refuses all else.

    With `mapped` the tensors are read from the file as they are used.
    """
    added = [part for part in NUMPY_PARTS if part not in torch.serialization.get_safe_globals()]
    with file, torch.serialization.safe_globals(added):
        source = f"/proc/self/fd/{file.fileno()}" if mapped else file
        return with_numpy(torch.load(source, map_location="cpu", weights_only=True, mmap=mapped))


def is_intact(file: IO[bytes]) -> bool:
    """Checks a .pt or .zip file against the checksums that it holds, and closes it."""
    try:
        with file, zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except Exception:  # zipfile raises a dozen kinds for a damaged header
        return False


def check_loadable(name: str, state: object) -> None:
    """Raises InputError if this part's state could be saved but not loaded again."""
    plain = without_numpy({name: state})
    # Plain tensors always load, and may be large.
    tensors = (
        leaf for leaf in tree_leaves(plain) if type(leaf) in (torch.Tensor, torch.nn.Parameter)
    )
    buffer = io.BytesIO()
    try:
        torch.save(copy.deepcopy(plain, dict.fromkeys(map(id, tensors))), buffer)
        buffer.seek(0)
        torch.load(buffer, map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        held = f"a {found[1]}" if found else f"an object ({error})"
        raise InputError(
            f"the state of {name} holds {held}, which a checkpoint cannot. Keep it to "
            "tensors, arrays, numbers and text, in plain lists and dicts."
        ) from None
