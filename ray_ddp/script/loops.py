"""A script's loops. Between their items the run counts, logs, saves and stops."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import torch

from ray_ddp.check.ladder import STEADY_STEPS, is_power_of_four
from ray_ddp.checkpoint.clock import Due
from ray_ddp.data import nested
from ray_ddp.data.cutting import count_samples
from ray_ddp.data.streams.entropy import derived_entropy
from ray_ddp.errors import InputError
from ray_ddp.events import StopReason
from ray_ddp.loop.sync_point import agreed_stop
from ray_ddp.monitor import WARM_UP_SECONDS
from ray_ddp.recipe import Batch
from ray_ddp.script import frames
from ray_ddp.script.advice import Advice
from ray_ddp.script.bytecode import flow_of
from ray_ddp.script.position import Kind, Loop, Position
from ray_ddp.script.records import Launch, Records
from ray_ddp.script.registry import Registry
from ray_ddp.script.scattered import is_scattered
from ray_ddp.script.shared_loader import SharedLoader, Sharing
from ray_ddp.script.sources import Source
from ray_ddp.script.splitting import ModuleSplitter, Scope
from ray_ddp.utils.device import send

Item = TypeVar("Item")
SCOPES = {Kind.SCRIPT: Scope.NONE, Kind.EPOCHS: Scope.TRAINING}
FIRST_LOOKS = (1, 4)  # steps after which it looks for what no checkpoint could hold
COMPARE_EVERY = 64  # steps, after the first few, at which the ranks compare their inputs


class LeaveScript(SystemExit):
    """Ends a script whose run has stopped. The script's own `except Exception` lets it pass."""


class Items(Generic[Item]):
    """What `run.epochs`, `run.steps` and `run.batches` return. It passes for what it wraps."""

    def __init__(self, wrapped: object, begin: Callable[[], Iterator[Item]]) -> None:
        self.wrapped, self._begin = wrapped, begin

    def __iter__(self) -> Iterator[Item]:
        return self._begin()

    def __len__(self) -> int:
        return len(self.wrapped)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Batch:
        if name.startswith("__") or name == "wrapped":
            raise AttributeError(name)
        return getattr(self.wrapped, name)


