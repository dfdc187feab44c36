"""The .pt files: streamed, and loadable with torch.load(weights_only=True) as it is."""

import copy
import hashlib
import io
import pickle
import re
import zipfile
from typing import IO, Any, TypedDict, cast

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ray_ddp.checkpoint.numpy_values import with_numpy, without_numpy
from ray_ddp.errors import InputError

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


class _Recorder:
    """Measures what passes through it. It holds an OSError back, since torch would disguise it."""

    def __init__(self, file: IO[bytes] | None) -> None:
        self._file = file
        self.size, self.digest = 0, hashlib.sha256()
        self.error: OSError | None = None

    def write(self, piece: bytes) -> int:
        if self.error is None:
            self.size += len(piece)
            self.digest.update(piece)
            try:
                if self._file:
                    self._file.write(piece)
            except OSError as error:
                self.error = error
        return len(piece)

    def flush(self) -> None:
        pass


def save(state: object, file: IO[bytes] | None) -> FileRecord:
    """Writes the state without a copy of its tensors. Without a file it only measures."""
    recorder = _Recorder(file)
    torch.save(without_numpy(state), cast(IO[bytes], recorder))
    if recorder.error:
        raise recorder.error
    return {"bytes": recorder.size, "sha256": recorder.digest.hexdigest()}


def load(file: IO[bytes]) -> Any:
    """Loads tensors and plain Python and numpy values, and closes the file. Refuses all else."""
    added = [part for part in NUMPY_PARTS if part not in torch.serialization.get_safe_globals()]
    with file, torch.serialization.safe_globals(added):
        return with_numpy(torch.load(file, map_location="cpu", weights_only=True))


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
