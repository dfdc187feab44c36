"""Checkpoints of which each rank writes its own share."""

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
from ray_ddp.checkpoint.partial import LocalShard
from ray_ddp.checkpoint.pending import LiveSave
from ray_ddp.checkpoint.serialization import check_loadable
from ray_ddp.errors import InputError
from ray_ddp.parallel.world import World
from ray_ddp.store.background import BackgroundWriter
from ray_ddp.store.folder import Folder, open_folder
from ray_ddp.store.lock import guard_by_token, lock_owner
from ray_ddp.utils import paging
from ray_ddp.utils.device import is_gpu


def shared_folder(own: Folder, world: World) -> Folder:
    """Returns rank 0's run folder as this rank sees it. Raises InputError unless all ranks do."""
    first = (own.location, lock_owner(own).get("token")) if world.rank == 0 else None
    location, token = world.broadcast(first)
    folder = own
    if own.location != location:
        folder = open_folder(location, retry_seconds=own.retry_seconds)
        folder.guards = list(own.guards)
    sees = world.all_gather(lock_owner(folder).get("token") == token)
    if not all(sees):
        raise InputError(
            f"with --shard every worker writes to {folder}, which rank {sees.index(False)} does "
            "not see. Give --storage-path an s3:// address or a folder that every node mounts."
        )
    if world.rank and token:
        guard_by_token(folder, token)
    return folder


class ShardedCheckpoints(CheckpointManager):
    """Training waits while a checkpoint is written, since there is no room for a copy of it.

    Each rank stores its file in `folder`. Rank 0 then adds the rest, and the manifest last.
    """

    def __init__(
        self,
        state: Snapshottable,
        code: Code,
        writer: BackgroundWriter,
        keep: int,
        world: World,
        folder: Folder,
    ) -> None:
        super().__init__(state, code, writer, world.monitor, keep, world.broadcast)
        self._world, self._files = world, Checkpoints(folder)
        self._live = not is_gpu(world.device)  # files hold CPU tensors
        self._as_frozen: dict[str, str] = {}  # digests of own rows that the frozen file has too

    def store_frozen(self, model: nn.Module, checkpoints: Checkpoints | None) -> None:
        weights = self._state.snapshot(only="model", live=True, everywhere=True)["model"]
        names = self._broadcast(list(frozen.frozen_tensors(model)))
        whole = self._gathered({name: weights[name] for name in names})
        self._store_frozen(whole, checkpoints)
        if self._frozen:
            same = frozen.unchanged_names(whole, self._frozen["tensors"]) if checkpoints else []
            own = _own_values(weights)
            self._as_frozen = frozen.digests_of({n: own[n] for n in self._broadcast(same)})

    def save(self, step: int, score: Score | None, skippable: bool = False) -> bool:
        destination, world = self._destination, self._world
        with self._monitor.extend_timeout():
            states = self._state.snapshot(live=self._live, everywhere=True)
            is_stored, has_frozen = False, False
            if destination:
                self._writer.wait()
                destination.look_for(self._frozen)
                is_stored = destination.has(step, states["progress"]["evaluated_step"])
                has_frozen = not destination.has_lost_frozen
            is_stored, has_frozen = self._broadcast((is_stored, has_frozen))
            if not is_stored:
                record = self._leave_out_frozen(states) if has_frozen else None
                rest, entries = v3.split(states)
                for name, state in (rest | {"optimizer's share": entries}).items():
                    check_loadable(name, state)
                name = v3.file_for(world.rank)
                files = world.gather((name, self._files.write(step, name, entries)))
                if destination:
                    self.write(LiveSave(step, rest, score, record, dict(files)))
                    self._writer.wait()
                self._broadcast(None)  # the others wait here, where the timeout is extended
        self._mark_saved()
        return True

    def save_final_weights(self) -> None:
        with self._monitor.extend_timeout():
            weights = self._state.snapshot("model", self._live, everywhere=True)["model"]
            weights.update(self._gathered(weights))
            if destination := self._destination:
                self._writer.submit(lambda: destination.finish(weights))
                self._writer.wait()

    def _leave_out_frozen(self, states: StateDict) -> v2.FrozenRecord | None:
        if not self._frozen:
            return None
        own = frozen.unchanged_names(_own_values(states["model"]), self._as_frozen)
        same = set(own).intersection(*self._world.all_gather(own))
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
