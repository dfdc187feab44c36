"""Data sets held as arrays, which are indexed and transformed a batch at a time."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Dataset

from ray_ddp.data.cpu_fallback import helped
from ray_ddp.data.transfer import to_device, with_host_copy
from ray_ddp.data.transforms import as_signed, is_built_in, typed_like
from ray_ddp.errors import InputError
from ray_ddp.utils.device import send

COPY_BYTES = 64 << 20
ARRAYS = ("inputs", "targets")


class ArrayDataset(Dataset):
    """Inputs and targets as numpy arrays, memory maps or tensors. Images are N x C x H x W.

    `transform` takes a whole batch of inputs and draws from torch's global generator.
    `rows` picks the set's samples out of larger arrays without copying them.
    Whole-number targets of any type come out as int64.
    """

    is_test = False  # as a recipe's second set, it is then scored but never picks the best weights

    def __init__(
        self,
        inputs: ArrayLike | Tensor,
        targets: ArrayLike | Tensor,
        transform: Callable[[Tensor], Tensor] | None = None,
        classes: Sequence[str] = (),
        rows: ArrayLike | Tensor | None = None,
    ) -> None:
        self.inputs, self.targets = np.asanyarray(inputs), np.asanyarray(targets)
        if len(self.inputs) != len(self.targets):
            raise InputError(f"{len(self.inputs)} inputs have {len(self.targets)} targets.")
        # Labels take no more room than `rows`. Masks are widened a batch at a time.
        if self.targets.ndim == 1 and not isinstance(self.targets, np.memmap):
            self.targets = _widened(self.targets)
        self.transform = transform
        self.classes = tuple(str(name) for name in classes)
        self.rows = np.arange(len(self.targets)) if rows is None else np.asarray(rows, np.int64)
        self.skipped: Mapping[str, str] = {}  # files left out, with the reason
        self.pixel_range: tuple[float, ...] = ()  # black and white in files of more than 8 bits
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
        return self.inputs_at(indices), self.targets_at(indices)

    def inputs_at(self, indices: np.ndarray) -> np.ndarray:
        return self.inputs.view(np.ndarray)[self.rows[indices]]

    def targets_at(self, indices: np.ndarray) -> np.ndarray:
        return _widened(self.targets.view(np.ndarray)[self.rows[indices]])

    def chunks(self, stride: int = 1) -> list[np.ndarray]:
        """Every `stride`th index, in parts small enough to copy."""
        parts = 1 + self.nbytes // stride // COPY_BYTES
        return np.array_split(np.arange(0, len(self), stride), parts)

    def batch(
        self, indices: np.ndarray, device: torch.device | None = None
    ) -> tuple[Tensor, Tensor]:
        if self._resident:
            at = send(torch.from_numpy(indices), self._resident[0].device)
            inputs, targets = (typed_like(as_signed(each)[at], each) for each in self._resident)
            targets = targets.long() if self.targets.dtype.kind in "iu" else targets
            if targets.ndim == 1 and targets.dtype is torch.int64:
                targets = with_host_copy(targets, torch.from_numpy(self.targets_at(indices)))
        else:
            parts = [torch.from_numpy(part) for part in self.raw(indices)]
            inputs, targets = to_device(parts, device) if device else parts
        return transformed(inputs, self.transform), targets

    def resident_on(self, device: torch.device) -> "ArrayDataset":
        """A copy whose samples live on the device."""

        def gathered(read: Callable[[np.ndarray], np.ndarray], narrow: bool = False) -> Tensor:
            first = torch.from_numpy(read(np.arange(1)))
            dtype = torch.uint8 if narrow else first.dtype
            whole = torch.empty((len(self), *first.shape[1:]), dtype=dtype, device=device)
            parts = 1 + len(self) * first.nbytes // COPY_BYTES
            for part in filter(len, np.array_split(np.arange(len(self)), parts)):
                whole[part[0] : part[-1] + 1] = torch.from_numpy(read(part))
            return whole

        moved = copy.copy(self)
        narrow = self.targets.dtype == np.uint8
        moved._resident = gathered(self.inputs_at), gathered(self.targets_at, narrow)
        return moved

    def __getstate__(self) -> dict[str, Any]:
        """A whole-file memory map travels to loader processes as its path, not as a copy."""
        state = dict(self.__dict__)
        for name in ARRAYS:
            array = state[name]
            mapped = isinstance(array, np.memmap) and array.filename
            if mapped and not isinstance(array.base, np.ndarray) and array.flags.c_contiguous:
                state[name] = (array.filename, array.dtype, "r", array.offset, array.shape)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for name in ARRAYS:
            if isinstance(state[name], tuple):
                setattr(self, name, np.memmap(*state[name]))


def is_batched(dataset: object) -> TypeGuard[ArrayDataset]:
    """Is false for a subclass with its own __getitem__, which `batch` would bypass."""
    return getattr(type(dataset), "__getitem__", None) is ArrayDataset.__getitem__


def transformed(inputs: Tensor, transform: Callable[[Tensor], Tensor] | None) -> Tensor:
    """On a GPU, the user's own transform may still use CPU tensors or numpy."""
    if transform is None:
        return inputs
    if inputs.is_cpu or is_built_in(transform):
        return transform(inputs)
    return to_device(helped(transform, inputs), inputs.device)


def _widened(targets: np.ndarray) -> np.ndarray:
    return targets.astype(np.int64) if targets.dtype.kind in "iu" else targets
