"""The ranks of a run, and the few things they do together besides summing gradients."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from ray_ddp.engine.link import Link
from ray_ddp.engine.mesh import Mesh


class Group:
    """Wraps the default process group. Without one, it is a group of one."""

    def __init__(self, device: torch.device, link: Link, timeout: float) -> None:
        self.device, self.link = device, link
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.mesh = None
        if self.size > 1:
            self.mesh = Mesh.connect(self.rank, self.gather, timeout, torch.get_num_threads())

    def gather(self, value: Any) -> list:
        """Every rank's value, on every rank."""
        self.link.arrive()
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_small(self, value: Any) -> list:
        """The same for a few kilobytes, and much faster on one host."""
        if self.mesh is None:
            return self.gather(value)
        self.link.arrive()
        return self.mesh.gather(value)

    def collect(self, value: Any) -> list:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        self.link.arrive()
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None)
        return values

    def from_first(self, value: Any) -> Any:
        self.link.arrive()
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def deal(self, values: list | None) -> Any:
        """Rank 0 gives one value a rank."""
        self.link.arrive()
        box = values[:1] if values else [None]
        if self.size > 1:
            dist.scatter_object_list(box, values)
        return box[0]

    @torch.no_grad()
    def copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        self.link.arrive()
        for tensor in tensors if self.size > 1 else ():
            dense = tensor.detach().contiguous()
            dist.broadcast(dense.view(-1).view(torch.uint8), 0)
            tensor.copy_(dense)

    def close(self) -> None:
        if self.mesh:
            self.mesh.close()
