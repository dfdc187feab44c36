"""Reads an ArrayDataset ahead of the steps: onto a GPU, or on CPUs many small batches at once."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ray_ddp.data.arrays import ArrayDataset
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.transfer import to_device
from ray_ddp.data.transforms import Compose, Normalize
from ray_ddp.utils.device import accelerator, is_gpu

READERS = ("batch", "raw", "inputs_at", "targets_at")
AHEAD = 2  # micro-batches, for each thread
MAX_STRETCH, STRETCH_BYTES = 32, 128 << 10  # micro-batches, and their bytes before the transform


@dataclass
class Room:
    """The bytes of a GPU's memory that data sets may still take."""

    left: float = 0

    @classmethod
    def on(cls, device: torch.device, fraction: float) -> "Room":
        return cls(fraction * accelerator().free_memory(device) if is_gpu(device) else 0)

    def take(self, size: int) -> bool:
        fits = size <= self.left
        self.left -= size if fits else 0
        return fits


class ArrayFeed:
    """Yields (micro-batch, (inputs, targets)) on the device, before the set's transform.

    It notices new arrays, and changes to the rows and labels, but none within inputs or masks.
    """

    def __init__(
        self, dataset: ArrayDataset, device: torch.device, room: Room, threads: int
    ) -> None:
        self._dataset, self._device, self._threads = dataset, device, max(1, threads)
        self._arrays, self._rows = (dataset.inputs, dataset.targets), dataset.rows.copy()
        self._labels = dataset.targets_at(np.arange(len(dataset))) if _has_labels(dataset) else None
        self._resident: ArrayDataset | None = None
        is_narrow = dataset.targets.dtype == np.uint8  # masks, which are widened batch by batch
        targets = dataset.targets[:1] if is_narrow else dataset.targets_at(np.arange(1))
        if room.take(dataset.nbytes + len(dataset) * targets.nbytes):
            self._resident = dataset.resident_on(device)
            self._resident.transform = None

    def __call__(
        self, micros: Iterable[MicroBatch]
    ) -> Iterator[tuple[MicroBatch, tuple[Tensor, Tensor]]]:
        if (resident := self._resident) is None:
            copies = self._prefetched(iter(micros))
        else:
            copies = ((micro, resident.batch(micro.indices)) for micro in micros)
        for micro, pair in copies:
            if not self._is_unchanged(micro.indices):
                pair = to_device(
                    tuple(map(torch.from_numpy, self._dataset.raw(micro.indices))), self._device
                )
            yield micro, pair

    def _is_unchanged(self, indices: np.ndarray) -> bool:
        now = self._dataset
        if self._arrays[0] is not now.inputs or self._arrays[1] is not now.targets:
            return False
        if self._rows[indices].tobytes() != now.rows[indices].tobytes():
            return False
        labels = self._labels
        return labels is None or labels[indices].tobytes() == now.targets_at(indices).tobytes()

    def _prefetched(
        self, micros: Iterator[MicroBatch]
    ) -> Iterator[tuple[MicroBatch, tuple[Tensor, Tensor]]]:
        def read(micro: MicroBatch) -> tuple[MicroBatch, list[Tensor]]:
            parts = map(np.ascontiguousarray, self._dataset.raw(micro.indices))  # as if resident
            return micro, [accelerator().pinned(torch.from_numpy(part)) for part in parts]

        select = accelerator().select  # or else pinning on a new thread would start GPU 0
        with ThreadPoolExecutor(self._threads, "prefetch", select, (self._device,)) as pool:
            first = itertools.islice(micros, AHEAD * self._threads)
            waiting = collections.deque(pool.submit(read, micro) for micro in first)
            while waiting:
                micro, (inputs, targets) = waiting.popleft().result()
                waiting.extend(pool.submit(read, each) for each in itertools.islice(micros, 1))
                yield micro, to_device((inputs, targets), self._device)


def in_stretches(
    dataset: ArrayDataset, micros: Iterable[MicroBatch]
) -> Iterator[tuple[MicroBatch, tuple[Tensor, Tensor]]]:
    """Yields each micro-batch's samples, of a set that `is_elementwise`.

    For a small batch the calls take longer than the work, so it reads many with one.
    """
    waiting, sample_bytes = iter(micros), dataset.inputs[:1].nbytes + dataset.targets[:1].nbytes
    for first in waiting:
        more = min(MAX_STRETCH, STRETCH_BYTES // (len(first.indices) * sample_bytes or 1))
        stretch = [first, *itertools.islice(waiting, more)]
        whole = dataset.batch(np.concat([micro.indices for micro in stretch]))
        sizes = [len(micro.indices) for micro in stretch]
        # Copies, since kernels round by where their input lies, and a model may change it.
        inputs, targets = (torch.ops.aten.split_with_sizes_copy(each, sizes) for each in whole)
        yield from zip(stretch, zip(inputs, targets, strict=True), strict=True)


def is_elementwise(dataset: ArrayDataset) -> bool:
    """Tells whether a sample comes out the same in any batch, and in the usual layout."""
    transform = dataset.transform
    steps = transform.transforms if type(transform) is Compose else filter(None, [transform])
    is_plain = reads_plainly(dataset) and all(type(each) is Normalize for each in steps)
    return is_plain and dataset.inputs.flags.c_contiguous and dataset.targets.flags.c_contiguous


def is_read_only(dataset: ArrayDataset) -> bool:
    """Tells whether the arrays in which a feed would miss a change are files that cannot change."""
    large = [dataset.inputs] if _has_labels(dataset) else [dataset.inputs, dataset.targets]
    return all(isinstance(array, np.memmap) and array.mode == "r" for array in large)


def _has_labels(dataset: ArrayDataset) -> bool:
    return dataset.targets.ndim == 1


def reads_plainly(dataset: ArrayDataset) -> bool:
    """Is false for a subclass with its own way to read, which may draw or change with the step."""
    return all(getattr(type(dataset), name) is getattr(ArrayDataset, name) for name in READERS)
