"""Reads a sharded checkpoint on all ranks at once, each only the files that it needs."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ray_ddp.checkpoint.formats import v3
from ray_ddp.checkpoint.manifest import Checkpoints, Damaged, Manifest
from ray_ddp.checkpoint.partial import StoredTensor
from ray_ddp.checkpoint.serialization import load
from ray_ddp.errors import StorageError
from ray_ddp.parallel.dtensors import chunk_of
from ray_ddp.parallel.world import World
from ray_ddp.store.folder import Folder
from ray_ddp.utils import paging


class ShareReader:
    """Gives a `StoredTensor` its values. Every rank has one, on a folder that all see."""

    def __init__(self, folder: Folder, world: World) -> None:
        self._checkpoints, self._world = Checkpoints(folder), world
        self._manifest: Manifest | None = None
        self._names: list[str] = []  # of the ranks' files, in their order
        self._files: dict[int, dict[v3.Path, v3.Entry]] = {}  # those that are open here

    @contextlib.contextmanager
    def helping(self, checkpoints: Checkpoints | None) -> Iterator[None]:
        """Has all ranks check the ranks' files of each checkpoint that rank 0 opens in the block.

        Rank 0 gives its `checkpoints`. The block may have no collective of its own.
        """
        if checkpoints:
            checkpoints.outline_shares = self._outline
        yield
        if checkpoints:
            checkpoints.outline_shares = None
            self._world.broadcast(None)
        else:
            manifest: Manifest | None
            while manifest := self._world.broadcast(None):
                self._check_own_files(manifest)

    def fetch(self, stored: StoredTensor, rows: slice | None) -> Tensor:
        """Reads those rows. Without any it gives all, and is then a collective."""
        like, world = stored.like, self._world
        if rows is not None:
            return self._read(stored, range(len(like))[rows])
        spans = [
            range(len(like))[chunk_of(len(like), rank, world.size)] for rank in range(world.size)
        ]
        own = self._read(stored, spans[world.rank]).to(world.device)
        return world.all_gather_rows(own, list(map(len, spans))).cpu()

    def close(self) -> None:
        self._files = {}

    def _outline(self, manifest: Manifest) -> list[v3.Entry]:
        """Returns each place's entry once, with `StoredTensor`s for its values. Raises Damaged."""
        found = self._check_own_files(self._world.broadcast(manifest))
        if damage := next((each for each in found if isinstance(each, str)), None):
            raise Damaged(damage)
        return [entry for each in found if isinstance(each, list) for entry in each]

    def _check_own_files(self, manifest: Manifest) -> list[list[v3.Entry] | str]:
        """Returns, on rank 0, each rank's outline or what it found damaged."""
        self._manifest, self._names, self._files = manifest, v3.files_in(manifest["files"]), {}
        world = self._world
        own: list[v3.Entry] | str
        try:
            numbers = range(world.rank, len(self._names), world.size)
            own = [entry for number in numbers for entry in self._outline_of(number)]
        except Damaged as damage:
            own = str(damage)
        return world.gather(own)

    def _outline_of(self, number: int) -> Iterator[v3.Entry]:
        """Every file has rows of the same tensors, so the first speaks for all."""
        for path, entry in self._open(number).items():
            value, rows = entry["value"], entry["rows"]
            if not rows:
                leaves = [id(leaf) for leaf in tree_leaves(value)]
                outlined = functools.partial(_outlined, path, number, leaves)
                yield v3.Entry(
                    path=[*path], value=tree_map_only(Tensor, outlined, value), rows=None
                )
            elif number == 0:
                assert isinstance(value, Tensor)
                like = torch.empty(rows[1], *value.shape[1:], dtype=value.dtype, device="meta")
                yield v3.Entry(path=[*path], value=StoredTensor(like, path), rows=None)

    def _open(self, number: int) -> dict[v3.Path, v3.Entry]:
        if number not in self._files:
            assert self._manifest
            entries = load(self._checkpoints.open(self._manifest, self._names[number]), mapped=True)
            for leaf in tree_leaves(entries):
                if isinstance(leaf, Tensor) and paging.is_large(leaf):
                    paging.keep_out_of_memory(leaf)
            self._files[number] = {tuple(entry["path"]): entry for entry in entries}
        return self._files[number]

    def _read(self, stored: StoredTensor, rows: range) -> Tensor:
        like = stored.like
        parts = [torch.empty(0, *like.shape[1:], dtype=like.dtype, device="cpu")]
        each = len(like) if stored.place else -(-len(like) // len(self._names))
        try:
            for part in range(rows.start // each, -(-rows.stop // each)) if rows else ():
                number, leaf = stored.place or (part, 0)
                held = tree_leaves(self._open(number)[stored.path]["value"])[leaf]
                parts.append(held[max(0, rows.start - part * each) : rows.stop - part * each])
        except Damaged as damage:  # since another rank has checked it
            folder = self._checkpoints.folder
            raise StorageError(
                f"a checkpoint in {folder} changed as it was read: {damage}."
            ) from None
        return torch.cat(parts)


def _outlined(path: v3.Path, number: int, leaves: list[int], tensor: Tensor) -> object:
    if not tensor.ndim or tensor.layout is not torch.strided or tensor.is_quantized:
        return tensor.clone()
    place = number, leaves.index(id(tensor))
    return StoredTensor(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), path, place)
