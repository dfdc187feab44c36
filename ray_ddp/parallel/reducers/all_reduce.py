"""One all-reduce of all gradients."""

import torch.distributed as dist

from ray_ddp.parallel.reducers.base import ring_bytes
from ray_ddp.parallel.reducers.flat import FlatReducer


class AllReduce(FlatReducer):
    name = "all-reduce"

    def sum_into_total(self) -> None:
        dist.all_reduce(self.total.values)

    def bytes_per_step(self) -> int:
        return ring_bytes(self.gradient_bytes, self.world.size)
