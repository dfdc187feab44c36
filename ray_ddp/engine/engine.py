"""The engine: gradients, updates and state. It knows no recipe, epoch or callback."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ray_ddp.checkpoint.fork import Hyperparameters
from ray_ddp.checkpoint.formats.v1 import States
from ray_ddp.checkpoint.partial import ShareSource
from ray_ddp.data.source import StepBatches
from ray_ddp.engine.accumulate import accumulate
from ray_ddp.engine.batches import StepData
from ray_ddp.engine.compile_clock import CompileClock
from ray_ddp.engine.gather import gather_outputs
from ray_ddp.engine.graph import StepGraph, announce_fallback
from ray_ddp.engine.kernels import Shapes
from ray_ddp.engine.method import By, DoesNotFit, Ladder, Rung, Weighting
from ray_ddp.engine.metrics import MetricAccumulator
from ray_ddp.engine.objective import Objective, Supervised
from ray_ddp.engine.passes import Loss, Passes
from ray_ddp.engine.scored_weights import ScoredWeights
from ray_ddp.engine.split import split_calls
from ray_ddp.engine.state import TrainState
from ray_ddp.engine.update import Update
from ray_ddp.errors import InputError
from ray_ddp.monitor import WARM_UP_SECONDS
from ray_ddp.parallel.patching import DeferredHooks
from ray_ddp.report.diagnosis import StepTimes
from ray_ddp.utils.stopwatch import Part


class Engine:
    """Takes the steps that one process would take on whole batches.

    A step is `begin_step`, then `backward` and `update` for each phase, then `end_step`. Every rank
    must make the same calls.
    """

    def __init__(
        self,
        passes: Passes,
        ladder: Ladder,
        scored: ScoredWeights,
        state: TrainState,
        max_norm: float | None,
        compiled: Mapping[str, Objective] | None = None,
        graph: StepGraph | None = None,
    ) -> None:
        """`compiled` stand in for the ladder's objectives, and `graph` for a whole pass."""
        self._passes, self.ladder, self._scored, self._state = passes, ladder, scored, state
        self._strategy, self._world = passes.strategy, passes.world
        self._objectives, self._graph = compiled or ladder.objectives, graph
        self.phases = list(ladder.objectives)
        named = self._strategy.optimizers.named
        self._updates = {
            name: Update(
                passes, [named[name]] if name in named else [*named.values()], name, max_norm
            )
            for name in self.phases
        }
        self._uncut = {
            name: Weighting(watches=not (each.is_mean_of_samples or each.unwatched_denominators))
            for name, each in ladder.objectives.items()
        }
        if passes.scaler.is_enabled():  # starts it, since this rank may get no batch
            passes.scaler.scale(torch.zeros((), device=self._world.device))
        # Whether weights change before the step's last collective.
        self.updates_midway = len(self.phases) > 1 or any(
            u.with_closure for u in self._updates.values()
        )
        self.sum_wait = passes.sum_wait
        self.updates = 0  # begun so far
        self.metrics, self.compile_clock = MetricAccumulator(), CompileClock()
        self._norms: dict[str, Tensor] = {}  # of the last step's gradients, if it measured them
        self._awaits_gradient = set(self.phases)  # until a step has had one
        self._shapes, self._samples = Shapes(self._world.device), 0
        self._sizes_seen: set[int] = set()
        self._first_of_its_size = contextlib.ExitStack()

    def begin_step(self, step: int, batches: StepBatches, has_switched: bool = False) -> None:
        """Begins the step that follows `step` steps, with the check if that is due.

        It is due if the caller `has_switched` something that may change what the step does.
        """
        self._strategy.follow_freezing()
        self.ladder.check_if_due(step, has_switched)
        if batches.samples not in self._sizes_seen:
            self._sizes_seen.add(batches.samples)
            self._first_of_its_size.enter_context(
                self._world.monitor.extend_timeout(WARM_UP_SECONDS)
            )
        self._world.stopwatch.mark(Part.OTHER)
        self._norms = {}
        reading = self._world, self._passes.seed, self._shapes, self.updates_midway
        self._data = StepData(step, batches, *reading)

    def backward(self, phase: str, logs: bool = True) -> Loss:
        """Leaves the gradient of the phase's loss on the whole batch in the parameters."""
        passes, data, number = self._passes, self._data, self.phases.index(phase)
        objective, metrics = self._objectives[phase], self.metrics if logs else MetricAccumulator()
        metrics.phase = phase
        while True:
            self._strategy.zero_grad()
            method = self.ladder.method
            weighting = method.weightings.get(phase) or self._uncut[phase]
            is_cut = method.rung is not Rung.ACCUMULATE or weighting.by is not By.WHOLE
            if self._graph and method.rung is not Rung.ACCUMULATE:
                announce_fallback("the loss is taken on the whole batch")
            hooks = DeferredHooks(self._strategy.reducer.parameters if is_cut else ())
            try:
                with hooks, passes.norms.applied():
                    if method.rung is Rung.ACCUMULATE:
                        settings = weighting, method.advancing, data, number
                        loss = accumulate(passes, objective, *settings, metrics, self._graph)
                    elif method.rung is Rung.GATHER:
                        assert isinstance(objective, Supervised)
                        loss = gather_outputs(passes, objective, method.advancing, data, metrics)
                    else:
                        eager = self.ladder.objectives[phase]
                        loss = split_calls(passes, eager, method, data, number, metrics)
            except DoesNotFit:
                metrics.discard_phase(data.step + 1)
                self.ladder.climb(data.step)
                continue
            hooks.run()
            return loss

    def update(self, phase: str, loss: Loss, measure_norm: bool) -> None:
        """Steps the phase's optimizers, unless no sample counted in the loss.

        Raises InputError if the loss has given no gradient by the first step that measures a norm.
        """
        self.updates += 1
        self._scored.before_update()
        if not loss.counts:
            return
        update = self._updates[phase]
        if phase in self._awaits_gradient:  # one step may meet only frozen parameters
            if update.has_gradients():
                self._awaits_gradient.remove(phase)
            elif measure_norm:
                raise InputError(
                    f"the loss{phase and f' of {phase!r}'} has given no parameter a gradient, so "
                    "nothing is trained. Look for .detach(), .item(), argmax or no_grad on the "
                    "way to the loss."
                )
        again = functools.partial(self.backward, phase, logs=False)
        if (norm := update(self._data.step, loss, again, measure_norm)) is not None:
            self._norms[phase] = norm

    def end_step(self) -> None:
        """Moves the average of the weights, and lets go of the step's batches."""
        self._scored.after_step()
        if self.sum_wait:
            self.sum_wait.after_update()
        self._samples += self._data.own_samples
        del self._data
        self._first_of_its_size.close()
        self._world.stopwatch.mark(Part.COMPUTE)

    def gradient_norms(self) -> dict[str, float]:
        """Returns the last step's, by their names in the log, if it measured them."""
        return {f"grad_norm_{name}".rstrip("_"): norm.item() for name, norm in self._norms.items()}

    def times(self) -> StepTimes:
        """Returns this rank's totals over all steps so far. It waits for the device."""
        seconds = self._world.stopwatch.read()
        waits = seconds[Part.SYNC] + seconds[Part.NORMS], seconds[Part.NORMS]
        return StepTimes(self._samples, seconds[Part.DATA], seconds[Part.COMPUTE], *waits)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Makes every rank's model the one that `load_model` would give."""
        with self._scored.evaluating():
            yield

    def restore(self, states: States, shares: ShareSource | None) -> None:
        """Loads rank 0's `states` on every rank, which reads only its own `shares`."""
        self._state.restore(states, shares)

    def hyperparameters(self) -> Hyperparameters:
        """Returns what a fork needs to know of this run. Call it before `restore`."""
        return self._state.hyperparameters()

    def check_state(self) -> None:
        """Raises InputError if the state could be saved but not loaded again."""
        self._state.check()

    def prepare_save(self) -> None:
        """Brings the state up to date with what callbacks have done since the last step."""
        self._strategy.follow_freezing()
        self._strategy.hold_unfrozen()  # also if a step that did so was taken back
        self._strategy.buffers.share()
