"""Data sets held as arrays, which are indexed and transformed a batch at a time."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Dataset

from ray_ddp.errors import InputError

COPY_BYTES = 64 << 20


class ArrayDataset(Dataset):
    """Inputs and targets as numpy arrays, memory maps or tensors. Images are N x C x H x W.

    `transform` takes a whole batch of inputs and draws from torch's global generator.
    `rows` picks the set's samples out of larger arrays without copying them.
    """

    def __init__(
        self,
        inputs: ArrayLike | Tensor,
        targets: ArrayLike | Tensor,
        transform: Callable[[Tensor], Tensor] | None = None,
        classes: Sequence[str] = (),
        rows: ArrayLike | Tensor | None = None,
    ) -> None:
        self.inputs, self.targets = np.asanyarray(inputs), np.asarray(targets)
        if len(self.inputs) != len(self.targets):
            raise InputError(f"{len(self.inputs)} inputs have {len(self.targets)} targets.")
        if self.targets.dtype.kind in "iu":
            self.targets = self.targets.astype(np.int64)
        self.transform = transform
        self.classes = tuple(str(name) for name in classes)
        self.rows = np.arange(len(self.targets)) if rows is None else np.asarray(rows, np.int64)
        self.skipped: Mapping[str, str] = {}  # files left out, with the reason
        self._resident: tuple[Tensor, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.batch(np.array([index]))
        return inputs[0], targets[0]

    @property
    def nbytes(self) -> int:
        return len(self) * self.inputs[:1].nbytes

    def raw(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = self.rows[indices]
        return self.inputs.view(np.ndarray)[rows], self.targets[rows]

    def chunks(self, stride: int = 1) -> list[np.ndarray]:
        """Every `stride`th index, in parts small enough to copy."""
        parts = 1 + self.nbytes // stride // COPY_BYTES
        return np.array_split(np.arange(0, len(self), stride), parts)

    def batch(
        self, indices: np.ndarray, device: torch.device | None = None
    ) -> tuple[Tensor, Tensor]:
        if self._resident:
            at = _send(torch.from_numpy(indices), self._resident[0].device)
            inputs, targets = self._resident[0][at], self._resident[1][at]
        else:
            inputs, targets = (_send(torch.from_numpy(part), device) for part in self.raw(indices))
        return (self.transform(inputs) if self.transform else inputs), targets

    def resident_on(self, device: torch.device) -> "ArrayDataset":
        """A copy whose samples live on the device."""
        dtype = torch.from_numpy(self.raw(np.arange(1))[0]).dtype
        inputs = torch.empty((len(self), *self.inputs.shape[1:]), dtype=dtype, device=device)
        for part in filter(len, self.chunks()):
            inputs[part[0] : part[-1] + 1] = torch.from_numpy(self.raw(part)[0])
        moved = copy.copy(self)
        moved._resident = inputs, torch.from_numpy(self.targets[self.rows]).to(device)
        return moved

    def __getstate__(self) -> dict[str, Any]:
        """A whole-file memory map travels to loader processes as its path, not as a copy."""
        state, array = dict(self.__dict__), self.inputs
        whole = not isinstance(array.base, np.ndarray) and array.flags.c_contiguous
        if isinstance(array, np.memmap) and whole:
            state["inputs"] = (array.filename, array.dtype, "r", array.offset, array.shape)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["inputs"], tuple):
            self.inputs = np.memmap(*state["inputs"])


def is_batched(dataset: object) -> TypeGuard[ArrayDataset]:
    """Is false for a subclass with its own __getitem__, which `batch` would bypass."""
    return getattr(type(dataset), "__getitem__", None) is ArrayDataset.__getitem__


def _send(tensor: Tensor, device: torch.device | None) -> Tensor:
    if device is None or device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
