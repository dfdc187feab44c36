"""One optimisation step: this rank's micro-batches, the sum over ranks, and the update."""

import functools
import logging
import time

import torch
from torch import Tensor

from ray_ddp.config import Config
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.source import StepBatches
from ray_ddp.distributed.communicator import Communicator
from ray_ddp.distributed.strategy import Strategy
from ray_ddp.engine.loss import LossFn
from ray_ddp.engine.metrics import MetricAccumulator
from ray_ddp.engine.schedule import LRSchedule
from ray_ddp.monitor import WARM_UP_SECONDS
from ray_ddp.recipe import Batch
from ray_ddp.report.diagnosis import StepTimes

logger = logging.getLogger(__name__)


class TrainStep:
    """Takes the step that one process would take on the whole batch.

    With `own_weights`, the loss function says what each mean was taken over. The total is then
    known only after the backward passes, and costs a collective.
    """

    def __init__(
        self,
        loss_fn: LossFn,
        own_weights: bool,
        strategy: Strategy,
        schedule: LRSchedule,
        communicator: Communicator,
        config: Config,
    ) -> None:
        self._loss_fn, self._own_weights = loss_fn, own_weights
        if config.compile:
            # With eager's random numbers, dropout masks do not depend on --compile.
            self._loss_fn = torch.compile(loss_fn, dynamic=False, options={"fallback_random": True})
        self._strategy, self._max_norm = strategy, config.clip_grad_norm
        self._communicator, self._monitor = communicator, communicator.monitor
        self._schedule = schedule
        self.scaler = torch.amp.GradScaler(
            communicator.device.type, enabled=config.precision == "fp16"
        )
        if self.scaler.is_enabled():
            # Starts the scaler, since this rank may get no batch.
            self.scaler.scale(torch.zeros((), device=communicator.device))
            # Fused SGD leaves its momentum uninitialised when it skips its first step by itself.
            strategy.optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        self.metrics = MetricAccumulator()
        self.gradient_norm: Tensor | None = None  # of the last step, if it measured one
        self._awaits_gradient = True  # until a step has had one, or the user is warned
        self._sizes_seen: set[int] = set()
        self._weight = 0.0  # of this rank's micro-batches in the current step
        self._samples = 0
        self._seconds = self._data_seconds = self._weighing_seconds = 0.0

    def __call__(self, step: int, batches: StepBatches, measure_norm: bool) -> None:
        """Takes the step that follows `step` steps. Every rank must call it."""
        if batches.samples in self._sizes_seen:
            self._take(step, batches, measure_norm)
            return
        self._sizes_seen.add(batches.samples)
        with self._monitor.extend_timeout(WARM_UP_SECONDS):
            self._take(step, batches, measure_norm)

    def times(self) -> StepTimes:
        """Returns this rank's totals over all steps so far."""
        sync = self._strategy.reducer.seconds + self._weighing_seconds
        compute = self._seconds - self._data_seconds - sync
        return StepTimes(self._samples, self._data_seconds, compute, sync)

    def _take(self, step: int, batches: StepBatches, measure_norm: bool) -> None:
        self._schedule.apply(step)
        started, strategy = time.perf_counter(), self._strategy
        self._weight, self.gradient_norm = 0.0, None
        strategy.zero_grad()
        for number in range(1, batches.length + 1):
            fetch_started = time.perf_counter()
            micro, batch = next(batches.batches)
            self._data_seconds += time.perf_counter() - fetch_started
            term = functools.partial(self._loss_term, micro, batch, batches.samples)
            strategy.backward(term, last=number == batches.length)
            self._monitor.advance()
        if not batches.length:
            strategy.backward(lambda: None, last=True)
        strategy.reduce_gradients()
        total = self._total_weight() if self._own_weights else batches.samples
        if total:
            if total != batches.samples:
                strategy.scale_gradients(batches.samples / total)
            if self._awaits_gradient:
                self._look_for_gradient(step, warn=measure_norm)
            self._update(measure_norm)
        self._seconds += time.perf_counter() - started

    def _loss_term(self, micro: MicroBatch, batch: Batch, step_samples: int) -> Tensor | None:
        """Returns this micro-batch's term of the step's loss, or None if it has no gradient."""
        output = self._loss_fn(self._strategy.model, batch)
        if micro.filler:
            return output.loss * 0
        self._samples += len(micro.indices)
        weight = output.weight_in(micro)
        if not weight:  # its mean is 0/0
            return None
        self._weight += weight
        self.metrics.add(micro.step + 1, output, weight)
        if not output.loss.requires_grad:  # the batch met only frozen parameters
            return None
        return self.scaler.scale(output.loss * (weight / step_samples))

    def _total_weight(self) -> float:
        started = time.perf_counter()
        total = sum(self._communicator.all_gather_small(self._weight))
        self._weighing_seconds += time.perf_counter() - started
        return total

    def _look_for_gradient(self, step: int, warn: bool) -> None:
        """One step may meet only frozen parameters, but a detached loss would train nothing."""
        found = any(parameter.grad is not None for parameter in self._strategy.model.parameters())
        self._awaits_gradient = not (found or warn)
        if warn and not found:
            logger.warning(
                "Warning: up to step %d the loss gave no parameter a gradient, so nothing is "
                "trained. Look for .detach(), .item(), argmax or no_grad on the way to the loss.",
                step + 1,
            )

    def _update(self, measure_norm: bool) -> None:
        optimizer = self._strategy.optimizer
        if self._max_norm or measure_norm:
            self.scaler.unscale_(optimizer)
            self.gradient_norm = self._strategy.clip_grad_norm(self._max_norm)
        self.scaler.step(optimizer)
        self.scaler.update()
