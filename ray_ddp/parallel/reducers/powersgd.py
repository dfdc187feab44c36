"""DDP with torch's PowerSGD hook: low-rank gradients, with what is lost fed into the next step."""

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.futures import Future

from ray_ddp.callback import StateDict
from ray_ddp.errors import InputError
from ray_ddp.parallel.reducers.base import ring_bytes
from ray_ddp.parallel.reducers.ddp import Ddp
from ray_ddp.parallel.world import World
from ray_ddp.utils.device import accelerator

MATRIX_RANK = 4
PLAIN_STEPS = 2  # the fewest that torch allows
CARRIED = ("error_dict", "p_memory_dict", "q_memory_dict")


class PowerSgd(Ddp):
    name = "powersgd"

    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model, world)
        if any(parameter.ndim == 0 for parameter in self.parameters):
            raise InputError("--sync powersgd cannot take a scalar parameter. Give it shape (1,).")
        if world.device.type == "cpu" and accelerator().count():
            raise InputError(
                "torch's PowerSGD fails on CPU workers that can see a GPU. "
                "Add --use-gpu, or set CUDA_VISIBLE_DEVICES to nothing."
            )
        self.state = PowerSGDState(
            self.wrapper.process_group,
            MATRIX_RANK,
            start_powerSGD_iter=PLAIN_STEPS,
            orthogonalization_epsilon=1e-8,
        )

    def bucket_options(self) -> dict[str, object]:
        # One bucket: each costs three round trips, and `average` overlaps none of them.
        return {"bucket_cap_mb": 2 + (self.gradient_bytes >> 20)}

    def average(self, bucket: dist.GradBucket) -> Future[Tensor]:
        future = powerSGD_hook(self.state, bucket)
        # The hook starts collectives from callbacks. DDP's next one must follow those on each rank.
        future.wait()
        return future

    def bytes_per_step(self) -> int:
        rate = self.state.compression_stats()[0] or 1
        return ring_bytes(self.gradient_bytes / rate, self.world.size)

    def state_dict(self) -> StateDict:
        return {"steps": self.state.iter} | {name: getattr(self.state, name) for name in CARRIED}

    def load_state_dict(self, state: StateDict) -> None:
        self.state.iter = state["steps"]
        for name in CARRIED:
            setattr(
                self.state,
                name,
                {k: v.to(self.world.device) for k, v in state[name].items()},
            )
