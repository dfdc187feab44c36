"""The ranks of a run, and their collectives on Python objects and on tensors' values."""

import contextlib
import functools
import math
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, cast

import torch
import torch.distributed as dist

# Its default arguments hold the group that exists at import, which a later run would find closed.
import torch.distributed.nn.functional

from ray_ddp.events import StopReason
from ray_ddp.monitor import Monitor, NullMonitor
from ray_ddp.parallel.local import MAX_RANKS, UnixSocketGroup
from ray_ddp.utils.device import accelerator, is_gpu
from ray_ddp.utils.snapshot import overwrite
from ray_ddp.utils.stopwatch import stopwatch_for

MAX_LOCAL_SUM_BYTES = 1 << 19  # above it gloo is as fast
FEW_RANKS = 16  # across hosts, up to which every rank may hear from every other

Value = TypeVar("Value")


class World:
    """Every rank must make the same calls in the same order.

    With more than one rank it uses torch's default process group. A single rank uses none, so a
    group that the caller has made is not touched.
    """

    def __init__(
        self,
        device: torch.device,
        monitor: Monitor,
        rank: int = 0,
        size: int = 1,
        timeout: float = 0.0,
    ) -> None:
        self.device, self.monitor = device, monitor
        self.rank, self.size = rank, size
        self.stopwatch = stopwatch_for(device)
        self.local: UnixSocketGroup | None = None  # set when all ranks are on one host
        self._group = dist.group.WORLD if size > 1 else None  # which `alone` hides from users
        self._own_group: dist.ProcessGroup | None = None
        self._room = 256  # bytes, of each rank in `start_combine`
        self.has_own_group = False  # which the launcher made, with gloo for the hosts
        self.awaits_sums = False  # whether a GPU's updates follow only sums that have ended well
        if 1 < size <= MAX_RANKS:
            threads = torch.get_num_threads()
            self.local = UnixSocketGroup.connect(rank, self.all_gather, timeout, threads)

    @staticmethod
    def single(device: torch.device) -> "World":
        """Returns a world of one process, which nobody watches."""
        return World(device, NullMonitor())

    def all_gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, on every rank."""
        self.monitor.enter_collective()
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def all_gather_small(self, value: Value) -> list[Value]:
        """Is `all_gather` for a few kilobytes, and much faster on one host."""
        if self.local is None:
            return self.all_gather(value)
        self.monitor.enter_collective()
        return self.local.all_gather(value)

    def combine(self, value: Value, merge: Callable[[list[Value]], Value]) -> Value:
        """Returns the merged values of all ranks, at a cost of the logarithm of their number.

        `merge` gets values in the order of their ranks, and must also take its own results.
        """
        if self._is_small:
            return merge(self.all_gather_small(value))
        self.monitor.enter_collective()
        box, distance = [value], 1
        while distance < self.size and not self.rank & distance:
            if self.rank + distance < self.size:
                dist.recv_object_list(theirs := [value], self.rank + distance, self._group)
                box = [merge(box + theirs)]
            distance *= 2
        if self.rank:
            dist.send_object_list(box, self.rank - distance, self._group)
        dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def any(self, value: bool) -> bool:
        return self.combine(value, any)

    def all(self, value: bool) -> bool:
        return self.combine(value, all)

    def is_same(self, value: object) -> bool:
        """Tells whether all ranks give equal values."""
        return len(self.combine([value], _two_distinct)) == 1

    def wait_for_device(self) -> None:
        if is_gpu(self.device):
            (event := accelerator().event()).record()
            event.synchronize()

    def confirm(self) -> None:
        """Returns once all that the ranks' GPUs have exchanged so far is known to be right.

        A rank that leaves NCCL may spoil the others' sums, but leaves the hosts' collectives first.
        """
        if self.size > 1 and is_gpu(self.device):
            self.wait_for_device()
            self.all(True)

    @property
    def _is_small(self) -> bool:
        return self.size <= max(1, FEW_RANKS) or self.local is not None

    def start_combine(
        self, value: Value, merge: Callable[[list[Value]], Value]
    ) -> Callable[[], Value]:
        """Is `combine` beside a sum of gradients. Call the result after that sum."""
        if not self._is_small:
            return lambda: self.combine(value, merge)
        ranks = self.local.start_all_gather(value) if self.local else self._start_all_gather(value)
        return lambda: merge(ranks())

    def _start_all_gather(self, value: Value) -> Callable[[], list[Value]]:
        message = pickle.dumps(value)
        padded = (struct.pack("I", len(message)) + message).ljust(self._room)[: self._room]
        incoming = torch.empty(self.size, self._room, dtype=torch.uint8)
        work = dist.all_gather(
            list(incoming), torch.frombuffer(bytearray(padded), dtype=torch.uint8), async_op=True
        )

        def result() -> list[Value]:
            self.monitor.enter_collective()
            work.wait()
            rows = [row.tobytes() for row in incoming.numpy()]
            if (needed := 4 + max(struct.unpack_from("I", row)[0] for row in rows)) > self._room:
                self._room = 2 * needed
                return self.all_gather(value)
            return [pickle.loads(row[4:]) for row in rows]

        return result

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value on rank 0, and an empty list elsewhere."""
        self.monitor.enter_collective()
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None)
        return values

    def broadcast(self, value: Value | None) -> Value:
        """Returns rank 0's value. The others' are ignored."""
        self.monitor.enter_collective()
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return cast(Value, box[0])

    def await_verdict(self, step: int) -> StopReason | None:
        """Returns, on every rank, whether a steered run stops after that step's evaluation."""
        with self.monitor.extend_timeout():
            return self.broadcast(self.monitor.await_verdict(step) if self.rank == 0 else None)

    def scatter(self, values: list[Value]) -> Value:
        """Returns this rank's item of rank 0's list. The others' lists are ignored."""
        self.monitor.enter_collective()
        box: list[Value | None] = [values[0] if self.rank == 0 else None]
        if self.size > 1:
            dist.scatter_object_list(box, values if self.rank == 0 else None)
        return cast(Value, box[0])

    @torch.no_grad()
    def broadcast_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrites the tensors with rank 0's values."""
        self.monitor.enter_collective()
        for tensor in tensors if self.size > 1 else ():
            if tensor.layout != torch.strided:
                continue
            dense = tensor.detach().contiguous()
            dist.broadcast(dense.view(-1).view(torch.uint8), 0)
            overwrite(tensor, dense)

    def all_reduce(self, tensor: torch.Tensor, tag: int = -1) -> torch.Tensor:
        """Returns the sum of the ranks' tensors. It may overwrite this one.

        On one host's CPUs it raises LookupError if the ranks give different tags.
        """
        tensor = tensor.contiguous()
        if (ranks := self._through_sockets(tensor, tag)) is not None:
            return functools.reduce(torch.add, ranks).view(tensor.shape)
        self.monitor.enter_collective()
        if self.size > 1:
            dist.all_reduce(tensor, group=self._group)
        return tensor

    def all_gather_rows(self, own: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        """Returns the ranks' rows, one after another. Each rank has so many."""
        shape = (max(counts), *own.shape[1:])
        if not math.prod(shape):
            return own.new_empty(sum(counts), *shape[1:])
        padded = own.new_zeros(shape)
        padded[: len(own)] = own
        if (ranks := self._through_sockets(padded, -2)) is None:
            self.monitor.enter_collective()
            sent = padded.view(-1).view(torch.uint8)
            received = [torch.empty_like(sent) for _ in counts]
            dist.all_gather(received, sent, self._group)
            ranks = [each.view(own.dtype) for each in received]
        return torch.cat([each.view(shape)[:n] for each, n in zip(ranks, counts, strict=True)])

    def _through_sockets(self, tensor: torch.Tensor, tag: int) -> list[torch.Tensor] | None:
        """Returns every rank's tensor, flat, or None where the process group is as fast."""
        if not (self.local and tensor.is_cpu and tensor.nbytes <= MAX_LOCAL_SUM_BYTES):
            return None
        content = bytearray(tensor.detach().view(-1).view(torch.uint8).numpy())
        ranks = self.all_gather_small((tag, content))
        if not all(isinstance(each, tuple) and each[0] == tag for each in ranks):
            raise LookupError("the ranks have come to different collectives")
        return [torch.frombuffer(each, dtype=tensor.dtype) for _, each in ranks]

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Lets the user's code in the block see a world of this rank alone."""
        if self.size == 1:
            yield
            return
        if self._own_group is None:
            own = dist.new_group([self.rank], use_local_synchronization=True)
            self._own_group = cast(dist.ProcessGroup, own)
        default, dist.group.WORLD = dist.group.WORLD, self._own_group
        try:
            yield
        finally:
            dist.group.WORLD = default

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Undoes `alone` for the block."""
        if self.size == 1:
            yield
            return
        default, dist.group.WORLD = dist.group.WORLD, self._group
        try:
            yield
        finally:
            dist.group.WORLD = default

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Makes this rank the only one, rank 0, so that the block's collectives need no other."""
        before = self.rank, self.size, self.local
        self.rank, self.size, self.local = 0, 1, None
        try:
            yield
        finally:
            self.rank, self.size, self.local = before

    def close(self) -> None:
        if self.local:
            self.local.close()
        if self._own_group and dist.is_initialized():
            dist.destroy_process_group(self._own_group)


def _two_distinct(lists: list[list[object]]) -> list[object]:
    first = lists[0][0]
    return [first, *[value for each in lists for value in each if value != first][:1]]
