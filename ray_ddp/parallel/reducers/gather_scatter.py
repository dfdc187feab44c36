"""Rank 0 gathers every rank's gradients, sums them and scatters the result."""

import torch
import torch.distributed as dist
from torch import nn

from ray_ddp.parallel.reducers.flat import FlatReducer, sum_in_rank_order
from ray_ddp.parallel.world import World


class GatherScatter(FlatReducer):
    name = "gather-scatter"

    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model, world)
        count = world.size if world.rank == 0 else 0
        self.parts = [torch.empty_like(self.total.values) for _ in range(count)]

    def sum_into_total(self) -> None:
        dist.gather(self.total.values, self.parts or None)
        if self.parts:
            sum_in_rank_order(self.parts, out=self.parts[0])
        dist.scatter(self.total.values, self.parts[:1] * self.world.size or None)

    def bytes_per_step(self) -> int:
        return self.gradient_bytes * (self.world.size - 1)
