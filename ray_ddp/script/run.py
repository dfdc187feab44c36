"""What `ray_ddp.start` returns."""

import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsFloat, TypeVar

from torch import Tensor

from ray_ddp.callback import StateDict
from ray_ddp.errors import InputError
from ray_ddp.events import RunOutcome
from ray_ddp.loop.run import Reporter
from ray_ddp.recipe import Batch
from ray_ddp.report.run_log import RunLog
from ray_ddp.script import frames
from ray_ddp.script.backward import Backward
from ray_ddp.script.loops import Items, Loops
from ray_ddp.script.position import PART, Kind, Position
from ray_ddp.script.records import Launch, Records
from ray_ddp.script.registry import OnDevices, Registry
from ray_ddp.script.shared_loader import Sharing, source_of
from ray_ddp.script.sources import Range
from ray_ddp.script.splitting import ModuleSplitter
from ray_ddp.script.switches import ChangingNumbers
from ray_ddp.script.variables import STATE

Item = TypeVar("Item")


class ScriptRun(Reporter):
    """One rank's view of a run with your own loop.

    Attributes:
        state: A dict of tensors and plain values that is saved, and that `start` restores.
        step, epoch: The number of steps finished; and the epoch under way, counted from 1.
        rank, world_size, device: This worker's place.

    Methods:
        epochs, batches, steps, backward, log, log_text, log_image, stop, barrier
    """

    def __init__(self, launch: Launch, named: Mapping[str, object], package: str) -> None:
        config, world = launch.config, launch.world
        self._world, self._package, self._thread = world, package, threading.get_ident()
        self.rank, self.world_size, self.device = world.rank, world.size, world.device
        self._is_trial = config.trial is not None
        self.state: dict[str, Any] = {}
        world.place = self._place
        self.registry = registry = Registry(named, config, world)
        self._records = records = Records(launch, registry)
        super().__init__(records.progress, records.next_row)
        given = registry, records, world, self.state, package, config.allow_inexact
        self._position = position = Position(*given)
        records.add(STATE, OnDevices(_Dict(self.state), world.device))
        records.add(PART, position)
        records.add("restless", changing := ChangingNumbers(records.progress))
        position.generators.load_state_dict(world.broadcast(position.generators.state_dict()))
        records.open()
        micro = config.micro_batch_size
        self.splitter = splitter = ModuleSplitter(
            registry.trained, world, micro, config.compile, changing
        )
        self._backward = Backward(registry, splitter, config, world)
        self._sharing = sharing = Sharing(world, splitter.rows_of)
        self.loops = Loops(launch, registry, records, position, splitter, sharing, self.send_media)

    @property
    def epoch(self) -> int:
        """The epoch under way, counted from 1."""
        return self._records.epoch

    def epochs(self, *bounds: int) -> Items[int]:
        """Is `range` for the loop around the steps. The run is saved after each epoch."""
        return self._range(Kind.EPOCHS, bounds)

    def steps(self, *bounds: int) -> Items[int]:
        """Is `range` for a loop that makes its own batches. Each item is a step."""
        return self._range(Kind.STEPS, bounds)

    def batches(self, loader: Iterable[Item]) -> Items[Item]:
        """Gives each worker the loader's whole batches. Of a DataLoader it reads only its share.

        Each batch is a step, once the loop has taken a gradient. So it serves validation too.
        """
        if not isinstance(loader, Iterable):
            raise InputError(
                f"run.batches takes a DataLoader or another iterable, not {loader!r}. For a number "
                "of steps, use run.steps."
            )
        items: Batch = loader.wrapped if isinstance(loader, Items) else loader
        return Items(
            items, lambda: self.loops.iterate(Kind.BATCHES, source_of(items, self._sharing))
        )

    def backward(self, function: Callable[..., Tensor], batch: Batch) -> Tensor:
        """Is `function(batch).backward()`, with each worker taking only its own samples' loss.

        The function may also take `(model, batch)`. Returns the whole batch's loss, detached.
        """
        if self._sharing.keeps_rows is None:
            self._sharing.keeps_rows = True
        return self._backward(function, batch, self.step)

    def log(self, name: str, value: SupportsFloat) -> None:
        """Puts a number into the next logged row. A sweep takes the `val_*` for an evaluation."""
        super().log(name, value)
        if self._is_trial and name.startswith("val_") and self._position.has_arrived:
            self._records.new_scores[name] = self.next_row[name]

    def barrier(self) -> None:
        """Waits for all workers, as for a file that rank 0 writes and all will read."""
        self._world.meet()

    def stop(self) -> None:
        """Finishes the run after this step, and ends its loops. Any rank may call it."""
        self.loops.is_asked_to_end = True

    def finish(self) -> RunOutcome:
        """Is for the launcher, once the script has ended."""
        self._thread = 0
        self._world.meet()
        if not self.loops.stop:
            self._position.require_arrival()
            self.send_media()
        return self._records.finish(
            self.loops.stop, self._backward.sync or self.splitter.shared.sync
        )

    def _sink(self) -> RunLog:
        return self._records.log if self._position.has_arrived else RunLog()

    def _range(self, kind: Kind, bounds: tuple[int, ...]) -> Items[int]:
        try:
            items = range(*bounds)
        except TypeError:
            raise InputError(
                f"run.{kind} takes whole numbers, as range does, not {bounds}."
            ) from None
        return Items(items, lambda: self.loops.iterate(kind, Range(items)))

    def _place(self) -> str:
        """A GPU's backward pass runs on another thread."""
        is_own = threading.get_ident() == self._thread
        top = sys._getframe() if is_own else sys._current_frames().get(self._thread)
        frame = top and next(frames.users_frames(self._package, top), None)
        return frames.line_of(frame) if frame else "the end of the script"


class _Dict:
    def __init__(self, values: StateDict) -> None:
        self._values = values

    def state_dict(self) -> StateDict:
        return dict(self._values)

    def load_state_dict(self, state: StateDict) -> None:
        self._values.update(state)
