"""A rank's own rows of a parameter that FSDP has split. Any other tensor is all its own."""

from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

from ray_ddp.checkpoint.partial import LazyTensor, LocalShard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: object) -> TypeGuard["DTensor"]:
    return isinstance(tensor, Tensor) and hasattr(tensor, "to_local")  # DTensor is slow to import


def local(tensor: Tensor) -> Tensor:
    """Returns what this rank holds of the tensor, detached, in the same memory."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()  # type: ignore[attr-defined]


def own_rows(whole: Tensor | LazyTensor, like: Tensor) -> Tensor:
    """Returns the rows that this rank holds of `like`, as a view or by fetching them."""
    rows = _span(like) if is_dtensor(like) else None
    if isinstance(whole, LazyTensor):
        return whole.fetch(rows)
    return whole if rows is None else whole[rows]


def as_stored(own: Tensor, like: Tensor) -> Tensor | LocalShard:
    """Returns this rank's rows of a tensor that is split as `like` is, for a `state_dict`."""
    return LocalShard(own, (_span(like).start, len(like))) if is_dtensor(like) else own


def chunk_of(length: int, rank: int, size: int) -> slice:
    """Returns a rank's rows by the rule of `torch.chunk`, which FSDP documents as its own."""
    each = -(-length // size)
    start = min(rank * each, length)
    return slice(start, min(start + each, length))


def _span(tensor: "DTensor") -> slice:
    return chunk_of(len(tensor), tensor.device_mesh.get_local_rank(), tensor.device_mesh.size())
