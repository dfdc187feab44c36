"""A DataLoader of which each rank reads its own samples, and all get the whole batch."""

import contextlib
import io
import itertools
import pickle
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

from ray_ddp.callback import StateDict
from ray_ddp.check.ladder import SMALL_BATCH_BYTES
from ray_ddp.data import nested
from ray_ddp.data.seeding import bookmark, seed_all, seed_generators
from ray_ddp.data.streams.digest import Digest
from ray_ddp.data.streams.entropy import derived_entropy
from ray_ddp.data.vision import deferred
from ray_ddp.engine.tracking.nodes import Draws
from ray_ddp.errors import InputError
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.script.registry import WITHOUT_DDP
from ray_ddp.script.scattered import ScatteredTensor
from ray_ddp.script.sources import Key, Source, is_bar, is_map
from ray_ddp.utils.device import CPU
from ray_ddp.utils.patching import patched
from ray_ddp.utils.reachable import generators_of, is_users_class

KEPT_BYTES = 1 << 20  # of a batch's tensor, from which it may stay scattered
LOADER_DEPTH, LOADER_ITEMS = 3, 100  # of the containers in which a loader is looked for
LEAST_KEPT_ROWS = 8  # of each rank, since the check then has only rank 0's
# For each of the user's loaders with persistent workers, the one that has those.
_readers = weakref.WeakKeyDictionary[DataLoader, DataLoader]()
_had_readers = weakref.WeakSet[DataLoader]()  # when the run was saved


@dataclass
class Sharing:
    """How the ranks share the reading of a run's batches."""

    world: World
    rows_of: Callable[[int, int], range]  # a rank's, of so many
    # Whether large tensors stay scattered: from the first `run.backward` to any other use.
    keeps_rows: bool | None = None
    is_large: bool = False  # whether a large batch has been gathered

    def send_from_now(self) -> None:
        self.keeps_rows = False


class _Share(NamedTuple):
    """The samples of one batch that a rank reads."""

    key: Key | None  # None: the draws are the script's own
    indices: Sequence[Batch]
    batch_size: int
    order: int  # a digest of the whole batch's indices


class _Reader(Dataset):
    def __init__(self, dataset: Batch, collate: Callable[..., Batch] | None) -> None:
        self.dataset, self._collate = dataset, collate
        self._generators = generators_of(dataset)

    def __getitem__(self, share: _Share) -> tuple[_Share, Batch]:
        if not share.indices:
            return share, None
        is_default = self._collate is default_collate
        dataset, collate = (is_default and deferred(self.dataset)) or (self.dataset, self._collate)
        with _drawing(None if type(dataset) is range else share.key, self._generators):
            several = getattr(dataset, "__getitems__", None)
            samples = several(share.indices) if several else [dataset[n] for n in share.indices]
            return share, collate(samples) if collate else samples


class _Shares:
    """Is the sampler of the DataLoader that reads. It follows the user's own."""

    def __init__(
        self, batches: Iterable[Sequence[Batch]], sharing: Sharing, is_seeded: bool
    ) -> None:
        self._batches, self._sharing, self._is_seeded = batches, sharing, is_seeded
        self.skip, self.key = 0, Key()

    def __iter__(self) -> Iterator[_Share]:
        return self._shares(iter(self._batches), self.skip, self.key)

    def _shares(self, batches: Iterator[Sequence[Batch]], skip: int, key: Key) -> Iterator[_Share]:
        rank = self._sharing.world.rank
        for number, batch in enumerate(batches, 1):
            if number < skip:
                continue
            indices = list(batch)
            own = self._sharing.rows_of(rank, len(indices)) if number > skip else range(0)
            seed = (*key, number, own.start) if self._is_seeded else None
            order = zlib.crc32(repr(indices).encode())
            yield _Share(seed, indices[own.start : own.stop], len(indices), order)


def started_loaders(variables: Mapping[str, object]) -> dict[str, tuple[bool, bool]]:
    """Tells of each persistent loader whether its own workers, and those that we read by, run."""
    loaders = _persistent_loaders(variables)
    return {name: (_has_workers(each), _has_reader(each)) for name, each in loaders}


