"""Sums through memory that the ranks of one host share, with the mesh as the barrier."""

import mmap
import os
import tempfile

import torch
from torch import nn

from ray_ddp.engine.group import Group
from ray_ddp.engine.sync.flat import FlatBuffer, FlatStrategy, sum_in_rank_order

DIRECTORY = "/dev/shm"
ALIGNMENT = 64  # elements, so that no two ranks write one cache line
SPLIT_ABOVE = 1 << 16  # elements; above it each rank sums only its part, for a second barrier


class Unavailable(Exception):
    """Raised on every rank alike."""


class SharedMemory(FlatStrategy):
    name = "shared-memory"

    def __init__(self, model: nn.Module, group: Group) -> None:
        super().__init__(model, group)
        if group.mesh is None:
            raise Unavailable("the workers are not all on one Linux host")
        self.mesh = group.mesh
        stride = -(-self.length // ALIGNMENT) * ALIGNMENT
        # Two banks in turn: a rank may write its next step while another still reads this one.
        size = 2 * group.size * stride * self.total.values.itemsize
        descriptor = self.mesh.share(_anonymous_file(size) if group.rank == 0 else None)
        if descriptor is None:
            raise Unavailable(f"{DIRECTORY} has less than the {size / 1e6:.1f} MB needed")
        memory = torch.frombuffer(mmap.mmap(descriptor, size), dtype=self.total.values.dtype)
        os.close(descriptor)
        self.banks = [list(bank[:, : self.length]) for bank in memory.view(2, group.size, stride)]
        self.own = [FlatBuffer(bank[group.rank], self.parameters) for bank in self.banks]
        self.turn = 0
        part = -(-stride // ALIGNMENT // group.size) * ALIGNMENT
        mine = slice(group.rank * part, (group.rank + 1) * part)
        split = group.size > 2 and self.length > SPLIT_ABOVE
        self.parts = [[slot[mine] for slot in bank] for bank in self.banks] if split else None

    def outgoing(self) -> FlatBuffer:
        self.turn = 1 - self.turn
        return self.own[self.turn]

    def sum_into_total(self) -> None:
        self.mesh.barrier()
        if self.parts is None:
            sum_in_rank_order(self.banks[self.turn], out=self.total.values)
            return
        sum_in_rank_order(self.parts[self.turn], out=self.parts[self.turn][0])
        self.mesh.barrier()
        self.total.values.copy_(self.banks[self.turn][0])


def _anonymous_file(size: int) -> int | None:
    """It has no name and mode 0600, and the kernel frees it when the last rank is gone."""
    try:
        with tempfile.TemporaryFile(dir=DIRECTORY) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # fails now, instead of SIGBUS later
            return os.dup(file.fileno())
    except OSError:
        return None
