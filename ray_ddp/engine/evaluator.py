"""Scores a model on a validation set: spread over the ranks, each sample exactly once."""

from collections.abc import Callable

import torch
from torch import nn

from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.distributed.communicator import Communicator
from ray_ddp.engine.loss import LossFn, StepOutput
from ray_ddp.engine.metrics import MetricAccumulator, means, merged
from ray_ddp.engine.sync_point import agreed_stop
from ray_ddp.events import StopReason
from ray_ddp.monitor import WARM_UP_SECONDS


class Evaluator:
    """`loader` yields this rank's share of the validation set."""

    def __init__(self, loss_fn: LossFn, loader: Loader, communicator: Communicator) -> None:
        self._loss_fn, self._loader, self._communicator = loss_fn, loader, communicator
        self._extra_seconds = WARM_UP_SECONDS

    @torch.no_grad()
    def evaluate(
        self, model: nn.Module, observe: Callable[[MicroBatch, StepOutput], None]
    ) -> dict[str, float] | StopReason:
        """Returns the `val_` scores, or the reason if a stop cut any rank short.

        Every rank must call it, and gets the same result. `observe` sees this rank's batches. The
        model is left in evaluation mode.
        """
        monitor, metrics = self._communicator.monitor, MetricAccumulator()
        samples, stop = 0, None
        model.eval()
        with monitor.extend_timeout(self._extra_seconds):
            for micro, batch in self._loader:
                if stop := monitor.stop_request:
                    break
                output = self._loss_fn(model, batch)
                samples += len(micro.indices)
                if weight := output.weight_in(micro):
                    metrics.add(0, output, weight)
                observe(micro, output)
                monitor.advance()
            parts = self._communicator.all_gather((stop, samples, metrics.drain()[0]))
        self._extra_seconds = 0.0
        stops, counts, sums = zip(*parts, strict=True)
        scores = means(merged(sums), "val_") | {"val_samples": sum(counts)}
        return agreed_stop(list(stops)) or scores

    def close(self) -> None:
        self._loader.close()
