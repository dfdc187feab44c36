"""Turns micro-batches of indices into batches on the device."""

import contextlib
import functools
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import pickle
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from ray_ddp.data import nested
from ray_ddp.data.array_feed import ArrayFeed, Room, in_stretches, is_elementwise, reads_plainly
from ray_ddp.data.arrays import ArrayDataset, is_batched, transformed
from ray_ddp.data.retry import retried
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.seeding import seed_all, seed_cpu_torch, seed_generators, watch_draws
from ray_ddp.data.shards.dataset import ReadByBlocks, ShardedDataset, shards_in
from ray_ddp.data.shards.reader import Lease
from ray_ddp.data.shards.settings import ShardSettings, get_shard_settings, set_shard_settings
from ray_ddp.data.streams.materialized import pickled
from ray_ddp.data.transfer import to_device
from ray_ddp.data.vision import deferred
from ray_ddp.errors import InputError
from ray_ddp.monitor import Monitor, NullMonitor
from ray_ddp.recipe import Batch, Indexable, MapDataset
from ray_ddp.utils.device import CPU, accelerator, can_pin, is_gpu
from ray_ddp.utils.reachable import generators_of
from ray_ddp.utils.sigterm import handle_sigterm, hold_sigterm
from ray_ddp.utils.sockets import socket_folder
from ray_ddp.utils.torch_settings import get_torch_settings, set_torch_settings

LISTENER_PATH = "/pymp-12345678/listener-12345678"  # what multiprocessing adds to TMPDIR
LINGER_SECONDS = 180  # that a loader process lives on after a SIGTERM, unless its rank ends it
REQUEST_SECONDS = 120  # for the requests to S3 that stall before and after the time of retries

Collate: TypeAlias = Callable[[list[Any]], Batch]


