"""Sums gradients in fixed buckets during the backward pass, and never waits for a GPU to do so.

Stock DDP either searches for unused parameters at every step, with a second collective, or fails
on one and regroups its buckets, which changes the order of the sums after a resume.
"""

import functools
import math
import weakref

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ray_ddp.errors import InputError
from ray_ddp.parallel.patching import EngineHook
from ray_ddp.parallel.reducers.base import (
    GradientReducer,
    Summed,
    Weights,
    graph_of,
    ring_bytes,
)
from ray_ddp.parallel.reducers.flat import gradient_views
from ray_ddp.parallel.world import World
from ray_ddp.utils.device import send

# The first layers' gradients come last, with no compute left to hide their bucket behind.
FIRST_BUCKET_BYTES, BUCKET_BYTES = 1 << 20, 25 << 20
SINGLE_BUCKET_BYTES = 5 << 20  # less has too little to overlap
# The trailer's first places, before a flag for each parameter that was used.
REFROZEN, UNEXPECTED, WEIGHT, NOT_READING, FACTS = range(5)


class Bucket:
    """Gradients of one type in one tensor, with `spare` elements after them."""

    def __init__(self, parameters: list[nn.Parameter], like: Tensor, spare: int = 0) -> None:
        self.parameters = parameters
        self.values = like.new_zeros(sum(p.numel() for p in parameters) + spare)
        self.views = gradient_views(self.values, parameters)
        self.awaited = 0  # gradients of this backward pass

    def collect(self) -> None:
        """Makes each gradient that exists a view of the bucket, which frees its own memory."""
        loose = [
            (parameter, view, parameter.grad)
            for parameter, view in zip(self.parameters, self.views, strict=True)
            if parameter.grad is not None and parameter.grad is not view
        ]
        if loose:
            torch._foreach_copy_([view for _, view, _ in loose], [grad for *_, grad in loose])
        for parameter, view, _ in loose:
            parameter.grad = view

    def start_sum(self) -> dist.Work:
        self.collect()
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is None:
                view.zero_()
        return dist.all_reduce(self.values, async_op=True)


