"""torch's DistributedDataParallel, which overlaps communication with the backward pass."""

import contextlib
import gc
import inspect
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.futures import Future

from ray_ddp.parallel.reducers.base import GradientReducer, ring_bytes
from ray_ddp.parallel.world import World
from ray_ddp.utils.device import is_gpu
from ray_ddp.utils.stopwatch import Part

# The first layers' gradients come last, with no compute left to hide their bucket behind.
FIRST_BUCKET_MB, CPU_BUCKET_MB = 1, 5
# Ranks run different numbers of forward passes, so those must not broadcast buffers.
SYNC_BUFFERS = "forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers"


class _LossModule(nn.Module):
    """What DDP wraps. It is called with the loss, so that a recipe's step sees the bare model.

    DDP starts reducing only once some gradient arrives. The anchor gives it one on a rank that
    has no micro-batch, which therefore need not run the model at all.
    """

    def __init__(self, model: nn.Module, like: Tensor) -> None:
        super().__init__()
        self.model = model
        self.anchor = nn.Parameter(like.new_zeros(1).real)

    def forward(self, loss: Tensor | None) -> Tensor:
        nothing = self.anchor[0] * 0
        return nothing if loss is None else loss + nothing


def _no_rows(weight: Tensor) -> Tensor:
    """Returns an embedding table's sparse gradient of zero."""
    rows, values = weight.new_zeros(1, 0, dtype=torch.long), weight.new_zeros(0, weight.shape[1])
    return torch.sparse_coo_tensor(rows, values, weight.shape, check_invariants=False)


class Ddp(GradientReducer):
    name = "ddp"
    works_by_hooks = True

    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model, world)
        self.loss_factor = world.size  # DDP averages, and we sum
        self.loss_module = _LossModule(model, like=self.parameters[0])
        options: dict[str, Any] = {SYNC_BUFFERS: False, **self.bucket_options()}
        self.wrapper = nn.parallel.DistributedDataParallel(
            self.loss_module,
            init_sync=False,
            # Also keeps the buckets fixed. Regrouped ones would sum in another order on resume.
            find_unused_parameters=True,
            **options,
        )
        self._sparse = [
            layer.weight
            for layer in model.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            and layer.sparse
            and layer.weight.requires_grad
        ]
        reducer = weakref.proxy(self)  # C++ holds the hook, so a cycle would never be collected

        def hook(_state: None, bucket: dist.GradBucket) -> Future[Tensor]:
            if bucket.is_last():
                world.stopwatch.mark(Part.COMPUTE)
                world.monitor.enter_collective()
            return reducer.average(bucket)

        self.wrapper.register_comm_hook(None, hook)

    def bucket_options(self) -> dict[str, object]:
        if is_gpu(self.world.device):
            return {}  # torch's default has a small first bucket, which any bucket_cap_mb loses
        if (
            "bucket_cap_mb_list"
            in inspect.signature(nn.parallel.DistributedDataParallel).parameters
        ):
            return {"bucket_cap_mb_list": [FIRST_BUCKET_MB, CPU_BUCKET_MB]}
        return {"bucket_cap_mb": CPU_BUCKET_MB}

    def average(self, bucket: dist.GradBucket) -> Future[Tensor]:
        return default_hooks.allreduce_hook(self.wrapper.process_group, bucket)

    def backward(self, loss: Tensor | None, last: bool, slot: int | None) -> None:
        self.loss_module.anchor.grad = None
        for weight in self._sparse:
            if weight.grad is None:  # DDP needs one even on a rank that does not use the table
                weight.grad = _no_rows(weight)
        with contextlib.nullcontext() if last else self.wrapper.no_sync():
            (self.wrapper(loss) * self.loss_factor).backward()
        if last:
            self.world.stopwatch.mark(Part.SYNC)

    def finish(self, flag: bool) -> None:
        for weight in self._sparse:
            if weight.grad is not None and weight.grad._nnz() == 0:
                weight.grad = None

    def close(self) -> None:
        del self.wrapper
        gc.collect()  # its hooks stay on the parameters for as long as it lives

    def bytes_per_step(self) -> int:
        return ring_bytes(self.gradient_bytes, self.world.size)
