"""Rank 0 gathers every rank's gradients, sums them and scatters the result."""

import torch
import torch.distributed as dist
from torch import nn

from ray_ddp.engine.group import Group
from ray_ddp.engine.sync.flat import FlatStrategy, sum_in_rank_order


class GatherScatter(FlatStrategy):
    name = "gather-scatter"

    def __init__(self, model: nn.Module, group: Group) -> None:
        super().__init__(model, group)
        count = group.size if group.rank == 0 else 0
        self.parts = [torch.empty_like(self.total.values) for _ in range(count)]

    def sum_into_total(self) -> None:
        dist.gather(self.total.values, self.parts or None)
        if self.parts:
            sum_in_rank_order(self.parts, out=self.parts[0])
        dist.scatter(self.total.values, self.parts[:1] * self.group.size or None)

    def bytes_per_step(self) -> int:
        return self.gradient_bytes * (self.group.size - 1)
