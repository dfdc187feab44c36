"""Lets a sweep follow a launch, and decide after each evaluation whether the run goes on."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ray_ddp.events import Evaluated, Event

if TYPE_CHECKING:
    from ray_ddp.launch.ray.driver_process import DriverProcess

QUIET_SECONDS = 0.5


@dataclass
class Steering:
    """The ranks wait at an evaluation until its step is allowed, or the run is to stop."""

    events: queue.SimpleQueue[Event | None] = field(default_factory=queue.SimpleQueue)
    allowed_step: int = 0
    stops: bool = False
    # Those of the sweep's process, for which the trial's process launches.
    driver: "DriverProcess | None" = None
    fork_server: str | None = None

    @contextlib.contextmanager
    def by(self, goes_on: Callable[[Event | None], bool]) -> Iterator[None]:
        """Has a thread call the function with each event, and with None while there is none.

        The run is stopped once the function returns False or raises. The block ends when the
        function has had all events, and then raises what that has raised.
        """
        raised: list[BaseException] = []

        def follow() -> None:
            try:
                for event in self._events():
                    if not goes_on(event):
                        self.stops = True
                    elif isinstance(event, Evaluated) and not self.stops:
                        self.allowed_step = max(self.allowed_step, event.step)
            except BaseException as error:  # Tune stops a trial with SystemExit
                raised.append(error)
                self.stops = True

        thread = threading.Thread(target=follow, name="steering", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.events.put(None)
            thread.join()
            if raised:
                raise raised[0] from None

    def _events(self) -> Iterator[Event | None]:
        while True:
            try:
                if (event := self.events.get(timeout=QUIET_SECONDS)) is None:
                    return
            except queue.Empty:
                event = None
            yield event
