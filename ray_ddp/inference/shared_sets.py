"""Gives workers the driver's data sets: each reads its own copy, or else is sent the samples."""

import contextlib
import dataclasses
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from filelock import FileLock
from torch.utils.data import ConcatDataset

from ray_ddp.data.cache import cache_root, make_private_folder
from ray_ddp.data.fingerprint import Fingerprint, abridged, fingerprint, same_data
from ray_ddp.data.loader import Collate, Loader
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.seeding import seed_all
from ray_ddp.data.shards.dataset import ReadByBlocks, ShardedDataset, probed_part
from ray_ddp.data.streams.materialized import Materialized, pickled
from ray_ddp.errors import InputError
from ray_ddp.inference.pieces import Absent, Piece
from ray_ddp.inference.saved import SavedRun
from ray_ddp.packaging.digests import digests_of
from ray_ddp.recipe import Batch, MapDataset
from ray_ddp.utils.logs import notes_sent_to
from ray_ddp.utils.wording import some_of

PROBES, PROBED_BYTES = 64, 64 << 20  # of the samples on which a worker tries the recipe

Load: TypeAlias = Callable[[SavedRun], Sequence[MapDataset]]


class Carried(ReadByBlocks):
    """Stands for a set that is elsewhere. It has the samples at hand, and a few for trials."""

    def __init__(self, samples: int, probes: Materialized) -> None:
        self._samples, self._probes = samples, probes
        self.at_hand: dict[int, bytes] = {}

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> Batch:
        return pickle.loads(self.at_hand[index])

    def probed(self) -> MapDataset:
        return self._probes


class PieceLoader:
    """Loads the pieces of one set. It keeps a shard's block from one call to the next."""

    def __init__(
        self, dataset: MapDataset, seed: int, device: torch.device, collate: Collate | None = None
    ) -> None:
        self._dataset, self._micros = dataset, list[MicroBatch]()
        self._loader = Loader(dataset, self, seed, device, collate)

    def __iter__(self) -> Iterator[MicroBatch]:
        return iter(self._micros)

    def batches(self, pieces: Sequence[Piece]) -> Iterator[tuple[MicroBatch, Batch]]:
        """Raises Absent if the set is elsewhere, and the pieces lack their samples."""
        dataset, self._micros = self._dataset, [piece.micro for piece in pieces]
        if isinstance(dataset, Carried):
            if any(piece.samples is None for piece in pieces):
                raise Absent
            dataset.at_hand = {
                index: sample
                for piece in pieces
                for index, sample in zip(piece.micro.indices, piece.samples or (), strict=True)
            }
        elif isinstance(dataset, ShardedDataset):
            self._micros = list(map(self._with_blocks, self._micros))
        return iter(self._loader)

    def with_samples(self, piece: Piece) -> Piece:
        """Reads the piece's samples, for a worker that cannot."""
        if (samples := self._loader.samples(self._with_blocks(piece.micro))) is None:
            seed_all(self._loader.seed, "step", piece.micro.step, piece.micro.slot)
            samples = [self._dataset[index] for index in piece.micro.indices.tolist()]
        return piece._replace(samples=list(map(pickled, samples)))

    def _with_blocks(self, micro: MicroBatch) -> MicroBatch:
        if not isinstance(self._dataset, ShardedDataset):
            return micro
        blocks = self._dataset.reader.layout.blocks_of(micro.indices)
        return micro._replace(blocks=np.unique(blocks).tolist())


class _Description(NamedTuple):
    fingerprint: Fingerprint | None  # None where only the driver reads
    stand_in: Carried


class SharedSets:
    """The sets that the driver has loaded. Only their descriptions travel when it is pickled."""

    def __init__(
        self, run: SavedRun, sets: Sequence[MapDataset], load: Load, begun: Mapping[str, str]
    ) -> None:
        """`load` makes the sets again. `begun` is `state_of` the run before `data` was called."""
        self._run, self._sets, self._load, self._begun = run, sets, load, begun

    def open(self, _run: SavedRun) -> Sequence[MapDataset]:
        return self._sets

    def __reduce__(self) -> tuple[type["_SetsElsewhere"], tuple[object, ...]]:
        seed, now = self._run.settings["seed"], state_of(self._run)
        changed = [name for name in now if now[name] != self._begun.get(name)]
        described = [
            _Description(
                None if has_stream(self._sets) else abridged(fingerprint(each, seed)),
                _stand_in_for(each, seed),
            )
            for each in self._sets
        ]
        return _SetsElsewhere, (self._load, described, changed, socket.gethostname())


class _SetsElsewhere(NamedTuple):
    """What `SharedSets` is on a worker."""

    load: Load
    described: list[_Description]
    changed: list[str]  # what `data` sets in the rest of the recipe, such as a vocabulary
    host: str  # the driver's

    def open(self, run: SavedRun) -> Sequence[MapDataset]:
        """Returns this worker's copies if they are the same, and else the stand-ins."""
        stand_ins, seed = [each.stand_in for each in self.described], run.settings["seed"]
        wanted = [each.fingerprint for each in self.described]
        try:
            with self._turn(), notes_sent_to(lambda _: None):  # the driver has shown them
                own = self.load(run)
            if not all(wanted):
                return stand_ins
            found = [abridged(fingerprint(each, seed)) for each in own]
            if len(found) == len(wanted) and all(map(same_data, found, wanted)):
                return own
            cause = "it finds other samples"
        except Exception as error:  # it has worked in the driver, so the files are not here
            cause = str(error).rstrip(".")
        if self.changed:
            raise InputError(
                f"the recipe's data() sets {some_of(self.changed)}, so every worker must call it, "
                f"and on host {socket.gethostname()}: {cause}. Put the same data on every node, "
                "or drop --num-workers."
            )
        return stand_ins

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        """`data` may download or unpack without a lock. On its own host the driver has done so."""
        if socket.gethostname() == self.host:
            return contextlib.nullcontext()
        make_private_folder(folder := cache_root() / "recipes")
        return FileLock(folder / "data.lock", mode=0o600)


def state_of(run: SavedRun) -> dict[str, str]:
    """Returns a digest of each value that the recipe uses outside `data`."""
    return digests_of(dataclasses.replace(run.recipe, data=lambda _: ()))


def has_stream(sets: Iterable[object]) -> bool:
    """If so, only the driver reads the sets, and a worker need only call the recipe's `data`."""
    return any(
        has_stream(each.datasets)
        if isinstance(each, ConcatDataset)
        else isinstance(each, Materialized | Carried)
        for each in sets
    )


def _stand_in_for(dataset: MapDataset, seed: int) -> Carried:
    if isinstance(dataset, Carried):
        return dataset
    probes, part = Materialized(), probed_part(dataset)
    for index in np.unique(np.linspace(0, len(part) - 1, PROBES, dtype=int)).tolist():
        seed_all(seed, "sample", -1, index)
        probes.pickles.append(pickled(part[index]))
        if len(probes) > 4 and sum(map(len, probes.pickles)) > PROBED_BYTES:
            break
    return Carried(len(dataset), probes)