class Loader:
    """Yields (micro-batch, batch), with the generators seeded for that forward pass.

    The batch is None if the collate function has dropped all of its samples. Given `room`, an
    ArrayDataset is copied to the GPU if it fits there, and else read ahead. Later changes to its
    inputs or masks are then missed. On CPUs it is read ahead if it `is_fixed`: no code changes it.
    """

    def __init__(
        self,
        dataset: MapDataset,
        sampler: Iterable[MicroBatch],
        seed: int,
        device: torch.device,
        collate: Collate | None = None,
        workers: int = 0,
        room: Room | None = None,
        retry_seconds: float = 0.0,
        is_fixed: bool = False,
        monitor: Monitor | None = None,
    ) -> None:
        self._monitor = monitor or NullMonitor()
        self._is_fixed = is_fixed and device == CPU
        self.sampler, self.seed, self.device = sampler, seed, device
        self._arrays: ArrayDataset | None = None
        self._feed: ArrayFeed | None = None
        if collate is None and is_batched(dataset):
            self._arrays = dataset
            if room and is_gpu(device) and reads_plainly(dataset):
                self._feed = ArrayFeed(dataset, device, room, workers)
            return
        pins = is_gpu(device) and workers > 0  # on a thread; else `to_device` does it
        if isinstance(dataset, ShardedDataset) and isinstance(sampler, Sequence):
            blocks = dataset.reader.schedule([micro.indices for micro in sampler])
            sampler = [m._replace(blocks=each) for m, each in zip(sampler, blocks, strict=True)]
        self._reader = SeededBatches(dataset, seed, collate, retry_seconds)
        is_remote = bool(monitor) and any(each.reader.is_remote for each in shards_in(dataset))
        self._read_seconds = retry_seconds + REQUEST_SECONDS * is_remote
        settings = get_torch_settings(), get_shard_settings()
        self._loader = DataLoader(
            self._reader,
            batch_size=None,
            sampler=sampler,
            collate_fn=_Pinnable if pins else _unchanged,
            num_workers=workers,
            persistent_workers=workers > 0,
            # Not fork: a child would inherit gloo's threads, CUDA and the sockets whose closing
            # tells the other processes that this one died.
            multiprocessing_context="spawn" if workers else None,
            worker_init_fn=functools.partial(_prepare_loader_process, *settings),
            pin_memory=pins,
            generator=torch.Generator(),
        )

    def __iter__(self) -> Iterator[tuple[MicroBatch, Batch]]:
        if self._arrays is not None and getattr(self.sampler, "uncollated", False):
            yield from ((micro, None) for micro in self.sampler)  # `whole` reads them at once
        elif self._arrays is not None and self._feed:
            for micro, (inputs, targets) in self._feed(self.sampler):
                seed_all(self.seed, "step", micro.step, micro.slot, device=self.device)
                yield micro, (transformed(inputs, self._arrays.transform), targets)
        elif self._arrays is not None and self._is_fixed and is_elementwise(self._arrays):
            for micro, pair in in_stretches(self._arrays, self.sampler):
                seed_all(self.seed, "step", micro.step, micro.slot)
                yield micro, pair
        elif self._arrays is not None:
            for micro in self.sampler:
                seed_all(self.seed, "step", micro.step, micro.slot, device=self.device)
                yield micro, self._arrays.batch(micro.indices, self.device)
        else:
            batches = self._batches()
            while True:
                with self._monitor.extend_timeout(self._read_seconds):  # retries are no standstill
                    if (item := next(batches, None)) is None:
                        return
                micro, batch = item
                seed_all(self.seed, "step", micro.step, micro.slot, device=self.device)
                yield micro, to_device(batch, self.device)

    def whole(self, parts: Sequence[tuple[MicroBatch, Batch]]) -> tuple[MicroBatch, Batch]:
        """Collates the uncollated micro-batches of all ranks, with the draws of an uncut step."""
        micros, contents = zip(*sorted(parts, key=lambda part: part[0].slot), strict=True)
        indices = np.concat([micro.indices for micro in micros])
        places = [micro.places for micro in micros if micro.places is not None]
        order = np.argsort(np.concat(places)) if places else np.arange(len(indices))
        micro = micros[0]._replace(
            indices=indices[order], places=None, blocks=None, uncollated=False
        )
        if self._arrays is not None:
            seed_all(self.seed, "step", micro.step, 0, device=self.device)
            return micro, self._arrays.batch(micro.indices, self.device)
        if None in contents:
            batch = self._reader[micro][1]
        else:
            samples = [sample for content in contents for sample in pickle.loads(content)]
            self._reader.seed_for_collating(micro)
            batch = self._reader.collated([samples[number] for number in order])
        seed_all(self.seed, "step", micro.step, 0, device=self.device)
        return micro, to_device(batch, self.device)

    def samples(self, micro: MicroBatch) -> list[Batch] | None:
        """Returns the samples for `collated`, or None for a set that gives ready batches."""
        found = None if self._arrays is not None else self._reader.samples(micro)
        return found if _are_samples(found, micro) else None

    def collated(self, indices: np.ndarray, samples: list[Batch] | None) -> Batch:
        """Returns a batch on the device, and seeds nothing for it."""
        if self._arrays is not None:
            return self._arrays.batch(indices, self.device)
        if samples is None:
            samples = self._reader.samples(MicroBatch(0, -1, 0, indices))
        return to_device(self._reader.collated(samples), self.device)

    def _batches(self) -> Iterator[tuple[MicroBatch, Batch]]:
        if not self._loader.num_workers:
            return iter(self._loader)
        multiprocessing.resource_tracker.ensure_running()  # whose start would unblock SIGTERM
        with hold_sigterm():
            return iter(self._loader)

    def close(self) -> None:
        """Ends the loader processes now, not when the garbage collector gets to them."""
        if self._arrays is None:
            self._reader.leases.clear()
        if self._arrays is None and self._loader._iterator is not None:
            self._loader._iterator._shutdown_workers()  # type: ignore[attr-defined]
            for process in self._loader._iterator._workers:  # type: ignore[attr-defined]
                process.kill()  # a stuck one outlives torch's SIGTERM


