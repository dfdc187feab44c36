"""Which strategy a run gets. Never by timing, so the same launch always gets the same one."""

from torch import nn

from ray_ddp.engine.group import Group
from ray_ddp.engine.sync.all_reduce import AllReduce
from ray_ddp.engine.sync.base import Strategy
from ray_ddp.engine.sync.ddp import CPU_BUCKET_MB, Ddp
from ray_ddp.engine.sync.fp16 import Fp16
from ray_ddp.engine.sync.gather_scatter import GatherScatter
from ray_ddp.engine.sync.powersgd import PowerSgd
from ray_ddp.engine.sync.shared_memory import SharedMemory, Unavailable
from ray_ddp.engine.workload import has_unusual_gradients
from ray_ddp.errors import InputError

STRATEGIES = {kind.name: kind for kind in (Ddp, AllReduce, GatherScatter, Fp16, PowerSgd)}


def choose_strategy(name: str, model: nn.Module, group: Group) -> Strategy:
    if group.size == 1 or name == "none":
        return Strategy(model, group)
    if has_unusual_gradients(model):
        if name not in ("auto", "ddp"):
            raise InputError(f"--sync {name} cannot take sparse, complex or mixed-type gradients.")
        return Ddp(model, group)
    if name in STRATEGIES:
        return STRATEGIES[name](model, group)
    if group.device.type == "cuda":
        return Ddp(model, group)
    if group.mesh or name == SharedMemory.name:
        try:
            return SharedMemory(model, group)
        except Unavailable as reason:
            if group.rank == 0:
                group.link.emit("note", text=f"Note: {reason}, so gradients go through gloo.")
    # With so few bytes DDP has little to overlap, and costs a second collective.
    size = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    return (AllReduce if size < CPU_BUCKET_MB << 20 else Ddp)(model, group)
