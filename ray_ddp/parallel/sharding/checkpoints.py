"""Checkpoints of which each rank writes its own share."""

import itertools
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint import frozen
from ray_ddp.checkpoint.code import Code
from ray_ddp.checkpoint.formats import v2, v3
from ray_ddp.checkpoint.manager import CheckpointManager, Snapshottable
from ray_ddp.checkpoint.manifest import Checkpoints, Score
from ray_ddp.checkpoint.partial import LocalShard, replaced
from ray_ddp.checkpoint.pending import Save, set_aside
from ray_ddp.checkpoint.serialization import FileRecord, check_loadable, tensors_in
from ray_ddp.errors import InputError
from ray_ddp.parallel.world import World
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import Folder, open_folder
from ray_ddp.store.lock import guard_by_token, lock_owner
from ray_ddp.utils import paging


def shared_folder(own: Folder, world: World) -> Folder:
    """Returns rank 0's run folder as this rank sees it. Raises InputError unless all ranks do."""
    first = (own.location, lock_owner(own).get("token")) if world.rank == 0 else None
    location, token = world.broadcast(first)
    folder = own
    if own.location != location:
        folder = open_folder(location, retry_seconds=own.retry_seconds)
        folder.guards = list(own.guards)
    blind = world.size if lock_owner(folder).get("token") == token else world.rank
    if (blind := world.combine(blind, min)) < world.size:
        raise InputError(
            f"with --shard every worker writes to {folder}, which rank {blind} does "
            "not see. Give --storage-path an s3:// address or a folder that every node mounts."
        )
    if world.rank and token:
        guard_by_token(folder, token)
    return folder


class ShardedCheckpoints(CheckpointManager):
    """Each rank stores a copy of its share in `folder`, in the background.

    Rank 0 then adds the rest, and the manifest last. The ranks tell it of their files through the
    coordinator, so a checkpoint is finished also if a rank dies once its file is stored.
    """

    def __init__(
        self,
        state: Snapshottable,
        code: Code,
        writer: BackgroundWriter,
        world: World,
        keep: int,
        most_seconds: float,
        folder: Folder,
    ) -> None:
        super().__init__(state, code, writer, world, keep, most_seconds)
        self._world, self._files, self._numbers = world, Checkpoints(folder), itertools.count()
        self._as_frozen: dict[str, str] = {}  # digests of own rows that the frozen file has too

    def store_frozen(self, model: nn.Module, checkpoints: Checkpoints | None) -> None:
        weights = self._state.snapshot(only="model", live=True, everywhere=True)["model"]
        names = self._world.broadcast(list(frozen.frozen_tensors(model)))
        whole = self._gathered({name: weights[name] for name in names})
        self._store_frozen(whole, checkpoints)
        if self._frozen:
            same = frozen.unchanged_names(whole, self._frozen["tensors"]) if checkpoints else []
            own = _own_values(weights)
            self._as_frozen = frozen.digests_of({n: own[n] for n in self._world.broadcast(same)})

    def save_final_weights(self) -> None:
        with self._monitor.extend_timeout():
            self._writer.wait()
            weights = self._state.snapshot("model", live=True, everywhere=True)["model"]
            weights.update(self._gathered(weights))
            self._world.confirm()
            if destination := self._destination:
                weights = replaced(weights, {id(t): t.cpu() for t in tensors_in(weights)})
                self._writer.submit(lambda: destination.finish(weights))
                self._writer.wait()

    def _admits(self, score: Score | None, skippable: bool) -> bool:
        """A rank holds one copy at a time."""
        self._writer.wait()
        return True

    def _queue(self, step: int, score: Score | None, skippable: bool, is_interim: bool) -> None:
        destination, world = self._destination, self._world
        states = self._state.snapshot(live=True, everywhere=True)
        is_stored, has_frozen = False, False
        if destination:
            destination.look_for(self._frozen)
            is_stored = destination.has(step, states["progress"]["evaluated_step"])
            has_frozen = not destination.has_lost_frozen
        is_stored, has_frozen = world.broadcast((is_stored, has_frozen))
        if is_stored:
            return
        record = self._leave_out_frozen(states) if has_frozen else None
        rest, entries = v3.split(states)
        check_loadable("optimizer's share", entries)
        world.confirm()
        share = set_aside({v3.file_for(world.rank): entries})
        gather, save = f"checkpoint {next(self._numbers)}", None
        if destination:
            save = Save(step, rest, score, is_interim=is_interim)
            save.frozen = record
            destination.pending.add(save)

        def store() -> None:
            name, content = share.popitem()
            own: tuple[str, FileRecord] = name, self._files.write(step, name, content)
            del content
            files = self._monitor.gather(gather, own, range(world.size if save else 0))
            if destination and save:
                save.rank_files = dict(files)
                destination.pending.store(save, destination.write)

        self._writer.submit(store)

    def _leave_out_frozen(self, states: StateDict) -> v2.FrozenRecord | None:
        if not self._frozen:
            return None
        own = frozen.unchanged_names(_own_values(states["model"]), self._as_frozen)
        same = self._world.combine(set(own), lambda ranks: set.intersection(*ranks))
        if not same:
            return None
        states["model"] = v2.without(states["model"], same, self._frozen["file"])
        return self._frozen

    def _gathered(self, weights: Mapping[str, object]) -> StateDict:
        """Returns the weights with whole tensors on rank 0, where the large ones are in files."""
        distinct = {
            id(each.value): each for each in weights.values() if isinstance(each, LocalShard)
        }
        whole = {key: self._joined(piece) for key, piece in distinct.items()}
        return {
            name: whole[id(each.value)] if isinstance(each, LocalShard) else each
            for name, each in weights.items()
        }

    def _joined(self, piece: LocalShard) -> Tensor | None:
        world, own = self._world, piece.value
        assert isinstance(own, Tensor) and piece.rows
        length = piece.rows[1]
        padded = own.new_zeros(-(-length // world.size), *own.shape[1:])
        padded[: len(own)] = own
        world.monitor.enter_collective()
        sent = padded.to(world.device).view(-1).view(torch.uint8)
        parts = sent.new_empty(world.size, len(sent)) if world.rank == 0 else None
        dist.gather(sent, None if parts is None else list(parts))
        if parts is None:
            return None
        with paging.enabled():
            return paging.copy_of(parts.view(own.dtype).view(-1, *own.shape[1:])[:length], "cpu")


def _own_values(weights: StateDict) -> StateDict:
    return {
        name: each.value if isinstance(each, LocalShard) else each for name, each in weights.items()
    }
