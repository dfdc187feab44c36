"""One optimisation step: each phase's gradients, and its update."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from ray_ddp.config import ResolvedConfig
from ray_ddp.data import nested
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.data.seeding import bookmark, seed_all
from ray_ddp.data.source import StepBatches
from ray_ddp.engine.compile_clock import CompileClock
from ray_ddp.engine.fused import DirectSgd, fusing
from ray_ddp.engine.gradients import Batches, Gradients, Result
from ray_ddp.engine.kernels import Shapes
from ray_ddp.engine.metrics import MetricAccumulator
from ray_ddp.engine.objective import Objective, needs_whole_batch
from ray_ddp.engine.scored_weights import ScoredWeights
from ray_ddp.errors import InputError
from ray_ddp.loop.schedule import LearningRates
from ray_ddp.monitor import WARM_UP_SECONDS
from ray_ddp.parallel.optimizers import has_hooks, parameters_of
from ray_ddp.recipe import Batch
from ray_ddp.report.diagnosis import StepTimes
from ray_ddp.utils.stopwatch import Part

logger = logging.getLogger(__name__)
# A fused optimizer that has this drops an overflowed step on the device, so the host need not look.
SKIPS_ITSELF = "_step_supports_amp_scaling"


class TrainStep:
    """Takes the step that one process would take on the whole batch, phase by phase."""

    def __init__(
        self,
        phases: Mapping[str, Objective],
        gradients: Gradients,
        rates: LearningRates,
        scored: ScoredWeights,
        config: ResolvedConfig,
        fuses: bool,
    ) -> None:
        self._phases, self._fuses = phases, fuses
        self.compile_clock = CompileClock()
        self._gradients, self._rates, self._scored = gradients, rates, scored
        self._strategy, self._world = gradients.strategy, gradients.world
        self._max_norm, self._seed, self.scaler = (
            config.clip_grad_norm,
            config.seed,
            gradients.scaler,
        )
        optimizers = self._strategy.optimizers.named
        self._optimizers = {
            phase: [optimizers[phase]] if phase in optimizers else list(optimizers.values())
            for phase in phases
        }
        self._direct = {each: DirectSgd(each, fuses) for each in optimizers.values()}
        agrees = config.reproducible and self._strategy.is_sharded
        self._agree = self._world.all_gather_small if agrees else None
        self._with_closure = {
            optimizer
            for group in self._optimizers.values()
            for optimizer in group
            if _gets_closure(optimizer, len(group) > 1, self.scaler.is_enabled())
        }
        # Whether weights change before the step's last collective.
        self.updates_midway = len(phases) > 1 or bool(self._with_closure)
        self.updates = 0  # begun so far
        self._keeps_batches = self.updates_midway or needs_whole_batch(phases)
        device = self._world.device
        if self.scaler.is_enabled():
            # Starts the scaler, since this rank may get no batch.
            self.scaler.scale(torch.zeros((), device=device))
        self._can_skip = [o for o in optimizers.values() if getattr(o, SKIPS_ITSELF, False)]
        self.metrics = MetricAccumulator()
        self._norms: dict[str, Tensor] = {}  # of the last step's gradients, if it measured them
        self._awaits_gradient = set(phases)  # until a step has had one, or the user is warned
        self._sizes_seen: set[int] = set()
        self._stopwatch, self._shapes = self._world.stopwatch, Shapes(device)
        self._samples = 0

    def __call__(self, step: int, share: StepBatches, measure_norm: bool) -> None:
        """Takes the step that follows `step` steps. Every rank must call it."""
        if share.samples in self._sizes_seen:
            self._take(step, share, measure_norm)
            return
        self._sizes_seen.add(share.samples)
        with self._world.monitor.extend_timeout(WARM_UP_SECONDS):
            self._take(step, share, measure_norm)

    def figures(self) -> dict[str, float]:
        """Returns the last step's learning rates, and its gradient norms if it measured them."""
        norms = {f"grad_norm_{n}".rstrip("_"): norm.item() for n, norm in self._norms.items()}
        return self._rates.used() | norms

    def times(self) -> StepTimes:
        """Returns this rank's totals over all steps so far. It waits for the device."""
        seconds = self._stopwatch.read()
        return StepTimes(self._samples, *(seconds[p] for p in (Part.DATA, Part.COMPUTE, Part.SYNC)))

    def _take(self, step: int, share: StepBatches, measure_norm: bool) -> None:
        self._strategy.follow_freezing()
        self._rates.before_step(step)
        self._stopwatch.mark(Part.OTHER)
        self._norms = {}
        fetched = self._fetch(share)
        device = self._world.device
        kept = [(*each, bookmark(device)) for each in fetched] if self._keeps_batches else []
        for number, (phase, objective) in enumerate(self._phases.items()):
            batches: Batches = functools.partial(iter, fetched)
            if self._keeps_batches:
                batches = functools.partial(self._replay, kept, number)
            compute = functools.partial(self._gradients, objective, step, share, batches)
            result = compute(self.metrics, phase)
            self.updates += 1
            self._scored.before_update()
            if result.weighs:
                if phase in self._awaits_gradient:
                    self._look_for_gradient(step, phase, warn=measure_norm)
                again = functools.partial(compute, phase=phase)
                self._update(step, phase, result, again, measure_norm)
        self._rates.after_step()
        self._scored.after_step()
        self._stopwatch.mark(Part.COMPUTE)

    def _fetch(self, share: StepBatches) -> Iterator[tuple[MicroBatch, Batch]]:
        for number in range(share.length):
            if number:
                self._stopwatch.mark(Part.COMPUTE)
            micro, batch = next(share.batches)
            self._stopwatch.mark(Part.DATA)
            self._shapes.see(batch)
            self._samples += 0 if micro.filler else len(micro.indices)
            yield micro, batch

    def _replay(
        self, kept: list[tuple[MicroBatch, Batch, Callable[[], None]]], phase: int
    ) -> Iterator[tuple[MicroBatch, Batch]]:
        """Yields copies, which a pass may change, with the same random draws at each call."""
        for micro, batch, rewind in kept:
            if phase == 0:
                rewind()
            else:
                position = ("step", micro.step, micro.slot, phase)
                seed_all(self._seed, *position, device=self._world.device)
            yield micro, nested.map_tensors(torch.clone, batch)

    def _look_for_gradient(self, step: int, phase: str, warn: bool) -> None:
        """One step may meet only frozen parameters, but a detached loss would train nothing."""
        found = any(map(_has_gradients, self._optimizers[phase]))
        if found or warn:
            self._awaits_gradient.remove(phase)
        if warn and not found:
            logger.warning(
                "Warning: up to step %d the loss%s gave no parameter a gradient, so nothing is "
                "trained. Look for .detach(), .item(), argmax or no_grad on the way to the loss.",
                step + 1,
                f" of {phase!r}" if phase else "",
            )

    def _update(
        self,
        step: int,
        phase: str,
        result: Result,
        again: Callable[[MetricAccumulator], Result],
        measure_norm: bool,
    ) -> None:
        optimizers = self._optimizers[phase]
        if self.scaler.is_enabled():  # it refuses an optimizer without gradients
            optimizers = list(filter(_has_gradients, optimizers))
        measures = bool(self._max_norm or measure_norm)
        if self.scaler.is_enabled() and (measures or self._strategy.is_sharded):
            for optimizer in optimizers:
                self._strategy.unscale(self.scaler, optimizer)
        if measures:
            self._norms[phase] = self._clip(phase)
        with self._strategy.updating(optimizers):
            self._step_each(optimizers, step, phase, result, again)
        if optimizers:
            self.scaler.update()

    def _step_each(
        self,
        optimizers: list[Optimizer],
        step: int,
        phase: str,
        result: Result,
        again: Callable[[MetricAccumulator], Result],
    ) -> None:
        for number, optimizer in enumerate(optimizers):
            if not self.scaler.is_enabled() and self._direct[optimizer].step():
                continue
            if not _is_torchs_own(optimizer) or has_hooks(optimizer):  # it may draw noise
                position = ("update", step, phase, number)
                seed_all(self._seed, *position, device=self._world.device)
            if optimizer in self._with_closure:
                optimizer.step(self._closure(optimizer, phase, result, again))
            else:
                if self.scaler.is_enabled() and optimizer in self._can_skip:
                    setattr(optimizer, SKIPS_ITSELF, _may_skip_itself(optimizer))
                with fusing(optimizer, self._agree) if self._fuses else contextlib.nullcontext():
                    self.scaler.step(optimizer)
            if not _is_torchs_own(optimizer) and self._strategy.reducer.communicates:
                _copy_kept_gradients(optimizer)

    def _clip(self, phase: str) -> Tensor:
        held = (
            parameters_of(self._optimizers[phase][0])
            if phase
            else self._strategy.reducer.parameters
        )
        return self._strategy.clip_grad_norm(held, self._max_norm)

    def _closure(
        self,
        optimizer: Optimizer,
        phase: str,
        first: Result,
        again: Callable[[MetricAccumulator], Result],
    ) -> Callable[[], float]:
        """Its first call finds the gradients ready, unless the weights have moved, as in SAM."""

        def position() -> list[tuple[int, bool]]:
            return [(p._version, p.grad is None) for p in parameters_of(optimizer)]

        ready = position()

        @torch.enable_grad()
        def closure() -> Tensor:
            result = first
            if ready != position():
                rewind = bookmark(self._world.device)
                result = again(MetricAccumulator())
                rewind()  # the optimizer's own draws stay the same on every rank
                if self._max_norm:
                    self._clip(phase)
            ready.clear()
            ranks = self._world.all_gather_small([(t * share).item() for t, share in result.terms])
            loss = sum(sorted(term for rank in ranks for term in rank)) * float(result.factor)
            return torch.tensor(loss, dtype=torch.float64)

        return closure  # type: ignore[return-value]


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))


