"""Statistics of the weights: histograms at each evaluation, and means in the summary."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ray_ddp.loop.run import BuiltInCallback, Run
from ray_ddp.parallel.dtensors import is_dtensor, local

MAX_HISTOGRAMS = 64
MAX_SAMPLE = 100_000  # values of one tensor
Value = TypeVar("Value")


class WeightStatistics(BuiltInCallback):
    def after_evaluation(self, run: Run) -> None:
        trained = [(name, p) for name, p in run.model.named_parameters() if p.requires_grad]
        shown = dict(trained[:: -(-len(trained) // MAX_HISTOGRAMS) or 1])
        if samples := _by_rank(run, shown, _sample):
            joined = {f"weights/{name}": np.concat(each) for name, each in samples.items()}
            run.records.histograms(run.step, joined)

    def on_end(self, run: Run) -> None:
        named = dict(run.model.named_parameters())
        with run.world.monitor.extend_timeout():
            if terms := _by_rank(run, named, _share_of_mean):
                run.summary["parameters"] = {
                    name: {"shape": list(p.shape), "mean": sum(terms[name])}
                    for name, p in named.items()
                }


def _by_rank(
    run: Run, named: Mapping[str, Tensor], measure: Callable[[Tensor], Value]
) -> dict[str, list[Value]]:
    """Returns on rank 0 a result for each rank's rows of each parameter, or one for all of it."""
    own = {name: measure(p) for name, p in named.items() if run.rank == 0 or is_dtensor(p)}
    ranks = run.world.gather(own) if run.strategy.requires_equal_passes else [own]
    return {name: [each[name] for each in ranks if name in each] for name in own if run.rank == 0}


def _sample(tensor: Tensor) -> np.ndarray:
    values = local(tensor).flatten()[:: 1 + tensor.numel() // MAX_SAMPLE].real
    return values.to("cpu", torch.float64, copy=True).numpy()


def _share_of_mean(tensor: Tensor) -> float:
    own = local(tensor).real
    if own.numel() == tensor.numel():
        return own.double().mean().item()
    return own.sum(dtype=torch.float64).item() / tensor.numel()
