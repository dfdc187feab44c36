"""Scores a model on a validation set: spread over the ranks, each sample exactly once."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import nn

from ray_ddp.check.ladder import Ladder
from ray_ddp.data import nested
from ray_ddp.data.lengths import Lengths
from ray_ddp.data.loader import Loader
from ray_ddp.data.reorder import joined_in_order
from ray_ddp.data.sampler import Batching, MicroBatch, evaluation_rounds
from ray_ddp.engine.accumulate import weighed
from ray_ddp.engine.calls import SeededBySlot, SplitCalls
from ray_ddp.engine.kernels import Shapes
from ray_ddp.engine.method import By, Method, Rung, Weighting
from ray_ddp.engine.metrics import Entry, MetricAccumulator, added, joined, means
from ray_ddp.engine.objective import NOTHING, Objective, StepOutput, Supervised
from ray_ddp.events import StopReason
from ray_ddp.loop.function_metrics import FunctionMetrics
from ray_ddp.loop.generation import Generation, answer_micro_batches
from ray_ddp.loop.sync_point import agreed_stop
from ray_ddp.loop.whole_set import Part, WholeSet
from ray_ddp.monitor import WARM_UP_SECONDS
from ray_ddp.parallel.strategy import DIRECTLY, Strategy
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.utils.device import is_gpu

Observer: TypeAlias = Callable[[MicroBatch, StepOutput], None]
MAX_UNREAD = 256  # batches whose results stay on a GPU, since reading them waits for it
UNCHECKED = Weighting(By.SAMPLES)


@dataclass(frozen=True)
class Validation:
    """How a data set is scored."""

    objectives: Mapping[str, Objective]
    whole_set: WholeSet | None  # set if a `score` or a metric object needs the outputs in order
    batching: Batching
    # Takes what runs an objective on a batch, and returns how the outputs and targets join.
    layout: Callable[[Callable[..., StepOutput]], nested.Layout]
    ladder: Ladder | None = None  # without one, a loss is taken for a mean over samples
    lengths: Lengths | None = None
    strategy: Strategy | None = None  # set if each pass is a collective
    dummy: Batch = None  # for a rank that then has no samples
    allows_inexact: bool = False
    generation: Generation | None = None


class Taken(NamedTuple):
    """What the passes on some micro-batches gave."""

    entries: list[Entry]
    parts: list[Part]  # only if a metric or a score needs the outputs
    fits: bool  # whether the method was right for each


class Evaluator:
    """A loss that is a mean is that of the whole set, and any other the mean over whole batches."""

    def __init__(
        self, validation: Validation, load: Callable[[Sequence[MicroBatch]], Loader], world: World
    ) -> None:
        """`load` makes a loader of the validation set."""
        self._validation, self._load, self._world = validation, load, world
        self._objectives = {name: copy.copy(each) for name, each in validation.objectives.items()}
        self._functions: FunctionMetrics | None = None
        for each in self._objectives.values():
            if isinstance(each, Supervised) and each.metrics:
                self._functions = FunctionMetrics(each.metrics, world, validation.allows_inexact)
                each.metrics = {}
        self._layout: nested.Layout | None = None
        self._lengths = validation.lengths
        self._loaded: tuple[Batching, list[MicroBatch | None], Loader] | None = None
        self._extra_seconds, self._shapes = WARM_UP_SECONDS, Shapes(world.device)
        self.entries: list[Entry] = []  # of the last evaluation's passes, on all ranks
        self.shown = ""  # a few of its generated answers

    @torch.no_grad()
    def evaluate(self, model: nn.Module, observe: Observer) -> dict[str, float] | StopReason:
        """Returns the `val_` scores, or the reason if a stop cut any rank short.

        Every rank must call it, with the model in evaluation mode, and gets the same result.
        `observe` sees this rank's batches.
        """
        ladder = self._validation.ladder
        with self._world.monitor.extend_timeout(self._extra_seconds):
            if ladder and (
                self._extra_seconds or any(o.is_users for o in self._objectives.values())
            ):
                ladder.check(0)
            if self._layout is None and (self._functions or self._validation.whole_set):
                self._layout = self._validation.layout(self._run)
            while (scores := self._take_all(model, observe)) is None:
                observe = lambda *_: None  # noqa: E731
        self._extra_seconds = 0.0
        return scores if isinstance(scores, StopReason) else self._with_generated(model, scores)

    @torch.no_grad()
    def take(
        self,
        model: nn.Module,
        method: Method,
        batches: Iterable[tuple[MicroBatch, Batch]],
        observe: Observer,
    ) -> Taken:
        """Takes some micro-batches of the `cut`, for a caller that puts the scores together."""
        batching, metrics, parts, self._fits = self.cut(method), MetricAccumulator(), [], True
        for micro, batch in batches:
            part = self._take(model, method, batching, micro, batch, metrics, observe)
            if part and (self._functions or self._validation.whole_set):
                parts.append(part._replace(pair=nested.to_cpu(part.pair)))
        return Taken(metrics.take(), parts, self._fits)

    def cut(self, method: Method) -> Batching:
        """Returns how that method has the set cut. No micro-batch spans two of its batches."""
        validation, batching = self._validation, self._validation.batching
        if method.rung is not Rung.ACCUMULATE:  # each rank takes whole batches
            return dataclasses.replace(batching, micro_batch_size=batching.batch_size)
        if validation.whole_set or any(w.by is By.SUM for w in method.weightings.values()):
            return batching
        return dataclasses.replace(batching, batch_size=batching.samples)

    def _with_generated(
        self, model: nn.Module, scores: dict[str, float]
    ) -> dict[str, float] | StopReason:
        generation, cut = self._validation.generation, self._validation.batching
        if generation is None:
            return scores
        micros = answer_micro_batches(cut.samples, generation.most, cut.micro_batch_size)
        found = generation.run(model, micros, self._load, self._world, self._validation.strategy)
        if isinstance(found, StopReason):
            return found
        self.shown = found.shown
        return scores | {f"val_{name}": value for name, value in found.scores.items()}

    def close(self) -> None:
        if self._loaded:
            self._loaded[2].close()

    def _take_all(
        self, model: nn.Module, observe: Observer
    ) -> dict[str, float] | StopReason | None:
        """Goes through the set. Returns None if it has found that it must do so in another way."""
        world, validation, functions = self._world, self._validation, self._functions
        whole_set, ladder, layout = validation.whole_set, validation.ladder, self._layout or {}
        method = ladder.method if ladder else Method()
        batching, rounds, loader = self._rounds(method)
        batches, metrics = iter(loader), MetricAccumulator()
        entries: list[Entry] = []
        stop, scores, self._fits, can_reorder = None, dict[str, float](), True, True
        for each in filter(None, (functions, whole_set)):
            each.reset()  # type: ignore[attr-defined]
        for number, planned in enumerate(rounds, 1):
            stop = world.monitor.stop_request
            if whole_set or validation.strategy:
                stop = world.combine(stop, agreed_stop)
            if stop:
                break
            micro, batch = next(batches) if planned else (None, None)
            with world.alone():
                part = self._take(model, method, batching, micro, batch, metrics, observe)
                if part and (functions or whole_set) and not _can_reorder(part, layout):
                    part, can_reorder = None, False
                if functions and part:
                    functions.add(part)
            # Tensors kept from each batch would pin the CPU's freed memory between them.
            if not is_gpu(world.device) or number % MAX_UNREAD == 0:
                entries += metrics.take()
            if whole_set:
                for each in filter(
                    None, world.gather(part and part._replace(pair=nested.to_cpu(part.pair)))
                ):
                    with world.alone():
                        whole_set.add(each, layout)
            world.monitor.advance()
        entries += metrics.take()
        if self._lengths and not world.all(can_reorder):
            self.close()
            self._lengths = self._loaded = None
            return None
        if whole_set and world.rank == 0 and not stop:
            with world.monitor.extend_timeout(), world.alone():
                scores = whole_set.result(layout)
        if stop := world.combine(stop, agreed_stop):
            return stop
        if ladder and not world.all(self._fits):
            ladder.check(0, Rung.SPLIT)
            return None
        with world.monitor.extend_timeout():
            if (of_functions := functions.result(layout) if functions else {}) is None:
                return None
        self.entries = world.combine(joined([entries]), joined)
        scores = world.broadcast(scores) if whole_set else scores
        found = (
            means(added({}, self.entries)) | of_functions | scores | {"samples": batching.samples}
        )
        return {f"val_{name}": value for name, value in found.items()}

    def _rounds(self, method: Method) -> tuple[Batching, list[MicroBatch | None], Loader]:
        """Returns the cut of the set, this rank's micro-batch in each round, and their loader."""
        world, batching = self._world, self.cut(method)
        lengths = self._lengths if method.rung is Rung.ACCUMULATE else None
        if not (self._loaded and self._loaded[0] == batching):
            self.close()
            rounds = evaluation_rounds(batching, world.rank, world.size, lengths)
            self._loaded = batching, rounds, self._load([micro for micro in rounds if micro])
        return self._loaded

    def _take(
        self,
        model: nn.Module,
        method: Method,
        batching: Batching,
        micro: MicroBatch | None,
        batch: Batch,
        metrics: MetricAccumulator,
        observe: Observer,
    ) -> Part | None:
        if micro is None or batch is None:
            for objective in self._objectives.values() if self._validation.strategy else ():
                self._run(objective, model, nested.map_tensors(torch.clone, self._validation.dummy))
            if micro is None:
                return None
        number, samples = int(micro.indices[0]) // batching.batch_size, len(micro.indices)
        total = min(batching.batch_size, batching.samples - number * batching.batch_size)
        self._shapes.see(batch)
        for metrics.phase, objective in self._objectives.items():
            is_whole = method.rung is not Rung.ACCUMULATE
            weighting = (
                Weighting(watches=True)
                if is_whole
                else method.weightings.get(metrics.phase, UNCHECKED)
            )
            own = nested.map_tensors(torch.clone, batch) if len(self._objectives) > 1 else batch
            rows = nested.rows(own) if weighting.by is By.ROWS else None
            with self._split_calls(method, samples):
                output = (
                    NOTHING if own is None else self._run(objective, model, own, weighting.watches)
                )
            output, weight = weighed(output, weighting, rows, samples, total)
            self._fits &= weighting.explains(output, weight)
            metrics.add(0, output, samples, weight)
            observe(micro, output)
        pair = output.outputs, output.targets
        return None if batch is None else Part(micro.slot, number, samples, pair, micro.places)

    def _run(
        self, objective: Objective, model: nn.Module, batch: Batch, watch: bool = False
    ) -> StepOutput:
        strategy = self._validation.strategy
        with strategy.micro_batch() if strategy else DIRECTLY as run:
            return run(objective, model, batch, watch)

    def _split_calls(self, method: Method, samples: int) -> contextlib.AbstractContextManager[None]:
        """Keeps the row-wise modules' passes within the micro-batch size."""
        ladder, batching = self._validation.ladder, self._validation.batching
        if not (ladder and method.modules):
            return contextlib.nullcontext()
        slots, least = batching.micro_batches(samples), ladder.subject.least_rows
        randomness = SeededBySlot(self._world.device)
        return SplitCalls.alone(
            ladder.subject.trained, method, slots, least, randomness, self._world.device
        ).applied()


def _can_reorder(part: Part, layout: nested.Layout) -> bool:
    """Is false if the samples were grouped by length, and the outputs have no row for each."""
    try:
        if part.places is not None:
            joined_in_order([part.pair], [part.samples], [part.places], layout, ragged=True)
    except nested.Unjoinable:
        return False
    return True
