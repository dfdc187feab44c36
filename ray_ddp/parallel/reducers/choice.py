"""Which reducer a run gets. Never by timing, so the same launch always gets the same one."""

from torch import nn

from ray_ddp.errors import InputError
from ray_ddp.events import Notice
from ray_ddp.parallel.reducers.all_reduce import AllReduce
from ray_ddp.parallel.reducers.base import (
    GradientReducer,
    has_sparse_gradients,
    has_unusual_gradients,
)
from ray_ddp.parallel.reducers.buckets import Buckets
from ray_ddp.parallel.reducers.ddp import CPU_BUCKET_MB, Ddp
from ray_ddp.parallel.reducers.fp16 import Fp16
from ray_ddp.parallel.reducers.gather_scatter import GatherScatter
from ray_ddp.parallel.reducers.powersgd import PowerSgd
from ray_ddp.parallel.reducers.shared_memory import SharedMemory, Unavailable
from ray_ddp.parallel.reducers.tree import Tree
from ray_ddp.parallel.world import World
from ray_ddp.utils.device import is_gpu

REDUCERS = {kind.name: kind for kind in (Ddp, AllReduce, GatherScatter, Fp16, PowerSgd)}
# Shared memory holds the gradients twice for each rank, and above this is no faster than DDP.
MAX_SHARED_BYTES = 256 << 20


def choose_reducer(name: str, model: nn.Module, world: World) -> GradientReducer:
    """Builds the reducer that --sync names. Every rank must call it."""
    if name == Tree.name:
        return Tree(model, world)
    if world.size == 1 or name == "none":
        return GradientReducer(model, world)
    is_default_of_gpus = name == "auto" and is_gpu(world.device)
    if (name == Buckets.name or is_default_of_gpus) and not has_sparse_gradients(model):
        return Buckets(model, world)
    if has_unusual_gradients(model):
        if name not in ("auto", "ddp"):
            raise InputError(f"--sync {name} cannot take sparse, complex or mixed-type gradients.")
        return Ddp(model, world)
    if name in REDUCERS:
        return REDUCERS[name](model, world)
    size = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    if (world.local and size <= MAX_SHARED_BYTES) or name == SharedMemory.name:
        try:
            return SharedMemory(model, world)
        except Unavailable as reason:
            if world.rank == 0:
                world.monitor.emit(Notice(f"Note: {reason}, so gradients go through gloo."))
    # With so few bytes DDP has little to overlap, and costs a second collective.
    return (AllReduce if size < CPU_BUCKET_MB << 20 else Ddp)(model, world)
