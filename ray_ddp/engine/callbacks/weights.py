"""Statistics of the weights: histograms at each evaluation, and means in the summary."""

import numpy as np
import torch

from ray_ddp.engine.run import Run
from ray_ddp.hooks import Callback

MAX_HISTOGRAMS = 64
MAX_SAMPLE = 100_000  # values of one tensor


class WeightStatistics(Callback):
    def after_evaluation(self, run: Run) -> None:
        if run.rank == 0:
            trained = [(name, p) for name, p in run.model.named_parameters() if p.requires_grad]
            shown = trained[:: -(-len(trained) // MAX_HISTOGRAMS) or 1]
            run.records.histograms(run.step, {f"weights/{name}": _sample(p) for name, p in shown})

    def on_end(self, run: Run) -> None:
        if run.rank == 0:
            with run.communicator.monitor.extend_timeout():
                run.summary["parameters"] = {
                    name: {"shape": list(p.shape), "mean": p.detach().real.double().mean().item()}
                    for name, p in run.model.named_parameters()
                }


def _sample(tensor: torch.Tensor) -> np.ndarray:
    values = tensor.detach().flatten()[:: 1 + tensor.numel() // MAX_SAMPLE].real
    return values.to("cpu", torch.float64, copy=True).numpy()
