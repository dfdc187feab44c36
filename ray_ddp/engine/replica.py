"""A rank's copy of the model: snapshots of it, and checks that it equals the other copies."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ray_ddp.engine.group import Group
from ray_ddp.errors import InputError, TrainingError

WRAPPER_PREFIXES = ("module.", "_orig_mod.")


def snapshot(state: Any) -> Any:
    """A copy on the CPU that training cannot change."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), state)


def weights_of(model: nn.Module) -> dict[str, Any]:
    """A snapshot of the state_dict in the ordinary layout. Tied weights stay one tensor."""
    state, copies = model.state_dict(keep_vars=True), {}
    for name, value in state.items():
        if isinstance(value, Tensor):
            if id(value) not in copies:
                copy = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
                copies[id(value)] = value, copy
            state[name] = copies[id(value)][1]
    return state


def checksum(tensors: Iterable[Tensor]) -> int:
    value = 0
    for tensor in tensors:
        flat = tensor.detach().cpu().contiguous().view(-1)
        value = zlib.crc32(flat.view(torch.uint8).numpy().data, value)
    return value


def make_equal(group: Group, tensors: Iterable[Tensor]) -> None:
    """Gives every rank rank 0's values. Ones that are already equal cost no traffic."""
    tensors = list(tensors)
    if tensors and group.size > 1 and len(set(group.gather_small(checksum(tensors)))) > 1:
        group.copy_from_first(tensors)


def check_equal(group: Group, model: nn.Module, step: int) -> None:
    sums = group.gather_small(checksum(model.parameters())) if group.size > 1 else [0]
    if differing := [rank for rank, value in enumerate(sums) if value != sums[0]]:
        raise TrainingError(
            f"at step {step} the weights of rank {differing[0]} differ from rank 0's. Something "
            "changes parameters outside the optimizer, or the hosts' processors round differently."
        )


def count_non_finite(model: nn.Module) -> int:
    """Of tensors. Compare it with the count at the start, since masks may hold infinities."""
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    totals = [t.detach().sum(dtype=torch.promote_types(t.dtype, torch.float32)) for t in tensors]
    return int(torch.stack(totals).isfinite().logical_not().sum()) if totals else 0


def describe_parameters(model: nn.Module) -> dict[str, dict[str, Any]]:
    return {
        name: {"shape": list(p.shape), "mean": p.detach().real.double().mean().item()}
        for name, p in model.named_parameters()
    }


def load_matching(model: nn.Module, weights: Mapping[str, Any], origin: str) -> str:
    """Loads the tensors whose names and shapes fit, and says what was left out."""
    own = model.state_dict()
    for prefix in WRAPPER_PREFIXES * 2:
        if not own.keys() & weights.keys():
            weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    fitting = {
        name: weights[name]
        for name, value in own.items()
        if name in weights and getattr(weights[name], "shape", 0) == getattr(value, "shape", 0)
    }
    left = [name for name in own if name not in fitting]
    listed = ", ".join(left[:6]) + ", ..." * (len(left) > 6)
    if len(fitting) < len(left):
        raise InputError(
            f"--init-from {origin} is of another model: it has no tensor of the right shape for "
            f"{len(left)} of {len(own)} ({listed})."
        )
    model.load_state_dict(fitting, strict=False)
    return f"Starting from {origin}" + (f", except for {listed}, which do not fit" if left else "")
