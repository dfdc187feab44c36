"""Works out how long a GPU would take for a sample, if it ran at its peak rate throughout.

As is usual for MFU, only the products and convolutions that the model needs count. What an
activation checkpoint computes again does not.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from ray_ddp.data import nested
from ray_ddp.engine.metrics import TOKENS
from ray_ddp.engine.objective import Objective
from ray_ddp.recipe import MapDataset
from ray_ddp.startup.dry_run import DryRun
from ray_ddp.utils.device import HALF_DTYPES, PeakRates, accelerator, is_gpu

PASSES = 8  # on a few samples each, so that they hold little padding


class LeastSeconds(NamedTuple):
    """Of a causal language model it goes by the tokens, and else by the samples."""

    a_sample: float = 0.0
    a_token: float = 0.0


def least_seconds(
    dry: DryRun, objectives: Mapping[str, Objective], train: MapDataset
) -> LeastSeconds:
    """Returns zeros where the device's rate or the model's work is not known."""
    device, found = dry.world.device, LeastSeconds()
    if not is_gpu(device) or (rates := accelerator().peak_rates(device)) is None:
        return found
    with dry.trying(train):
        clock, samples, tokens = _PeakClock(rates), dry.samples(train, validation=False), 0.0
        for number in range(PASSES):
            batch = samples.batch(dry.least_samples, "peak", number)
            for objective in objectives.values():
                with clock:
                    output = objective(dry.trained.model, nested.map_tensors(torch.clone, batch))
                with contextlib.suppress(KeyError):
                    tokens += _total(*output.metrics[TOKENS], dry.least_samples)
                del output
        a_sample = clock.seconds / PASSES / dry.least_samples
        found = LeastSeconds(a_token=clock.seconds / tokens) if tokens else LeastSeconds(a_sample)
    return found


def _total(mean: object, weight: object, samples: int) -> float:
    return float(mean) * float(samples if weight is None else weight)  # type: ignore[arg-type]


class _PeakClock(TorchDispatchMode):
    """Counts each operation of a forward pass, and once more for each gradient that it gives."""

    def __init__(self, rates: PeakRates) -> None:
        super().__init__()
        self._rates, self.seconds = rates, 0.0

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            factors = [each for each in args if isinstance(each, Tensor) and each.ndim > 1]
            gradients = min(2, sum(each.requires_grad for each in factors))
            operations = formula(*args, **(kwargs or {}), out_val=result)
            operations *= 1 + gradients * torch.is_grad_enabled()
            self.seconds += operations / self._rate("conv" in func.name(), factors[-1].dtype)
        return result

    def _rate(self, is_convolution: bool, dtype: torch.dtype) -> float:
        switch = torch.backends.cudnn.conv if is_convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
        if dtype in HALF_DTYPES:
            return self._rates.half
        return self._rates.tf32 if switch.fp32_precision == "tf32" else self._rates.fp32