class Loops:
    """Every rank must go through the same. `after_item` is called where a step or an epoch ends."""

    def __init__(
        self,
        launch: Launch,
        registry: Registry,
        records: Records,
        position: Position,
        splitter: ModuleSplitter,
        sharing: Sharing,
        after_item: Callable[[], None],
    ) -> None:
        self._config, self._world, self._after_item = launch.config, launch.world, after_item
        self._registry, self._records = registry, records
        self._position, self._splitter = position, splitter
        self.stop: StopReason | None = None
        self.is_asked_to_end = False  # on this rank
        self.is_over = False  # whether it has taken its last step, by --max-steps or `run.stop`
        self._installed, self._stretch = contextlib.ExitStack(), contextlib.ExitStack()
        self._checked: dict[tuple[object, int], bool] = {}  # whether each loop has an `enumerate`
        self._in_item: dict[Loop, int] = {}  # with the samples of the item
        self._steps_taken, self._began = 0, 0.0
        self._has_called = False  # the model, in this epoch and outside its steps
        self._calls_seen = 0
        self._advice = Advice(launch.world, splitter, sharing)
        self._marks: list[object] = []  # of training, as the latest loop began
        self._have_differed = False  # the ranks' generators, at their last meeting

    def iterate(self, kind: Kind, source: Source) -> Iterator[Batch]:
        """Yields the source's items from where the run stood."""
        position, consumers = self._position, frames.consumers()
        self._leave_if_stopped()
        stack = list(frames.stack())
        while len(position.loops) > 1 and not position.loops[-1].is_running(stack):
            self._close(position.loops[-1])
        if position.loops[-1].kind in (Kind.STEPS, Kind.BATCHES):  # so it is a part of one step
            yield from self._only_shared(source)
            return
        if self.is_over and kind is not Kind.BATCHES:
            self._leave_unfinished_epoch()
            return
        frame = consumers[-1]
        # A validation loop is told apart, since the way to a saved step may leave one out.
        size = f" of {source.length} with gradients {torch.is_grad_enabled()}" * (
            kind is Kind.BATCHES
        )
        name = position.loops[-1].name_for(f"run.{kind} in {frame.f_code.co_qualname}{size}")
        loop = Loop(kind, name, source, consumers, frame.f_lasti, trains=kind is not Kind.BATCHES)
        del stack, frame, consumers
        if (items := self._open(loop)) is None:
            return
        try:
            self._marks, held = self._registry.marks_of_training(), dict(self._records.next_row)
            self._began = time.perf_counter()
            while not (self.is_over and loop.trains):
                if (item := self._next(source, items)) is items:
                    break
                if loop not in position.loops:
                    yield item
                    continue
                self._begin_item(loop, item)
                yield item
                del item
                if loop in position.loops:
                    self._end_item(loop, held)
            if self.is_over and loop.trains and loop.index != source.length:
                self._leave_unfinished_epoch(loop)
        finally:
            if loop in position.loops:
                self._close(loop)

    def begin(self) -> None:
        """Call as the run starts."""
        self._enter_stretch("start")

    def end(self) -> None:
        """Call when the script has ended, in whatever way."""
        for loop in self._position.loops[:0:-1]:
            self._close(loop)
        self._installed.close()
        self._stretch.close()

    def _only_shared(self, source: Source) -> Iterator[Batch]:
        with self._splitter.suspended():
            items = source.open(0, (self._splitter.next_key(),))
        while (item := self._next(source, items)) is not items:
            self._world.monitor.advance()
            yield item

    def _next(self, source: Source, items: Iterator[Batch]) -> Batch:
        """Returns the next item, or else the iterator itself."""
        with (
            self._splitter.suspended()
            if isinstance(source, SharedLoader)
            else contextlib.nullcontext()
        ):
            item = next(items, items)
        if self._registry.moves_batches and item is not items:
            device = self._world.device
            return nested.map_tensors(
                lambda t: t.to(device) if is_scattered(t) else send(t, device), item
            )
        return item

    def _open(self, loop: Loop) -> Iterator[Batch] | None:
        """Returns None for a loop that an earlier launch has finished."""
        position, outer = self._position, self._position.loops[-1]
        if outer.kind is Kind.SCRIPT:
            self._installed.enter_context(self._splitter.installed())
        position.meet_first_loop(loop.source.items)
        if position.skips(loop):
            self._records.row_is_due = True
            self._leave(outer)
            return None
        self._agree(Due.NO)
        self._has_called |= self._splitter.calls > self._calls_seen
        # On the way back here the model would have later weights, and make other data.
        is_made = self._has_called and not position.variables.was_there(loop.source.items)
        is_made = is_made and loop.kind is Kind.BATCHES and outer.kind is Kind.EPOCHS
        loop.is_saveable = outer.is_saveable and not is_made
        key = self._config.seed, self._records.progress.step, loop.name
        had_arrived = position.has_arrived
        with self._splitter.suspended():
            items = position.open(loop, key)
        if loop.trains:
            self._check_form(loop)
        if position.has_arrived and not had_arrived and self._is_at_limit():
            self._end_early()
        if position.has_arrived and not (had_arrived and self._advice.versions):
            self._advice.versions = {p: p._version for p in self._registry.trained.parameters()}
        self._enter_stretch("begin")
        return items

    def _begin_item(self, loop: Loop, item: Batch) -> None:
        records = self._records
        if loop.trains and self._position.has_arrived:
            self._go_on(dict(records.next_row))
        if loop.kind is Kind.EPOCHS:
            records.epoch, self._has_called = loop.index + 1, False
            self._calls_seen = self._splitter.calls
            self._position.begin_epoch(loop)
        self._in_item[loop] = count_samples(item) or 0
        self._enter_stretch("item")

    def _end_item(self, loop: Loop, held: dict[str, float]) -> None:
        """`held` is what the next row had as the loop began."""
        position, records, config = self._position, self._records, self._config
        self._leave_if_stopped()
        while position.loops[-1] is not loop:
            self._close(position.loops[-1])
        self._world.monitor.advance()
        if not loop.trains and self._registry.marks_of_training() != self._marks:
            if self.is_over:
                self._advice.note(
                    "Note: the run is over, and the script is left since it would train on."
                )
                raise LeaveScript(0)
            self._check_form(loop)
            loop.trains = True
            position.require_arrival()
            self._go_on(held)
        is_step = self._count(loop)
        if not loop.trains or self.is_over:
            return
        position.require_arrival()
        records.begin()
        step, ends_epoch = records.progress.step, not is_step
        ends = ends_epoch or (loop.index == loop.source.length and len(position.loops) == 2)
        records.row_is_due |= ends_epoch
        self._after_item()
        stop, position.has_ended, wants_save, has_scores = self._agree(records.wants_save())
        is_last = self._is_at_limit()
        if has_scores:  # after the outermost loop's last item, a stop would save no work
            is_final = is_last or (loop.index == loop.source.length and len(position.loops) == 2)
            verdict = records.report_scores()
            stop = stop if is_final else stop or verdict
        by_count = config.checkpoint_every and step % config.checkpoint_every == 0
        is_needed = bool(stop or is_last or (ends and loop.index == loop.source.length))
        due = Due.REGULAR if is_needed or ends or by_count else wants_save
        if loop.is_saveable and due:
            records.save(ends_epoch, skippable=not is_needed, is_interim=due is Due.INTERIM)
            position.refuse_loss()
            self._began = time.perf_counter()
        elif loop.is_saveable and is_step and self._steps_taken in FIRST_LOOKS:
            position.state_dict()
            position.refuse_loss()
        if is_step:
            self._prepare_step(step)
        if is_last:
            self._end_early()
        elif stop and loop.is_saveable:
            self.stop = stop
            self._leave_if_stopped()
        elif stop:
            self._advice.note(
                "Note: the model has made this epoch's batches, so the run stops after it."
            )

    def _go_on(self, row: dict[str, float]) -> None:
        """Call as new work begins, with what has been logged since the last row."""
        records = self._records
        records.begin()
        if records.row_is_due:
            records.write_row(records.progress.step, row)

    def _count(self, loop: Loop) -> bool:
        """Ends the loop's item, and tells if that was a step. So is an epoch that has had none."""
        samples, loop.index = self._in_item.pop(loop), loop.index + 1
        has_steps, now = loop.kind is Kind.EPOCHS and loop.finished, time.perf_counter()
        if is_step := loop.trains and not (has_steps or self.is_over or self.stop):
            self._steps_taken += 1
            self._records.count_step(samples, now - self._began)
        self._began = now
        return is_step

    def _close(self, loop: Loop) -> None:
        """Uses no collective, since an exception may be what ends the loop."""
        position = self._position
        while position.loops[-1] is not loop:
            self._close(position.loops[-1])
        if loop in self._in_item:  # a `break`
            loop.trains = loop.trains or self._registry.marks_of_training() != self._marks
            self._count(loop)
        self._records.row_is_due |= loop.trains
        if loop.trains:
            self._calls_seen = self._splitter.calls
        position.close(loop)
        self._leave(position.loops[-1])

    def _leave(self, outer: Loop) -> None:
        if outer.kind is Kind.SCRIPT:
            self._installed.close()
        self._enter_stretch("after")

    def _enter_stretch(self, event: str) -> None:
        """Sets up the script's code that follows, up to the next loop or item."""
        loops, monitor = self._position.loops, self._world.monitor
        place = [each for loop in loops for each in (loop.name, loop.index)]
        key = self._config.seed, *place, len(loops[-1].finished), event
        self._splitter.move_to(*key)
        self._splitter.scope = scope = SCOPES.get(loops[-1].kind, Scope.ALL)
        self._stretch.close()
        self._stretch.enter_context(derived_entropy(*key))
        # Only a step must end within --timeout. The code around it may take as long as it needs.
        if scope is not Scope.ALL or not loops[-1].index or not self._steps_taken:
            self._stretch.enter_context(
                monitor.extend_timeout(WARM_UP_SECONDS if scope is Scope.ALL else math.inf)
            )

    def _agree(self, wants_save: Due) -> tuple[StopReason | None, bool, Due, bool]:
        """Tells whether to stop, to finish, to save and to report scores.

        Every rank also gets rank 0's generators. They differ after code that only rank 0 runs, and
        that is the script as it was.
        """
        world, generators = self._world, self._position.generators
        digest = generators.digest() if world.size > 1 else 0
        has_scores = bool(self._records.new_scores)
        own = world.monitor.stop_request, self.is_asked_to_end, wants_save, digest, has_scores
        stops, ends, saves, digests, scored = zip(*world.all_gather_small(own), strict=True)
        self._have_differed = len(set(digests)) > 1
        if self._have_differed:
            generators.load_state_dict(world.broadcast(generators.state_dict()))
            self._splitter.verifies = True
        return agreed_stop(list(stops)), any(ends), saves[0], scored[0]

    def _prepare_step(self, step: int) -> None:
        splitter, taken = self._splitter, self._steps_taken
        splitter.verifies = taken < 4 or step % COMPARE_EVERY == 0 or self._have_differed
        if is_power_of_four(step + 1) and step + 1 >= STEADY_STEPS:
            splitter.check_again()
        self._advice.after_step(taken)

    def _check_form(self, loop: Loop) -> None:
        """Raises InputError if a resume could not put the loop's own iterator where it stood."""
        site, line = (loop.consumers[-1].f_code, loop.head), frames.line_of(loop.consumers[-1])
        if site not in self._checked:
            own = (frame for frame in loop.consumers if frame in self._position.users_frames())
            if not all(flow_of(frame.f_code).is_loop(frame.f_lasti) for frame in own):
                raise InputError(
                    f"{line} takes an item of run.{loop.kind} with next(), and a resume could not "
                    f"go on there. Write `for ... in run.{loop.kind}(...)`."
                )
            kinds = [type(each) for each in frames.wrappers_of(loop.consumers)]
            if other := [kind.__name__ for kind in kinds if kind not in frames.HARMLESS]:
                raise InputError(
                    f"{line} has {other[0]} around run.{loop.kind}, which would start afresh at a "
                    f"resume. Put it inside, as in run.batches({other[0]}(...)), or use enumerate."
                )
            self._checked[site] = enumerate in kinds
        loop.counts = self._checked[site]

    def _is_at_limit(self) -> bool:
        limit = self._config.max_steps or math.inf
        return self._position.has_ended or self._records.progress.step >= limit

    def _end_early(self) -> None:
        """The loops that train end, and the script goes on after them."""
        self._records.save_weights()
        self.is_over = True

    def _leave_unfinished_epoch(self, cut_short: Loop | None = None) -> None:
        """The rest of its body could replace a file that a resume needs, such as the best model."""
        outer = (each for each in self._position.loops if each is not cut_short)
        # A pass over a loader is an epoch also where a plain `range` counts the passes.
        is_pass = cut_short and cut_short.kind is Kind.BATCHES and cut_short.source.length
        is_inside = is_pass or any(each.kind is Kind.EPOCHS for each in outer)
        if is_inside and not self._position.has_ended:
            self._advice.note(
                "Note: --max-steps falls inside an epoch, so the script is left there. Its "
                "remaining code runs if the limit is an epoch's last step."
            )
            raise LeaveScript(0)

    def _leave_if_stopped(self) -> None:
        if self.stop:
            is_signal = self.stop is not StopReason.PREEMPTED
            raise LeaveScript(128 + self.stop.signal_number if is_signal else 0)
