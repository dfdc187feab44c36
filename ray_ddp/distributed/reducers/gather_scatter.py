"""Rank 0 gathers every rank's gradients, sums them and scatters the result."""

import torch
import torch.distributed as dist
from torch import nn

from ray_ddp.distributed.communicator import Communicator
from ray_ddp.distributed.reducers.flat import FlatReducer, sum_in_rank_order


class GatherScatter(FlatReducer):
    name = "gather-scatter"

    def __init__(self, model: nn.Module, communicator: Communicator) -> None:
        super().__init__(model, communicator)
        count = communicator.size if communicator.rank == 0 else 0
        self.parts = [torch.empty_like(self.total.values) for _ in range(count)]

    def sum_into_total(self) -> None:
        dist.gather(self.total.values, self.parts or None)
        if self.parts:
            sum_in_rank_order(self.parts, out=self.parts[0])
        dist.scatter(self.total.values, self.parts[:1] * self.communicator.size or None)

    def bytes_per_step(self) -> int:
        return self.gradient_bytes * (self.communicator.size - 1)
