"""Turns micro-batches of indices into batches on the device."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import cloudpickle
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate

from ray_ddp.data.arrays import is_batched
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.seeding import seed_all
from ray_ddp.errors import InputError

RESIDENT_SHARE = 0.25  # of a GPU's free memory; the rest is the model's


class Loader:
    """Yields (micro-batch, batch), with the generators seeded for that forward pass."""

    def __init__(
        self,
        dataset: Any,
        sampler: Iterable[MicroBatch],
        seed: int,
        device: torch.device,
        collate: Callable[[list], Any] | None = None,
        workers: int = 0,
    ) -> None:
        self.dataset, self.sampler, self.seed, self.device = dataset, sampler, seed, device
        self.batched = is_batched(dataset) and collate is None
        on_gpu = device.type == "cuda"
        if self.batched:
            if on_gpu and dataset.nbytes < RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
                self.dataset = dataset.resident_on(device)
            return
        self.loader = DataLoader(
            SeededBatches(dataset, seed, collate),
            batch_size=None,
            sampler=sampler,
            collate_fn=_unchanged,
            num_workers=workers,
            persistent_workers=workers > 0,
            # Not fork: a child would inherit gloo's threads, CUDA and the sockets whose closing
            # tells the other processes that this one died.
            multiprocessing_context="spawn" if workers else None,
            worker_init_fn=_leave_process_group,
            pin_memory=on_gpu,
            generator=torch.Generator(),
        )

    def __iter__(self) -> Iterator[tuple[MicroBatch, Any]]:
        if self.batched:
            for micro in self.sampler:
                seed_all(self.seed, "step", micro.step, micro.slot, device=self.device)
                yield micro, self.dataset.batch(micro.indices, self.device)
        else:
            for micro, batch in self.loader:
                seed_all(self.seed, "step", micro.step, micro.slot, device=self.device)
                yield micro, to_device(batch, self.device)

    def close(self) -> None:
        """Ends the loader processes now, not when the garbage collector gets to them."""
        iterator: Any = None if self.batched else self.loader._iterator
        if iterator is not None:
            iterator._shutdown_workers()


class SeededBatches(Dataset):
    """Reads a micro-batch from an ordinary Dataset, seeding each call from its position."""

    def __init__(self, dataset: Any, seed: int, collate: Callable[[list], Any] | None) -> None:
        self.dataset, self.seed, self.collate = dataset, seed, collate or default_collate

    def __getitem__(self, micro: MicroBatch) -> tuple[MicroBatch, Any]:
        samples = []
        for index in micro.indices.tolist():
            seed_all(self.seed, "sample", micro.epoch, index)
            samples.append(self.dataset[index])
        return micro, self.collate(samples)

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle, since recipes are full of lambdas and classes defined in notebooks.
        try:
            return _restore, (cloudpickle.dumps((self.dataset, self.seed, self.collate)),)
        except TypeError as error:
            raise InputError(
                f"the data set cannot be sent to loader processes ({error}). Open files on first "
                "use in __getitem__, or drop --loader-workers."
            ) from None


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, Mapping) and not isinstance(batch, dict):
        batch = dict(batch)
    return tree_map_only(torch.Tensor, lambda part: part.to(device, non_blocking=True), batch)


def _restore(pickled: bytes) -> SeededBatches:
    return SeededBatches(*cloudpickle.loads(pickled))


def _unchanged(item: Any) -> Any:
    return item


def _leave_process_group(_worker: int) -> None:
    """Ctrl-C goes to the whole process group, but the rank needs its loaders to reach a save."""
    os.setpgid(0, 0)
