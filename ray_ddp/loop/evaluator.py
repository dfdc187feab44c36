"""Scores a model on a validation set: spread over the ranks, each sample exactly once."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import nn

from ray_ddp.data import nested
from ray_ddp.data.lengths import Lengths
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching, Lockstep, MicroBatch, evaluation_rounds
from ray_ddp.engine.dummy_batch import DummyBatch
from ray_ddp.engine.kernels import Shapes
from ray_ddp.engine.metrics import Entry, MetricAccumulator, added, means
from ray_ddp.engine.objective import NOTHING, Combine, Objective, StepOutput, Supervised, as_part_of
from ray_ddp.events import StopReason
from ray_ddp.loop.sync_point import agreed_stop
from ray_ddp.loop.whole_set import Part, WholeSet
from ray_ddp.monitor import WARM_UP_SECONDS
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch
from ray_ddp.utils.device import is_gpu

Observer: TypeAlias = Callable[[MicroBatch, StepOutput], None]
MAX_UNREAD = 256  # batches whose results stay on a GPU, since reading them waits for it


@dataclass(frozen=True)
class Validation:
    """How a data set is scored."""

    phases: Mapping[str, Objective]
    whole_set: WholeSet | None  # set if anything needs the outputs in one place
    batching: Batching
    lockstep: Lockstep | None = None
    lengths: Lengths | None = None
    filler: DummyBatch | None = None  # set if the strategy's passes are collectives


class Evaluator:
    """`load` makes a loader of the validation set."""

    def __init__(
        self,
        validation: Validation,
        load: Callable[[Sequence[MicroBatch]], Loader],
        world: World,
    ) -> None:
        self._phases, self._whole_set = validation.phases, validation.whole_set
        self._world, batching = world, validation.batching
        sums = any(each.weighting.combine is Combine.SUM for each in self._phases.values())
        if not (sums or self._whole_set or validation.lockstep):  # batches play no part
            batching = dataclasses.replace(batching, batch_size=batching.samples)
        self._batching = batching
        rank, size = world.rank, world.size
        self._rounds = evaluation_rounds(
            batching, rank, size, validation.lockstep, validation.lengths
        )
        self._filler = validation.filler
        self._in_step = bool(self._whole_set or validation.lockstep or self._filler)
        self._loader = load([micro for micro in self._rounds if micro])
        self._extra_seconds, self._shapes = WARM_UP_SECONDS, Shapes(world.device)

    @torch.no_grad()
    def evaluate(self, model: nn.Module, observe: Observer) -> dict[str, float] | StopReason:
        """Returns the `val_` scores, or the reason if a stop cut any rank short.

        Every rank must call it, with the model in evaluation mode, and gets the same result.
        `observe` sees this rank's batches.
        """
        world, monitor, whole_set = (
            self._world,
            self._world.monitor,
            self._whole_set,
        )
        batches, metrics = iter(self._loader), MetricAccumulator()
        entries: list[Entry] = []
        scores: dict[str, float] = {}
        stop = None
        with monitor.extend_timeout(self._extra_seconds):
            if whole_set and world.rank == 0:
                whole_set.reset()
            for number, planned in enumerate(self._rounds, 1):
                stop = monitor.stop_request
                if stop := agreed_stop(world.all_gather_small(stop)) if self._in_step else stop:
                    break
                part = self._take(model, *next(batches), metrics, observe) if planned else None
                if self._filler and not planned:
                    for objective in self._phases.values():
                        self._filler.sit_out(objective)
                # Tensors kept from each batch would pin the CPU's freed memory between them.
                if not is_gpu(world.device) or number % MAX_UNREAD == 0:
                    entries += metrics.take()
                if whole_set:
                    for each in filter(None, world.gather(part)):
                        with world.alone():
                            whole_set.add(each)
                monitor.advance()
            entries += metrics.take()
            if whole_set and world.rank == 0 and not stop:
                with monitor.extend_timeout(), world.alone():
                    of_batches, scores = whole_set.result()
                entries += of_batches
            ranks = world.all_gather((stop, entries, scores))
        self._extra_seconds = 0.0
        stops, all_entries, all_scores = zip(*ranks, strict=True)
        pooled = added({}, [entry for each in all_entries for entry in each])
        found = means(pooled) | all_scores[0] | {"samples": self._batching.samples}
        return agreed_stop(list(stops)) or {f"val_{name}": value for name, value in found.items()}

    def close(self) -> None:
        self._loader.close()

    def _output(self, objective: Objective, model: nn.Module, batch: Batch) -> StepOutput:
        if self._filler is None:
            return output_of(objective, model, batch)
        if batch is None:
            self._filler.sit_out(objective)
            return NOTHING
        return self._filler.strategy.run_pass(lambda: output_of(objective, model, batch))

    def _take(
        self,
        model: nn.Module,
        micro: MicroBatch,
        batch: Batch,
        metrics: MetricAccumulator,
        observe: Observer,
    ) -> Part | None:
        number = int(micro.indices[0]) // self._batching.batch_size
        start = number * self._batching.batch_size
        samples, total = (
            len(micro.indices),
            min(self._batching.batch_size, self._batching.samples - start),
        )
        self._shapes.see(batch)
        for phase, objective in self._phases.items():
            own = nested.map_tensors(torch.clone, batch) if len(self._phases) > 1 else batch
            with self._world.alone() if micro.alone else contextlib.nullcontext():
                output = self._output(objective, model, own)
            if micro.filler:
                continue
            metrics.add(0, as_part_of(output, objective.weighting, samples, total), samples, phase)
            observe(micro, output)
        if self._whole_set is None or micro.filler or batch is None:
            return None
        return Part(number, samples, nested.to_cpu((output.outputs, output.targets)), micro.places)


def output_of(objective: Objective, model: nn.Module, batch: Batch) -> StepOutput:
    """Runs a micro-batch, but for a loss that needs the whole batch."""
    if batch is None:
        return NOTHING
    if isinstance(objective, Supervised) and objective.weighting.combine is Combine.WHOLE:
        return StepOutput(None, 0, {}, *objective.forward(model, batch))
    return objective(model, batch)