def start_loaders(variables: Mapping[str, object], started: Mapping[str, Sequence[bool]]) -> None:
    """Brings the loaders to what `started_loaders` told. It may draw from any generator."""
    for name, loader in _persistent_loaders(variables):
        has_workers, has_reader = started.get(name, (False, False))
        if has_workers and not _has_workers(loader):
            iter(loader)
        if has_reader:
            _had_readers.add(loader)


def _has_workers(loader: DataLoader) -> bool:
    return vars(loader).get("_iterator") is not None


def _has_reader(loader: DataLoader) -> bool:
    return loader in _readers or loader in _had_readers


def _persistent_loaders(variables: Mapping[str, object]) -> Iterator[tuple[str, DataLoader]]:
    """Looks into small containers and the user's objects, but not into data or modules."""
    waiting, seen = [(name, value, 0) for name, value in variables.items()], set()
    for name, value, depth in waiting:
        if isinstance(value, DataLoader) and value.persistent_workers:
            yield name, value
        elif depth < LOADER_DEPTH and id(value) not in seen and not isinstance(value, Dataset):
            seen.add(id(value))
            held = getattr(value, "__dict__", {}) if is_users_class(type(value)) else value
            if isinstance(held, dict | list | tuple) and len(held) <= LOADER_ITEMS:
                items = held.items() if isinstance(held, dict) else enumerate(held)
                waiting += [(f"{name}[{key}]", each, depth + 1) for key, each in items]