class SeededBatches(Dataset):
    """Reads a micro-batch from an ordinary Dataset, seeding each call from its position."""

    def __init__(
        self, dataset: MapDataset, seed: int, collate: Collate | None, retry_seconds: float
    ) -> None:
        self.dataset, self.seed, self.collate = dataset, seed, collate or default_collate
        self.retry_seconds = retry_seconds
        self._generators = generators_of(dataset, collate)
        while isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
            dataset = dataset.dataset  # type: ignore[assignment]
        self._reads_batches = getattr(dataset, "__getitems__", None) is not None
        self._draws_outside_torch = False  # until a sample is seen to
        self.leases: dict[int, Lease] = {}
        self._leased: list[int] | None = None

    def __getitem__(self, micro: MicroBatch) -> tuple[MicroBatch, Batch]:
        return retried(functools.partial(self._read, micro), self.retry_seconds)

    def samples(self, micro: MicroBatch) -> Batch:
        """Returns what the collate function is given."""
        indices = micro.indices.tolist()
        if self._reads_batches:
            self.seed_for_collating(micro)
            return self.dataset.__getitems__(indices)  # type: ignore[attr-defined]
        dataset: Indexable = self.dataset
        if isinstance(dataset, ReadByBlocks) and micro.blocks not in (None, self._leased):
            dataset.lease(micro.blocks or (), self.leases)
            self._leased = micro.blocks
        if isinstance(self.dataset, ShardedDataset) and micro.blocks is not None:
            stored, transform = self.dataset.stored, self.dataset.transform
            if transform is None:
                self.seed_for_collating(micro)
                return stored(indices)
            dataset = _Transformed(stored, indices, transform)
        return self._samples(dataset, indices, micro.epoch, _keys(micro))

    def seed_for_collating(self, micro: MicroBatch) -> None:
        """Leaves the generators as reading the samples does, if that draws nothing."""
        if self._reads_batches:
            self._seed("samples", micro.epoch, micro.step, int(micro.indices[0]))
        else:
            self._seed("sample", micro.epoch, _keys(micro)[-1])

    def _read(self, micro: MicroBatch) -> tuple[MicroBatch, Batch]:
        if micro.uncollated:  # None, where they cannot travel, has each rank read them all
            samples = self.samples(micro)
            with contextlib.suppress(InputError):
                return micro, pickled(samples) if _are_samples(samples, micro) else None
            return micro, None
        is_default = self.collate is default_collate and not self._reads_batches
        if is_default and (batched := deferred(self.dataset)):
            indices = micro.indices.tolist()
            return micro, batched[1](self._samples(batched[0], indices, micro.epoch, _keys(micro)))
        return self._placed(micro, self.samples(micro))

    def _placed(self, micro: MicroBatch, samples: list[Batch]) -> tuple[MicroBatch, Batch]:
        """Collates them, and leaves out the `places` of those that this drops."""
        batch = self.collated(samples)
        if micro.places is None or _has_rows(batch, len(micro.places)):
            return micro, batch
        kept = np.zeros(len(samples), bool)
        for number, sample in enumerate(samples):
            with contextlib.suppress(Exception):
                kept[number] = bool(nested.rows(self.collate([sample])))
        return micro._replace(places=micro.places[kept] if kept.any() else micro.places), batch

    def _samples(
        self, dataset: Indexable, indices: list[int], epoch: int, keys: list[int]
    ) -> list[Batch]:
        """Returns what seeding all generators for each sample gives, and leaves them as it would.

        numpy and `random` are slow to seed, so that is left out until a sample draws from them.
        """
        samples = []
        if len(indices) > 2 and not (self._draws_outside_torch or self._generators):
            were_used = watch_draws(self.seed, "sample", epoch, keys[0])
            for index, key in zip(indices[:-1], keys, strict=False):
                seed_cpu_torch(self.seed, "sample", epoch, key)
                samples.append(dataset[index])
            if were_used():
                self._draws_outside_torch, samples = True, []
        for index, key in zip(indices[len(samples) :], keys[len(samples) :], strict=True):
            self._seed("sample", epoch, key)
            samples.append(dataset[index])
        return samples

    def _seed(self, *position: int | str) -> None:
        seed_all(self.seed, *position)
        if self._generators:
            seed_generators(self._generators, self.seed, *position)

    def collated(self, samples: list[Any]) -> Batch:
        """Returns the batch, or None if the collate function has dropped every sample."""
        try:
            return self.collate(samples)
        except Exception as error:
            # A micro-batch can lose all its samples where a whole batch would not. The function
            # then fails just as it does on no samples.
            if self.collate is not default_collate and _failure(self.collate, []) == _place(error):
                return None
            raise

    def __reduce__(self) -> tuple[Callable[[bytes], "SeededBatches"], tuple[bytes]]:
        # cloudpickle, since recipes are full of lambdas and classes defined in notebooks.
        try:
            arguments = self.dataset, self.seed, self.collate, self.retry_seconds
            return _restore, (cloudpickle.dumps(arguments),)
        except TypeError as error:
            raise InputError(
                f"the data set cannot be sent to loader processes ({error}). Open files on first "
                "use in __getitem__, or drop --loader-workers."
            ) from None


