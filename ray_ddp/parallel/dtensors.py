"""A rank's own rows of a parameter that FSDP has split. Any other tensor is all its own."""

from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

from ray_ddp.checkpoint.partial import LocalShard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: object) -> TypeGuard["DTensor"]:
    return isinstance(tensor, Tensor) and hasattr(tensor, "to_local")  # DTensor is slow to import


def local(tensor: Tensor) -> Tensor:
    """Returns what this rank holds of the tensor, detached, in the same memory."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()  # type: ignore[attr-defined]


def own_rows(whole: Tensor, like: Tensor) -> Tensor:
    """Returns a view of the rows that this rank holds of `like`."""
    return whole[_span(like)] if is_dtensor(like) else whole


def as_stored(own: Tensor, like: Tensor) -> Tensor | LocalShard:
    """Returns this rank's rows of a tensor that is split as `like` is, for a `state_dict`."""
    return LocalShard(own, (_span(like).start, len(like))) if is_dtensor(like) else own


def _span(tensor: "DTensor") -> slice:
    """Is that of `torch.chunk`, as FSDP documents."""
    mesh = tensor.device_mesh
    each = -(-len(tensor) // mesh.size())
    start = min(mesh.get_local_rank() * each, len(tensor))
    return slice(start, min(start + each, len(tensor)))
