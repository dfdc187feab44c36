"""Buffers that change in `forward`, and so may differ between the ranks."""

import contextlib
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping

from torch import Tensor, nn

from ray_ddp.callback import StateDict
from ray_ddp.parallel.checksum import checksum, checksums
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.utils import paging
from ray_ddp.utils.snapshot import overwrite

NormLayer = nn.modules.batchnorm._NormBase  # BatchNorm and InstanceNorm of any dimension
MAX_COPIED_BYTES = 256 << 10  # of a rank's own buffers, to send to the others at each step


class OfEachRank(dict[str, Tensor]):
    """A state that one rank gives for all."""

    ranks: list[StateDict]


class Buffers:
    """Norm layers' statistics are those of rank 0. Other buffers are each rank's own.

    As a part of the state it holds, for each rank, what the model's file does not. Every rank must
    make each call.
    """

    def __init__(self, trained: TrainedModules, world: World) -> None:
        self._trained, self._world = trained, world
        stored = _stored_names(trained)
        unstored = ((name, t) for name, t in trained.named_buffers() if name not in stored)
        self._at_start = {name: checksum([buffer]) for name, buffer in unstored}
        self.copied: Collection[str] = ()  # the own buffers of which every rank has the others'
        self.copies: list[dict[str, Tensor]] = []  # of those, as of the last step
        self._rank, self._stands_in = world.rank, False

    def can_copy(self, names: Collection[str]) -> bool:
        tensors = tensors_named(self._trained, names).values()
        return sum(tensor.nbytes for tensor in tensors) <= MAX_COPIED_BYTES

    def own_copies(self) -> dict[str, Tensor]:
        return {name: each.cpu() for name, each in copies(self._trained, self.copied).items()}

    def knows_all_ranks(self) -> bool:
        """Tells whether the copies are current. It is no collective."""
        if not self.copies:
            return not self.copied
        return checksum(self.own_copies().values()) == checksum(self.copies[self._rank].values())

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Lets this rank alone give the state of all, if it `knows_all_ranks`."""
        device, own = self._world.device, copies(self._trained, self.copied)
        for first in self.copies[:1]:
            put_back(self._trained, {name: each.to(device) for name, each in first.items()})
        self._stands_in = bool(self.copies)
        try:
            yield
        finally:
            self._stands_in = False
            put_back(self._trained, own)

    def share_statistics(self) -> None:
        """Gives every rank the running statistics of rank 0, which training does not read."""
        layers = (layer for layer in self._trained.modules() if isinstance(layer, NormLayer))
        tensors = [buffer for layer in layers for buffer in layer.buffers(recurse=False)]
        if tensors and differing_ranks(tensors, self._world):
            self._world.broadcast_tensors(tensors)

    @contextlib.contextmanager
    def of_rank_0(self) -> Iterator[None]:
        """Lends every rank the buffers of rank 0, but for caches whose shapes differ."""
        self.share_statistics()
        names = self._differing()[0]
        own = copies(self._trained, names)
        if names:
            self._world.broadcast_tensors(map(self._trained.get_buffer, names))
        yield
        put_back(self._trained, own)

    def state_dict(self) -> StateDict:
        stored, differing = _stored_names(self._trained), self._differing()[1]
        state = {
            name: buffer.detach()
            for name, buffer in self._trained.named_buffers()
            if (name in differing if name in stored else self._has_changed(name, buffer))
        }
        if not self._stands_in:
            return state
        of_all = OfEachRank()
        of_all.ranks = [state | each for each in self.copies]
        return of_all

    def load_state_dict(self, state: StateDict) -> None:
        for name, value in state.items():
            parent, _, key = name.rpartition(".")
            module = self._trained.get_submodule(parent)
            if not hasattr(module, key):
                module.register_buffer(key, None, persistent=False)
            elif key in vars(module):  # a plain attribute, until forward registers it
                continue
            put_back(self._trained, {name: value.to(self._world.device)})

    def _has_changed(self, name: str, buffer: Tensor) -> bool:
        return checksum([buffer]) != self._at_start.get(name)

    def _differing(self) -> tuple[list[str], set[str]]:
        """Returns those that differ on any rank in value alone, and this rank's that differ."""
        if self._world.size == 1:
            return [], set()
        named = dict(self._trained.named_buffers())
        marks = zip(named.items(), checksums(named.values()), strict=True)
        own = {name: (buffer.shape, buffer.dtype, mark) for (name, buffer), mark in marks}
        sums = self._world.all_gather_small(zlib.crc32(repr(own).encode()))
        if len(set(sums)) == 1:
            return [], set()
        ranks = self._world.all_gather(own)
        in_value = [
            name
            for name, first in ranks[0].items()
            if all(name in rank and rank[name][:2] == first[:2] for rank in ranks)
            and any(rank[name] != first for rank in ranks)
        ]
        return in_value, {name for name in own if own[name] != ranks[0].get(name)}


def tensors_named(module: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    found = (*module.named_parameters(), *module.named_buffers()) if names else ()
    return {name: tensor for name, tensor in found if name in names}


def copies(module: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    return {name: paging.copy_of(t) for name, t in tensors_named(module, names).items()}


def put_back(module: nn.Module, values: Mapping[str, Tensor], resize: bool = True) -> None:
    """Sets the named buffers and parameters. Without `resize`, one that has grown is left."""
    for name, value in values.items():
        parent, _, key = name.rpartition(".")
        owner = module.get_submodule(parent)
        held = getattr(owner, key)
        if held is not None and (held.shape, held.dtype) == (value.shape, value.dtype):
            overwrite(held.data, value)
        elif resize:
            setattr(owner, key, value.clone())


def differing_ranks(tensors: Iterable[Tensor], world: World) -> list[int]:
    """Returns the ranks whose values are not those of rank 0."""
    if world.size == 1:
        return []
    sums = world.all_gather_small(zlib.crc32(repr(checksums(tensors)).encode()))
    return [rank for rank, value in enumerate(sums) if value != sums[0]]


def _stored_names(trained: TrainedModules) -> set[str]:
    return set(trained.model.state_dict(prefix="model."))