class SharedLoader(Source):
    """A DataLoader of a map-style set. Each rank reads its own samples, and all get the batch.

    It draws from the generators what the user's loader would, so the order is the script's.
    """

    items: DataLoader

    def __init__(self, loader: DataLoader, sharing: Sharing, bar: Batch = None) -> None:
        """`bar` is a tqdm that the script has put around the loader."""
        super().__init__(loader)
        samplers = loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
        if any(isinstance(each, DistributedSampler) for each in samplers):
            raise InputError(f"the loader has a DistributedSampler. {WITHOUT_DDP}")
        self._sharing, self._world, self._bar, self._order = sharing, sharing.world, bar, 0
        # Another collate may look at the whole batch, as one that pads does.
        self._collates_parts = self._world.size == 1 or loader.collate_fn is default_collate

    def open(self, skip: int, key: Key) -> Iterator[Batch]:
        reader = self._reader()
        assert isinstance(reader.sampler, _Shares)
        reader.sampler.skip, reader.sampler.key = skip, key
        shares = iter(reader)
        if skip:
            self._order = next(shares, (_Share(None, (), 0, 0),))[0].order
        batches = (self._whole(*each) for each in shares)
        if self._bar is None:
            return batches
        self._bar.update(skip)
        return self._shown(batches)

    def _shown(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        with self._bar:
            for batch in batches:
                yield batch
                self._bar.update()

    def last(self) -> Digest:
        return Digest(self._order)

    def state_dict(self) -> StateDict:
        return {"has_workers": _has_reader(self.items)}

    def load_state_dict(self, state: StateDict) -> None:
        (_had_readers.add if state["has_workers"] else _had_readers.discard)(self.items)

    def _reader(self) -> DataLoader:
        own = self.items
        if (reader := _readers.get(own)) is not None:
            return reader
        assert own.batch_sampler is not None
        is_seeded = self._world.size > 1 or own.num_workers > 0
        reader = DataLoader(
            _Reader(own.dataset, own.collate_fn if self._collates_parts else None),
            batch_size=None,
            sampler=(shares := _Shares(own.batch_sampler, self._sharing, is_seeded)),
            num_workers=own.num_workers,
            collate_fn=_as_it_is,
            pin_memory=own.pin_memory and self._world.size == 1,
            timeout=own.timeout,
            worker_init_fn=own.worker_init_fn,
            multiprocessing_context=own.multiprocessing_context,
            generator=own.generator,
            prefetch_factor=own.prefetch_factor,
            persistent_workers=own.persistent_workers,
        )
        if own.persistent_workers:
            _readers[own] = reader
        if own in _had_readers:  # so their start, which alone draws a seed, must draw none now
            with patched(shares, "_batches", ()), patched(reader, "generator", torch.Generator()):
                iter(reader)
        return reader

    def _whole(self, share: _Share, own: Batch) -> Batch:
        world, self._order = self._world, share.order
        if world.size == 1:
            return own
        counts = [len(self._sharing.rows_of(rank, share.batch_size)) for rank in range(world.size)]
        kept = dict[int, Tensor]()
        if self._collates_parts and self._sharing.keeps_rows and min(counts) >= LEAST_KEPT_ROWS:
            found = (tensor for _, tensor in nested.tensors(own))
            kept = {
                n: t for n, t in enumerate(found) if t[:1].nbytes * share.batch_size >= KEPT_BYTES
            }
            own = _replaced(own, {number: tensor[:0] for number, tensor in kept.items()})
        ranks = world.all_gather_small((share.order, _pickled(own)))
        self._sharing.is_large |= sum(len(each) for _, each in ranks) > SMALL_BATCH_BYTES
        if any(order != ranks[0][0] for order, _ in ranks):
            raise InputError(
                "the workers' samplers give different batches. Each must give the whole batch, so "
                "the order must not depend on the rank, the clock or the order of a set."
            )
        parts = [own if n == world.rank else pickle.loads(p) for n, (_, p) in enumerate(ranks)]
        parts = [each for each in parts if each is not None]
        if self._collates_parts:
            given = counts, world, self._sharing.send_from_now
            return _replaced(
                _joined(parts), {n: ScatteredTensor(rows, *given) for n, rows in kept.items()}
            )
        assert share.key
        # In the user's loader with processes, its draws would not be the script's.
        with _drawing(share.key[:-1] if self.items.num_workers else None, ()):
            return self.items.collate_fn([sample for part in parts for sample in part])


def source_of(items: Iterable[Batch], sharing: Sharing) -> Source:
    loader: Batch = vars(items)["iterable"] if is_bar(items) else items
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if is_plain and loader.batch_sampler is not None and is_map(loader.dataset):
        return SharedLoader(loader, sharing, items if is_bar(items) else None)
    return Source(items)


def _as_it_is(read: Batch) -> Batch:
    return read


@contextlib.contextmanager
def _drawing(key: Key | None, generators: Sequence[Batch]) -> Iterator[None]:
    """Gives the block draws that follow from the key, and leaves the script's as they were."""
    if key is None:
        yield
        return
    rewind, states = bookmark(CPU), [(Draws(each), Draws(each).take()) for each in generators]
    seed_all(*key)
    seed_generators(generators, *key)
    try:
        with derived_entropy(*key):
            yield
    finally:
        rewind()
        for generator, state in states:
            generator.put(state)


def _replaced(tree: Batch, by_number: Mapping[int, Tensor]) -> Batch:
    numbers = itertools.count()
    return (
        nested.map_tensors(lambda t: by_number.get(next(numbers), t), tree) if by_number else tree
    )


def _joined(parts: Sequence[Batch]) -> Batch:
    """Returns what the default collate makes of all the parts' samples."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(list(parts))
    if not isinstance(first, Mapping) and first and isinstance(first[0], str | bytes):
        return type(first)(item for part in parts for item in part)
    members = [nested.members_of(part) or {} for part in parts]
    if any(each.keys() != members[0].keys() for each in members):
        raise InputError("the samples of a batch differ in length. Give the loader a collate_fn.")
    return nested.rebuilt(first, {key: _joined([m[key] for m in members]) for key in members[0]})


class _Pickler(pickle.Pickler):
    """Torch's own way is ten times as slow, and sends all the memory that a view looks at."""

    def reducer_override(self, value: object) -> Batch:
        if type(value) is Tensor and value.is_cpu and not value.requires_grad:
            with contextlib.suppress(TypeError, RuntimeError):  # numpy lacks some types
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _pickled(value: Batch) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()
