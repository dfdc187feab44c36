"""All that the engine knows of whatever launched it."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from ray_ddp.events import Event, StopReason

WARM_UP_SECONDS = 1800.0  # allowed for a first pass, which may compile or start loader processes

Value = TypeVar("Value")


class Monitor(Protocol):
    """Watches one rank. No method waits for the terminal."""

    @property
    def stop_request(self) -> StopReason | None:
        """What this rank has been asked. Ranks may hear it at different steps."""

    @property
    def pauses(self) -> int:
        """How often `advance` has waited for a suspended launch."""

    def emit(self, event: Event) -> None:
        """Sends an event towards the user."""

    def begin_training(
        self, can_rescue: Callable[[], bool], is_writing: Callable[[], bool]
    ) -> None:
        """Call before the first step. From then on a stop or a restart waits for a save."""

    def advance(self) -> None:
        """Call after each piece of work. A run in which no rank does so counts as stuck.

        It waits while the launch is suspended, and raises PeerLost once a rescue has begun.
        """

    def enter_collective(self) -> None:
        """Call before each collective. In a stuck run, the rank with the fewest is the cause."""

    def extend_timeout(self, seconds: float = math.inf) -> contextlib.AbstractContextManager[None]:
        """Allows the block that much longer than --timeout without progress."""

    def gather(self, name: str, value: Value, sources: Iterable[int]) -> list[Value]:
        """Waits for all ranks, and returns these ones' JSON values. Any thread may call it."""

    def await_verdict(self, step: int) -> StopReason | None:
        """Waits until a sweep lets the run go on after that step, or the run is asked to stop."""

    def offer_rescue(self, error: BaseException, step: int) -> bool:
        """Reports what ended this rank's training, and waits to hear if it is to save that step."""

    def end_rescue(self, saved: bool) -> None:
        """Call once the step is stored, or cannot be."""


class NullMonitor:
    """The monitor of a process that nobody watches."""

    stop_request: StopReason | None = None
    pauses = 0

    def emit(self, event: Event) -> None:
        pass

    def begin_training(
        self, can_rescue: Callable[[], bool], is_writing: Callable[[], bool]
    ) -> None:
        pass

    def gather(self, name: str, value: Value, sources: Iterable[int]) -> list[Value]:
        return [value for _ in sources]

    def await_verdict(self, step: int) -> StopReason | None:
        return None

    def offer_rescue(self, error: BaseException, step: int) -> bool:
        return False

    def end_rescue(self, saved: bool) -> None:
        pass

    def advance(self) -> None:
        pass

    def enter_collective(self) -> None:
        pass

    def extend_timeout(self, seconds: float = math.inf) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
