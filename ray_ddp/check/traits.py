"""Watches one forward pass for what the engine must make room for."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ray_ddp.check.measures import tensors_among
from ray_ddp.check.samples import Samples
from ray_ddp.data import nested
from ray_ddp.engine.metrics import MetricAccumulator
from ray_ddp.engine.objective import Objective, Supervised, is_classification
from ray_ddp.engine.passes import Traits
from ray_ddp.parallel.batchnorm import batch_norms, forwards_with
from ray_ddp.parallel.patching import replaced_forwards
from ray_ddp.parallel.reducers.base import is_reentrant
from ray_ddp.parallel.running_stats import momenta_used, statistics_in, tracking_layers
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.recipe import Batch
from ray_ddp.utils.snapshot import Snapshot

CLASSIFIED_SAMPLES, CLASSIFYING_PASSES = 32, 8  # at most


class _Collectives(TorchDispatchMode):
    supports_higher_order_operators = True
    were_used = False

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        self.were_used |= "c10d" in getattr(func, "namespace", "")
        return func(*args, **(kwargs or {}))


def traits_of(
    objectives: Mapping[str, Objective], trained: TrainedModules, batch: Batch, snapshot: Snapshot
) -> Traits:
    """Takes each phase's forward pass, which the snapshot must be watching.

    Every rank must call it with the same batch, since the pass may use collectives.
    """
    if batch is None:
        return Traits()
    norms, reentrant, metrics = tracking_layers(trained), False, MetricAccumulator()
    # torch's own takes no CPU tensors, and the engine replaces its collectives.
    synchronized = [each for each in batch_norms(trained) if isinstance(each, nn.SyncBatchNorm)]
    local = forwards_with(lambda _, inputs, *_running, **_settings: inputs.clone(), synchronized)
    with momenta_used(norms) as momenta, replaced_forwards(local), _Collectives() as collectives:
        for objective in objectives.values():
            output = objective(trained.model, nested.map_tensors(torch.clone, batch), watch=True)
            reentrant |= output.loss is not None and is_reentrant([output.loss])
            metrics.add(0, output, 1, 1)
            del output
    metrics.take()  # it refuses what is no number
    written = set(tensors_among(snapshot.written(), trained)) - set(statistics_in(trained))
    sets_momentum = any({*momenta[layer]} - {layer.momentum} for layer in norms)
    return Traits(collectives.were_used, reentrant, sets_momentum, sorted(written))


def takes_class_scores(
    objective: Supervised, model: nn.Module, samples: Samples, size: int
) -> bool:
    """Tells whether the loss raises the output that a label names, as one on scores does."""
    pairs = []
    for number in range(min(CLASSIFYING_PASSES, -(-CLASSIFIED_SAMPLES // size))):
        with torch.no_grad():
            pairs.append(
                objective.outputs(model, samples.batch(min(size, CLASSIFIED_SAMPLES), number))
            )
        if not is_classification(*pairs[-1]):
            return True
    scores, labels = map(torch.cat, zip(*pairs, strict=True))
    loss = objective.measure(scores.requires_grad_().clone(), labels).loss
    assert loss is not None
    (slopes,) = torch.autograd.grad(loss, scores)
    own = slopes.gather(1, labels.long().clamp(0, slopes.shape[1] - 1)[:, None])[:, 0]
    return bool((own <= slopes.mean(1)).double().mean() > 0.75)