def _copy_kept_gradients(optimizer: Optimizer) -> None:
    """A summed gradient lies in a buffer that the next step overwrites."""
    for parameter, state in optimizer.state.items():
        gradient = getattr(parameter, "grad", None)
        if gradient is not None and not gradient.is_sparse and isinstance(state, dict):
            for key, value in state.items():
                is_dense = isinstance(value, Tensor) and not value.is_sparse
                if is_dense and value.data_ptr() == gradient.data_ptr():
                    state[key] = value.clone()


def _may_skip_itself(optimizer: Optimizer) -> bool:
    """Fused SGD would leave its momentum uninitialised if it skipped its first step."""
    if not _is_torchs_own(optimizer) or has_hooks(optimizer):  # they must see unscaled gradients
        return False
    return all(
        optimizer.state.get(parameter, {}).get("momentum_buffer") is not None
        for group in optimizer.param_groups
        if group.get("momentum")
        for parameter in group["params"]
        if parameter.grad is not None
    )


def _is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def _gets_closure(optimizer: Optimizer, has_company: bool, scaled: bool) -> bool:
    """One from outside torch may need a closure although its signature calls it optional."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is None:
        return False
    if closure.default is closure.empty and (has_company or scaled):
        raise InputError(
            f"{type(optimizer).__name__} computes the loss again by itself. That works neither "
            "beside another optimizer on the same loss nor with --precision fp16; drop one of them."
        )
    optional = _is_torchs_own(optimizer) or has_company or scaled
    return closure.default is closure.empty or not optional
