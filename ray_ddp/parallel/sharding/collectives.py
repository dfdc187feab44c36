"""FSDP's collectives, each after a check that every rank has come to the same one.

FSDP matches them by their order alone. Ranks that call different layers of one size would take
each other's weights and gradients without an error.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ray_ddp.errors import InputError
from ray_ddp.parallel.world import World

ADVICE = (
    "With --shard full every worker must run the same layers. Have a callback use the model and "
    "its weights on every rank, let a step return a loss with the weight 0 in place of None, and "
    "use --shard optimizer for a model that skips whole layers."
)


class Agreement:
    def __init__(self, world: World, group: dist.ProcessGroup) -> None:
        self._world, self._group = world, group
        self._actions: dict[int, str] = {}

    def code_for(self, action: str) -> int:
        """Every rank must name the same actions in the same order."""
        code = -1 - len(self._actions)  # which no other exchange of the engine's begins with
        self._actions[code] = action
        return code

    def require(self, code: int) -> None:
        """Raises InputError unless every rank gives this code."""
        world = self._world
        if world.local:
            codes = world.all_gather_small(code)
        else:  # by its own group, since a pass may run inside `alone`
            world.monitor.enter_collective()
            dist.all_reduce(ends := torch.tensor([code, -code]), dist.ReduceOp.MAX, self._group)
            if not ends.sum():
                return
            each = [torch.zeros(1, dtype=torch.int64) for _ in range(world.size)]
            dist.all_gather(each, torch.tensor([code]), self._group)
            codes = [int(one) for one in each]
        for rank, other in enumerate(codes):
            if other != code:
                other = other if isinstance(other, int) else 0
                raise InputError(
                    f"rank {world.rank} {self._actions[code]} while rank {rank} "
                    f"{self._actions.get(other, 'does something else')}. {ADVICE}"
                )


class _Collective:
    """Has the form that FSDP's `set_custom_all_gather` and `set_custom_reduce_scatter` take."""

    def __init__(self, agreement: Agreement, action: str) -> None:
        self._agreement, self._code = agreement, agreement.code_for(action)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    _sent_as: torch.dtype | None = None

    def follow_autocast(self, device_type: str) -> None:
        """Has the gathers of the pass that now begins send autocast's type, if that is on."""
        is_on = torch.is_autocast_enabled(device_type)
        self._sent_as = torch.get_autocast_dtype(device_type) if is_on else None

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        self._agreement.require(self._code)
        if self._sent_as is None:
            return _all_gather(output_tensor, input_tensor, group, async_op)
        received = torch.empty_like(output_tensor, dtype=self._sent_as)
        _all_gather(received, input_tensor.to(self._sent_as), group, async_op=False)
        output_tensor.copy_(received)
        return None


def _all_gather(
    whole: Tensor, own: Tensor, group: dist.ProcessGroup, async_op: bool
) -> dist.Work | None:
    if not whole.is_cpu:
        return dist.all_gather_single(whole, own, group, async_op)
    # gloo's own all-gather makes a second copy of the whole.
    for rank, part in enumerate(whole.view(torch.uint8).chunk(group.size())):
        if rank == group.rank():
            part.copy_(own.view(torch.uint8))
        dist.broadcast(part, group=group, group_src=rank)
    return None


class ReduceScatter(_Collective):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
        async_op: bool = False,
    ) -> dist.Work | None:
        self._agreement.require(self._code)
        if not output_tensor.is_cpu:
            return dist.reduce_scatter_single(output_tensor, input_tensor, op, group, async_op)
        dist.all_reduce(input_tensor, op, group)  # as gloo's own does, but without a copy
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])
        return None
