"""A world for a user's own loop, in which each collective first shows that all ranks are at it."""

import sys
from collections.abc import Callable, Iterable

from torch import Tensor

from ray_ddp.errors import InputError
from ray_ddp.parallel.world import Value, World


class LockstepWorld(World):
    """Raises InputError, with each one's `place`, where the ranks would wait for each other.

    Its collectives also work while the user's code is `alone`.
    """

    place: Callable[[], str] | None = None

    def all_gather_small(self, value: Value) -> list[Value]:
        if self.place is None or self.size == 1:
            return super().all_gather_small(value)
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals["__name__"] == World.__module__:
            caller = caller.f_back
        here = self.place(), caller.f_code.co_name
        if self.local:
            self.monitor.enter_collective()
            ranks = self.local.all_gather((here, value))
        else:
            ranks = super().all_gather((here, value))
        for rank, (place, _) in enumerate(ranks):
            if place != ranks[0][0]:
                raise InputError(
                    f"the workers have parted ways: rank 0 is at {ranks[0][0][0]}, and rank {rank} "
                    f"at {place[0]}. All must take the same steps and call the model alike, so do "
                    "not let that depend on the rank, the clock or a host's own files."
                )
        return [each for _, each in ranks]

    @property
    def _is_small(self) -> bool:
        return True  # since each rank's place is compared

    def meet(self) -> None:
        """Call before a collective that does not go through the world."""
        if self.place and self.size > 1:
            self.all_gather_small(None)

    def all_gather(self, value: Value) -> list[Value]:
        self.meet()
        return super().all_gather(value)

    def gather(self, value: Value) -> list[Value]:
        self.meet()
        with self.together():
            return super().gather(value)

    def broadcast(self, value: Value | None) -> Value:
        self.meet()
        with self.together():
            return super().broadcast(value)

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        self.meet()
        with self.together():
            super().broadcast_tensors(tensors)

    def _through_sockets(self, tensor: Tensor, tag: int) -> list[Tensor] | None:
        if (ranks := super()._through_sockets(tensor, tag)) is None:
            self.meet()
        return ranks
