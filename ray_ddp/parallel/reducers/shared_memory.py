"""Sums through memory that the ranks of one host share, with Unix sockets as the barrier."""

import mmap
import os
import tempfile

import torch
from torch import Tensor, nn

from ray_ddp.parallel.reducers.flat import FlatBuffer, FlatReducer, sum_in_rank_order
from ray_ddp.parallel.world import World

DIRECTORY = "/dev/shm"
ALIGNMENT = 64  # elements, so that no two ranks write one cache line
SPLIT_ABOVE = 1 << 16  # elements; above it each rank sums only its part, for a second barrier


class Unavailable(Exception):
    """Shared memory cannot be used. Every rank raises it alike."""


class SharedMemory(FlatReducer):
    name = "shared-memory"

    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model, world)
        stride = -(-self.length // ALIGNMENT) * ALIGNMENT
        # Two banks in turn: a rank may write its next step while another still reads this one.
        row = self.total.values.new_empty(stride, device="meta")
        memory = shared_rows(world, 2 * world.size, row)
        assert world.local
        self.local = world.local
        self.banks = [list(bank[:, : self.length]) for bank in memory.view(2, world.size, stride)]
        self.own = [FlatBuffer(bank[world.rank], self.parameters) for bank in self.banks]
        self.turn = 0
        part = -(-stride // ALIGNMENT // world.size) * ALIGNMENT
        mine = slice(world.rank * part, (world.rank + 1) * part)
        split = world.size > 2 and self.length > SPLIT_ABOVE
        self.parts = [[slot[mine] for slot in bank] for bank in self.banks] if split else None

    def outgoing(self) -> FlatBuffer:
        return self.own[self.turn]

    def sum_into_total(self) -> None:
        turn, self.turn = self.turn, 1 - self.turn
        self.local.barrier()
        if self.parts is None:
            sum_in_rank_order(self.banks[turn], out=self.total.values)
            return
        sum_in_rank_order(self.parts[turn], out=self.parts[turn][0])
        self.local.barrier()
        self.total.values.copy_(self.banks[turn][0])


def shared_rows(world: World, count: int, like: Tensor) -> Tensor:
    """Returns that many rows of zeros, which all ranks see. Every rank must call it."""
    if world.local is None:
        raise Unavailable("the workers are not all on one Linux host")
    size = count * like.nbytes
    descriptor = world.local.share(_anonymous_file(size) if world.rank == 0 else None)
    if descriptor is None:
        raise Unavailable(f"{DIRECTORY} has less than the {size / 1e6:.1f} MB needed")
    memory = torch.frombuffer(mmap.mmap(descriptor, size), dtype=like.dtype)
    os.close(descriptor)
    return memory.view(count, -1)


def _anonymous_file(size: int) -> int | None:
    """Returns a private file without a name, which is freed with the last rank; None if full."""
    try:
        with tempfile.TemporaryFile(dir=DIRECTORY) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # fails now, instead of SIGBUS later
            return os.dup(file.fileno())
    except OSError:
        return None
