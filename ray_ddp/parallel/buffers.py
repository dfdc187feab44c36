"""Copies, compares and saves the buffers of a model."""

import zlib
from collections.abc import Collection, Iterable, Mapping

from torch import Tensor, nn

from ray_ddp.callback import StateDict
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.utils import paging
from ray_ddp.utils.checksum import checksum, checksums
from ray_ddp.utils.snapshot import overwrite

NormLayer = nn.modules.batchnorm._NormBase  # BatchNorm and InstanceNorm of any dimension


class Buffers:
    """As a part of the state, the buffers that have changed and are not in the model's file."""

    def __init__(self, trained: TrainedModules, world: World) -> None:
        self._trained, self._world = trained, world
        self._at_start = {name: checksum([buffer]) for name, buffer in self._unstored()}

    def share(self) -> None:
        """Gives every rank the buffers of rank 0, but for caches whose shapes differ.

        They differ only where a run is inexact, or fills them at random. Every rank must call it.
        """
        named = dict(self._trained.named_buffers())
        if differing_ranks(named.values(), self._world):
            ranks = self._world.all_gather({n: (t.shape, t.dtype) for n, t in named.items()})
            alike = (n for n, form in ranks[0].items() if all(r.get(n) == form for r in ranks))
            received = {name: named[name].detach().clone() for name in alike}
            self._world.broadcast_tensors(received.values())
            self._world.confirm()  # so that a failure leaves buffers that can still be saved
            for name, value in received.items():
                overwrite(named[name], value)

    def state_dict(self) -> StateDict:
        return {
            name: buffer.detach()
            for name, buffer in self._unstored()
            if checksum([buffer]) != self._at_start.get(name)
        }

    def load_state_dict(self, state: StateDict) -> None:
        for name, value in state.items():
            parent, _, key = name.rpartition(".")
            module = self._trained.get_submodule(parent)
            if not hasattr(module, key):
                module.register_buffer(key, None, persistent=False)
            elif key in vars(module):  # a plain attribute, until forward registers it
                continue
            put_back(self._trained, {name: value.to(self._world.device)})

    def _unstored(self) -> list[tuple[str, Tensor]]:
        stored = set(self._trained.model.state_dict(prefix="model."))
        return [(name, each) for name, each in self._trained.named_buffers() if name not in stored]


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
    if world.is_same(own := zlib.crc32(repr(checksums(tensors)).encode())):
        return []
    sums = world.all_gather_small(own)
    return [rank for rank, value in enumerate(sums) if value != sums[0]]
