"""--shard optimizer: each parameter has an owner, which updates it and sends it to the others."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint.partial import LocalShard, fetched
from ray_ddp.errors import refuse_inexact
from ray_ddp.parallel.dtensors import chunk_of
from ray_ddp.parallel.optimizers import parameters_of
from ray_ddp.parallel.reducers.base import GradientReducer, has_sparse_gradients
from ray_ddp.parallel.reducers.buckets import Buckets
from ray_ddp.parallel.sharding.base import Sharded
from ray_ddp.parallel.sharding.separable import is_known, refuse_inseparable, watching
from ray_ddp.utils import paging

BUCKET_BYTES = 8 << 20  # smaller parameters are sent together
NEEDS_ALL = (
    "Under --shard, an optimizer has no gradient or state for other workers' parameters. If its "
    "step needs them all, drop --shard."
)


class ShardedOptimizer(Sharded):
    """Every rank holds the whole model and its gradients, which the usual reducers sum."""

    def _new_reducer(self) -> GradientReducer:
        if self._sync != "auto" or has_sparse_gradients(self.trained):
            return super()._new_reducer()
        return Buckets(self.trained, self._world)  # the one that holds no second copy

    def check(self) -> None:
        refuse_inseparable(self.optimizers, by_rows=False)
        for optimizer in self.optimizers.named.values():  # some make their state at once
            for parameter in [p for p in optimizer.state if not self._is_own(p)]:
                del optimizer.state[parameter]

    @contextlib.contextmanager
    def updating(self, optimizers: Sequence[Optimizer], steps: bool = True) -> Iterator[None]:
        held = list(dict.fromkeys(p for each in optimizers for p in parameters_of(each)))
        changed = [p for p in held if p.grad is not None or not steps]
        # A step that joins parameters shows only on a rank that owns two of a group.
        groups = [set(g["params"]) & set(changed) for each in optimizers for g in each.param_groups]
        by_element = any(1 < len(g) == len({self._owners[p] for p in g}) for g in groups)
        hidden = {p: p.grad for p in held if not self._is_own(p)}
        for parameter in hidden:
            parameter.grad = None
        own = set(held) - hidden.keys()
        with (
            self._with_groups_alike([each for each in optimizers if not is_known(each)]),
            watching(optimizers, own, by_element, self._world, self._allow_inexact),
        ):
            yield
        for parameter, gradient in hidden.items():
            parameter.grad = gradient
        for optimizer in optimizers:
            for parameter in hidden:  # looking at it has made an empty one
                optimizer.state.pop(parameter, None)
        self._share(changed)

    def stored(self, parameter: Tensor, state: StateDict) -> object:
        return LocalShard(state)

    def share_of(self, parameter: Tensor, state: StateDict) -> StateDict:
        state = fetched(state, slice(None) if self._is_own(parameter) else slice(0))
        return state if self._is_own(parameter) else {}

    def as_stored(self, own: Tensor, like: Tensor) -> Tensor | LocalShard:
        """Each rank has all of a large weight, and stores only some rows of it."""
        if not (isinstance(like, nn.Parameter) and paging.is_large(like)):
            return own
        rows = chunk_of(len(own), self._world.rank, self._world.size)
        return LocalShard(own[rows].clone(), (rows.start, len(own)))  # torch saves a view's whole

    @contextlib.contextmanager
    def _with_groups_alike(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """Gives every rank the numbers that a step keeps in a group, such as its own count.

        A rank that owns none of a group's parameters may have passed it over.
        """
        groups = [group for each in optimizers for group in each.param_groups]
        before = _numbers_in(groups)
        try:
            yield
        except (AttributeError, KeyError, TypeError) as error:
            if optimizers:
                error.add_note(NEEDS_ALL)
            raise
        own = {place: n for place, n in _numbers_in(groups).items() if before.get(place) != n}
        ranks = self._world.all_gather_small(own) if groups else []
        for (index, key), number in {k: n for each in ranks for k, n in each.items()}.items():
            if len({repr(each[index, key]) for each in ranks if (index, key) in each}) > 1:
                refuse_inexact(
                    self._allow_inexact,
                    f"--shard cannot split an optimizer whose group[{key!r}] follows from all its "
                    "parameters. Drop --shard, or use an optimizer such as AdamW.",
                )
            groups[index][key] = number

    def _is_own(self, parameter: Tensor) -> bool:
        return self._owners[parameter] == self._world.rank

    @functools.cached_property
    def _owners(self) -> dict[Tensor, int]:
        """The largest first, each to the rank that has least. Frozen ones may be trained later."""
        frozen, owners = set(self._frozen_at_start), dict[Tensor, int]()
        for group in ([p for p in self._parameters if p not in frozen], self._frozen_at_start):
            loads = [0] * self._world.size
            for parameter in sorted(group, key=Tensor.numel, reverse=True):
                # From the last rank on, since rank 0 has more to do.
                owner = owners[parameter] = min(reversed(range(len(loads))), key=loads.__getitem__)
                loads[owner] += parameter.numel()
        return owners

    @torch.no_grad()
    def _share(self, parameters: Sequence[Tensor]) -> None:
        """Gives every rank each owner's values."""
        world = self._world
        world.monitor.enter_collective()
        by_owner = sorted(parameters, key=self._owners.__getitem__)
        for owner, owned in itertools.groupby(by_owner, key=self._owners.__getitem__):
            for bucket in _buckets(list(owned)):
                if len(bucket) == 1 and bucket[0].is_contiguous():
                    dist.broadcast(bucket[0].view(-1).view(torch.uint8), owner)
                    continue
                flat = torch.cat([parameter.reshape(-1) for parameter in bucket])
                dist.broadcast(flat.view(torch.uint8), owner)
                parts = flat.split([parameter.numel() for parameter in bucket])
                for parameter, part in zip(bucket, parts, strict=True):
                    parameter.copy_(part.view(parameter.shape))
        torch.autograd.graph.increment_version(parameters)  # a model may renew a cache by it


def _numbers_in(groups: Sequence[StateDict]) -> dict[tuple[int, str], float]:
    pairs = (((index, key), value) for index, g in enumerate(groups) for key, value in g.items())
    return {place: value for place, value in pairs if isinstance(value, int | float)}


def _buckets(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    by_type = sorted(parameters, key=lambda p: (str(p.dtype), p.nbytes))
    for _, alike in itertools.groupby(by_type, key=lambda p: p.dtype):
        bucket, size = list[Tensor](), 0
        for parameter in alike:
            if bucket and size + parameter.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(parameter)
            size += parameter.nbytes
        yield bucket