class Buckets(GradientReducer):
    """Every rank starts the buckets in the same order, so one that lacks a gradient only delays.

    The last bucket ends in a trailer that tells which parameters any rank used, and the step's
    weight. A rank reads it, and so waits for its GPU, only if it lacks a gradient or a weight,
    or has frozen or unfrozen a parameter.
    """

    name = "buckets"
    adds_passes_in_place = False

    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model, world)
        *groups, last = _grouped(self.parameters, self.gradient_bytes)
        like: Tensor = last[0]
        if like.dtype not in (torch.float32, torch.float64):  # too narrow for a weight
            groups, last, like = [*groups, last], [], like.new_empty(0, dtype=torch.float32)
        self._early = [Bucket(group, group[0]) for group in groups]
        self._last = Bucket(last, like, spare=FACTS + len(self.parameters))
        self._trailer = self._last.values[-FACTS - len(self.parameters) :]
        self._started: list[dist.Work] = []
        self._is_listening = self._searches = False
        own = weakref.proxy(self)  # a model may outlive its run
        hooks = [
            parameter.register_post_accumulate_grad_hook(
                EngineHook(functools.partial(_arrived, own, number))
            )
            for number, bucket in enumerate(self._early)
            for parameter in bucket.parameters
        ]
        self._remove_hooks = weakref.finalize(self, _remove, hooks)

    def backward(self, loss: Tensor | None, last: bool, slot: int | None) -> None:
        if loss is not None:
            if last:
                self._await_gradients_of(loss)
            self._is_listening = last
            try:
                loss.backward()
            finally:
                self._is_listening = False
            self._searches |= last and len(self._started) < len(self._early)
        with torch.no_grad():
            if last:  # now, since the caller may start other collectives before `sum`
                self._started += [each.start_sum() for each in self._early[len(self._started) :]]
            else:
                for bucket in (*self._early, self._last):
                    bucket.collect()

    @torch.no_grad()
    def sum(self, refrozen: bool, weights: Weights) -> Summed:
        buckets, own = (*self._early, self._last), math.fsum(weights.own)
        used = [parameter.grad is not None for each in buckets for parameter in each.parameters]
        weighs = bool(own) or weights.unexpected is None
        reads = self._trailer.is_cpu or refrozen or not (all(used) and weighs)
        facts = [refrozen, bool(weights.unexpected), own / weights.expected, not reads]
        trailer = torch.tensor([*facts, *used], dtype=self._trailer.dtype, device="cpu")
        self._trailer.copy_(send(trailer, self._trailer.device))
        self.world.monitor.enter_collective()
        started, self._started = [*self._started, self._last.start_sum()], []
        for work in started:
            work.wait()  # under NCCL it is the GPU that waits
        if reads:
            summed = self._trailer.tolist()
            refrozen, weighs = summed[REFROZEN] > 0, summed[WEIGHT] or not summed[UNEXPECTED]
            if refrozen and summed[NOT_READING]:
                raise InputError(
                    "forward froze or unfroze a parameter on some workers and not on others. Do "
                    "that in a callback's before_step."
                )
            flags = iter(summed[FACTS:])
            for bucket in buckets:
                for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                    parameter.grad = view if next(flags) else None
        if refrozen or weights.unexpected is None:
            return Summed(refrozen, None)
        if not weighs:
            return Summed(False, 0.0)
        share = self._trailer[WEIGHT].where(self._trailer[UNEXPECTED] > 0, 1.0)
        return Summed(False, share.double() * weights.expected)

    def scale(self, factor: float | Tensor) -> None:
        if not isinstance(factor, Tensor):
            return super().scale(factor)
        for bucket in (*self._early, self._last):
            # With an axis, so that it is not first rounded to the type of narrow gradients.
            wide = torch.promote_types(bucket.values.dtype, torch.float32)
            bucket.values.mul_(factor.to(wide).view(1))

    def close(self) -> None:
        self._remove_hooks()

    def bytes_per_step(self) -> int:
        return ring_bytes(self.gradient_bytes, self.world.size)

    def arrived(self, number: int) -> None:
        """Takes note of a gradient of that bucket, and starts the buckets that are now complete."""
        if not self._is_listening:
            return
        if number < len(self._started):
            raise InputError(
                "a parameter got a gradient after its sum had begun, from a backward pass inside "
                "the backward pass. Give torch's checkpoint use_reentrant=False."
            )
        self._early[number].awaited -= 1
        self._start_complete_buckets()

    def _await_gradients_of(self, loss: Tensor) -> None:
        """Searches the graph only once a pass has left a parameter out, which cost the overlap."""
        reached = _leaves_of(loss) if self._searches else None
        for bucket in self._early:
            held = bucket.parameters
            bucket.awaited = len(held if reached is None else reached.intersection(map(id, held)))
        self._start_complete_buckets()

    def _start_complete_buckets(self) -> None:
        for bucket in self._early[len(self._started) :]:
            if bucket.awaited > 0:
                break
            with torch.no_grad():
                self._started.append(bucket.start_sum())


def _arrived(reducer: Buckets, number: int, _parameter: Tensor) -> None:
    reducer.arrived(number)


def _remove(hooks: list[torch.utils.hooks.RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()


def _grouped(parameters: list[nn.Parameter], total_bytes: int) -> list[list[nn.Parameter]]:
    """Returns the buckets' parameters, in the order in which a backward pass completes them."""
    groups: list[list[nn.Parameter]] = []
    filling: dict[torch.dtype, tuple[list[nn.Parameter], int]] = {}  # and the room that is left
    for parameter in parameters:
        group, room = filling.get(parameter.dtype, ([], 0))
        if room <= 0:
            is_small = not groups and total_bytes >= SINGLE_BUCKET_BYTES
            group, room = [], FIRST_BUCKET_BYTES if is_small else BUCKET_BYTES
            groups.append(group)
        group.append(parameter)
        filling[parameter.dtype] = group, room - parameter.nbytes
    return groups[::-1]


def _leaves_of(loss: Tensor) -> set[int]:
    """Returns the ids of the tensors in which its backward pass accumulates."""
    return {id(node.variable) for node in graph_of([loss]) if hasattr(node, "variable")}
