"""One optimisation step: this rank's micro-batches, the sum over ranks, and the update."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ray_ddp.data.sampler import MicroBatch
from ray_ddp.engine.group import Group
from ray_ddp.engine.objective import Objective, Outcome, make_objective
from ray_ddp.engine.sync.choice import choose_strategy
from ray_ddp.engine.tally import Tally
from ray_ddp.engine.workload import Workload

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Stepper:
    def __init__(
        self, workload: Workload, model: nn.Module, optimizer: torch.optim.Optimizer, group: Group
    ) -> None:
        config = workload.config
        self.model, self.optimizer, self.group = model, optimizer, group
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.base_rates = [float(settings["lr"]) for settings in optimizer.param_groups]
        self.clip = config.clip_grad_norm
        self.custom_weights = workload.recipe.step is not None
        self.objective = in_precision(
            make_objective(workload.recipe, config.options), config.precision, group.device
        )
        self.training_objective = self.objective
        if config.compile:
            # With eager's random numbers, dropout masks do not depend on --compile.
            self.training_objective = torch.compile(
                self.objective, dynamic=False, options={"fallback_random": True}
            )
        self.scaler = torch.amp.GradScaler(group.device.type, enabled=config.precision == "fp16")
        if self.scaler.is_enabled():
            self.scaler.scale(torch.zeros((), device=group.device))  # this rank may get no batch
            # Fused SGD leaves its momentum uninitialised when it skips its first step by itself.
            optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        self.strategy = choose_strategy(config.sync, model, group)
        self.tally = Tally()
        self.gradient_norm: Tensor | None = None
        self.samples = 0
        self.data_seconds = self.compute_seconds = 0.0
        self._weight = 0.0

    def step(
        self,
        batches: Iterator[tuple[MicroBatch, Any]],
        count: int,
        size: int,
        lr_factor: float,
        measure_norm: bool,
    ) -> None:
        """Takes `count` micro-batches out of a step of `size` samples."""
        started, fetching, synced = time.perf_counter(), 0.0, self.strategy.seconds
        self._weight = 0.0
        for parameter in self.parameters:
            parameter.grad = None
        for number in range(1, count + 1):
            before = time.perf_counter()
            micro, batch = next(batches)
            fetching += time.perf_counter() - before
            self.strategy.backward(
                functools.partial(self._loss, micro, batch, size), number == count
            )
            self.group.link.ticks += 1
        if not count:
            self.strategy.backward(lambda: None, last=True)
        self.strategy.finish()
        total = self._rescale(size) if self.custom_weights else size
        if total:
            self._update(lr_factor, measure_norm)
        self.data_seconds += fetching
        self.compute_seconds += (
            time.perf_counter() - started - fetching - (self.strategy.seconds - synced)
        )

    def _loss(self, micro: MicroBatch, batch: Any, size: int) -> Tensor | None:
        """This micro-batch's term of the step's loss."""
        outcome = self.training_objective(self.model, batch)
        if micro.filler:
            return outcome.loss * 0
        self.samples += len(micro.indices)
        weight = weight_of(outcome, micro)
        if not weight:  # its mean is 0/0
            return None
        self._weight += weight
        self.tally.add(micro.step + 1, outcome, weight)
        if not outcome.loss.requires_grad:  # the batch met only frozen parameters
            return None
        return self.scaler.scale(outcome.loss * (weight / size))

    def _rescale(self, size: int) -> float:
        """The terms were divided by the samples, since the total weight was not yet known."""
        before = time.perf_counter()
        total = sum(self.group.gather_small(self._weight))
        self.strategy.seconds += time.perf_counter() - before
        if total and total != size and (gradients := self._gradients()):
            torch._foreach_mul_(gradients, size / total)
        return total

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def _update(self, lr_factor: float, measure_norm: bool) -> None:
        for settings, rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
            settings["lr"] = rate * lr_factor
        if self.clip or measure_norm:
            self.scaler.unscale_(self.optimizer)
            dense = [g.coalesce().values() if g.is_sparse else g for g in self._gradients()]
            self.gradient_norm = nn.utils.get_total_norm(dense)
            if self.clip:
                nn.utils.clip_grads_with_norm_(self.parameters, self.clip, self.gradient_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()


def weight_of(outcome: Outcome, micro: MicroBatch) -> float:
    return len(micro.indices) if outcome.weight is None else float(outcome.weight)


def in_precision(objective: Objective, precision: str, device: torch.device) -> Objective:
    if precision not in HALF_TYPES:
        return objective

    def in_half(model: nn.Module, batch: Any) -> Outcome:
        with torch.autocast(device.type, HALF_TYPES[precision]):
            return objective(model, batch)

    return in_half


@contextlib.contextmanager
def repeatable_kernels(wanted: bool) -> Iterator[None]:
    """Puts the setting back afterwards, since an inline run shares its process with the caller."""
    if not wanted:
        yield
        return
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