class _Transformed:
    """A micro-batch of a sharded set, which is read at once and transformed on demand."""

    def __init__(
        self,
        stored: Callable[[list[int]], list[Batch]],
        indices: list[int],
        transform: Callable[[Batch], Batch],
    ) -> None:
        self._stored, self._transform = stored, transform
        self._unused = dict(zip(indices, stored(indices), strict=True))

    def __getitem__(self, index: int) -> Batch:
        # A transform may change its sample, so none gets the same one twice.
        is_fresh = index in self._unused
        return self._transform(self._unused.pop(index) if is_fresh else self._stored([index])[0])


def _keys(micro: MicroBatch) -> list[int]:
    """Returns what seeds each sample. One that is drawn twice is augmented in two ways."""
    if micro.draw is None:
        return micro.indices.tolist()
    places = range(len(micro.indices)) if micro.places is None else micro.places.tolist()
    return [micro.draw + place for place in places]


def _are_samples(given: Batch, micro: MicroBatch) -> bool:
    return isinstance(given, list) and len(given) == len(micro.indices)


def _has_rows(batch: Batch, count: int) -> bool:
    return all(len(tensor) == count for _, tensor in nested.tensors(batch) if tensor.ndim)


def _failure(collate: Collate, samples: list[Any]) -> tuple[object, ...] | None:
    try:
        collate(samples)
    except Exception as error:
        return _place(error)
    return None


def _place(error: Exception) -> tuple[object, ...]:
    """Returns the error, and the lines that led to it from below the function that caught it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    return repr(error), *((frame.filename, frame.lineno) for frame in frames)


def _restore(content: bytes) -> SeededBatches:
    return SeededBatches(*cloudpickle.loads(content))


@dataclass
class _Pinnable:
    """A DataLoader's own pinning changes a batch's types, and fails on an expanded tensor."""

    item: Batch

    def pin_memory(self) -> Batch:
        return nested.map_tensors(lambda t: accelerator().pinned(t) if can_pin(t) else t, self.item)


def _unchanged(item: Batch) -> Batch:
    return item


def _prepare_loader_process(
    torch_settings: Mapping[str, object], shard_settings: ShardSettings, _worker: int
) -> None:
    set_shard_settings(shard_settings)
    set_torch_settings(torch_settings)
    # Ctrl-C goes to the whole process group, but the rank needs its loaders to reach a save.
    os.setpgid(0, 0)
    handle_sigterm(lambda *_: signal.alarm(LINGER_SECONDS))
    # Tensors go to the rank through a Unix socket, in a folder that is chosen on first use.
    usual = tempfile.gettempdir()
    tempfile.tempdir = socket_folder(usual, LISTENER_PATH)
    multiprocessing.util.get_temp_dir()
    tempfile.tempdir = usual
