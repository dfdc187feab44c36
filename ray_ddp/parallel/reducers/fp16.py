"""DDP with torch's hook that sends gradients as 16-bit floats."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.futures import Future

from ray_ddp.parallel.reducers.base import ring_bytes
from ray_ddp.parallel.reducers.ddp import Ddp


class Fp16(Ddp):
    name = "fp16"

    def average(self, bucket: dist.GradBucket) -> Future[Tensor]:
        return default_hooks.fp16_compress_hook(self.wrapper.process_group, bucket)

    def bytes_per_step(self) -> int:
        return ring_bytes(2 * sum(p.numel() for p in self.parameters), self.world.size)
