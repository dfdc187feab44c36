"""Updates the weights from the summed gradients: unscales, clips, and steps the optimizers."""

import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from ray_ddp.data.seeding import bookmark, seed_all
from ray_ddp.engine.fused import DirectSgd, fusing
from ray_ddp.engine.passes import Loss, Passes
from ray_ddp.errors import InputError
from ray_ddp.parallel.optimizers import has_hooks, parameters_of

# A fused optimizer that has this drops an overflowed step on the device, so the host need not look.
SKIPS_ITSELF = "_step_supports_amp_scaling"


class Update:
    """Steps the optimizers of one phase."""

    def __init__(
        self, passes: Passes, optimizers: Sequence[Optimizer], phase: str, max_norm: float | None
    ) -> None:
        self._strategy, self._world, self._scaler = passes.strategy, passes.world, passes.scaler
        self._seed, self._phase, self._max_norm = passes.seed, phase, max_norm
        self._optimizers = optimizers
        self._direct = {each: DirectSgd(each) for each in optimizers}
        agrees = passes.same_bits and self._strategy.is_sharded
        self._agree = self._world.all_gather_small if agrees else None
        scaled, has_company = self._scaler.is_enabled(), len(optimizers) > 1
        self.with_closure = {o for o in optimizers if _gets_closure(o, has_company, scaled)}
        self._can_skip = [each for each in optimizers if getattr(each, SKIPS_ITSELF, False)]

    def has_gradients(self) -> bool:
        return any(map(_has_gradients, self._optimizers))

    def __call__(
        self, step: int, loss: Loss, again: Callable[[], Loss], measure_norm: bool
    ) -> Tensor | None:
        """Returns the gradients' norm, if it was measured. `again` computes them anew."""
        optimizers, scaler, norm = self._optimizers, self._scaler, None
        if scaler.is_enabled():  # it refuses an optimizer without gradients
            optimizers = list(filter(_has_gradients, optimizers))
        measures = bool(self._max_norm or measure_norm)
        if scaler.is_enabled() and (measures or self._strategy.is_sharded):
            for optimizer in optimizers:
                self._strategy.unscale(scaler, optimizer)
        if measures:
            norm = self._clip()
        with self._strategy.updating(optimizers):
            for number, optimizer in enumerate(optimizers):
                if scaler.is_enabled() or not self._direct[optimizer].step():
                    self._step(optimizer, ("update", step, self._phase, number), loss, again)
        if optimizers:
            scaler.update()
        return norm

    def _step(
        self,
        optimizer: Optimizer,
        position: tuple[int | str, ...],
        loss: Loss,
        again: Callable[[], Loss],
    ) -> None:
        if not _is_torchs_own(optimizer) or has_hooks(optimizer):  # it may draw noise
            seed_all(self._seed, *position, device=self._world.device)
        if optimizer in self.with_closure:
            optimizer.step(self._closure(optimizer, loss, again))
        else:
            if self._scaler.is_enabled() and optimizer in self._can_skip:
                setattr(optimizer, SKIPS_ITSELF, _may_skip_itself(optimizer))
            with fusing(optimizer, self._agree):
                self._scaler.step(optimizer)
        if not _is_torchs_own(optimizer) and self._strategy.reducer.communicates:
            _copy_kept_gradients(optimizer)

    def _clip(self) -> Tensor:
        strategy = self._strategy
        held = parameters_of(self._optimizers[0]) if self._phase else strategy.reducer.parameters
        return strategy.clip_grad_norm(held, self._max_norm)

    def _closure(
        self, optimizer: Optimizer, first: Loss, again: Callable[[], Loss]
    ) -> Callable[[], float]:
        """Returns a closure. Its first call uses the present gradients, unless weights moved."""

        def position() -> list[tuple[int, bool]]:
            return [(p._version, p.grad is None) for p in parameters_of(optimizer)]

        ready = position()

        @torch.enable_grad()
        def closure() -> Tensor:
            loss = first
            if ready != position():
                rewind = bookmark(self._world.device)
                loss = again()
                rewind()  # the optimizer's own draws stay the same on every rank
                if self._max_norm:
                    self._clip()
            ready.clear()
            ranks = self._world.all_gather_small([(t * share).item() for t, share in loss.terms])
            total = sum(sorted(term for rank in ranks for term in rank)) * float(loss.factor)
            return torch.tensor(total, dtype=torch.float64)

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
