"""What a model does in `forward` besides computing, which the loop must make room for."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ray_ddp.data.sampler import Lockstep
from ray_ddp.parallel.buffers import NormLayer
from ray_ddp.parallel.checksum import checksum
from ray_ddp.parallel.reducers.base import graph_of
from ray_ddp.parallel.trained import TrainedModules

ANY_SHAPE = ("allreduce", "all_reduce", "broadcast", "barrier", "wait_tensor")
MAX_WATCHED_BYTES = 64 << 20  # of a parameter; a larger one is known by its version alone


@dataclass
class Habits:
    lockstep: Lockstep | None = None
    once_a_step: set[str] = field(default_factory=set)  # tensors that advance whatever the batch
    own_buffers: set[str] = field(default_factory=set)  # those that follow the samples
    remembers: bool = False  # whether a pass's result depends on the pass before
    sets_momentum: bool = False  # whether a pass changes a norm layer's momentum on its way
    reentrant: bool = False  # whether its backward pass starts others


class _Collectives(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        if "c10d" in func.namespace:
            self.names.add(func.name())
        return func(*args, **(kwargs or {}))


def lockstep_of(run_pass: Callable[[], object]) -> Lockstep | None:
    """Tells what the collectives in a pass need. Every rank must call it with the same batch."""
    with _Collectives() as seen, contextlib.suppress(Exception):  # not every op runs under a mode
        run_pass()
    if not seen.names:
        return None
    any_shape = all(any(kind in name for kind in ANY_SHAPE) for name in seen.names)
    return Lockstep.SPLIT if any_shape else Lockstep.EQUAL


def is_reentrant(outputs: Sequence[Tensor]) -> bool:
    """Tells whether the graph holds a reentrant activation checkpoint."""
    return any("Checkpoint" in node.name() for node in graph_of(outputs))


@contextlib.contextmanager
def changes_to(trained: TrainedModules) -> Iterator[dict[str, int]]:
    """Fills the dict with a checksum of each buffer or parameter that the block writes.

    Norm layers are left out, and so are tensors that are made or resized, which are caches.
    """

    def marks() -> dict[str, tuple[torch.Size, tuple[int, int, int]]]:
        return {
            f"{prefix}.{name}": (t.shape, (id(t), t._version, _sum(t)))
            for prefix, layer in trained.named_modules()
            if prefix and not isinstance(layer, NormLayer)
            for name, t in (
                *layer.named_buffers(recurse=False),
                *layer.named_parameters(recurse=False),
            )
        }

    before, changed = marks(), dict[str, int]()
    yield changed
    for name, (shape, mark) in marks().items():
        if name in before and before[name][0] == shape and before[name][1] != mark:
            changed[name] = mark[2]


def _sum(tensor: Tensor) -> int:
    skipped = isinstance(tensor, torch.nn.Parameter) and tensor.nbytes > MAX_WATCHED_BYTES
    return 0 if skipped else checksum([tensor])
