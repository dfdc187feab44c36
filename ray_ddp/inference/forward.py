"""Runs a saved model over a data set."""

from collections.abc import Mapping

import torch
from torch import nn

from ray_ddp.config import Option
from ray_ddp.data import nested
from ray_ddp.data.describe import split_sample
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching, evaluation_rounds
from ray_ddp.data.strays import Strays, helped_on
from ray_ddp.distributed.communicator import Communicator
from ray_ddp.distributed.trained import Trained
from ray_ddp.engine.dry_run import DryRun, collate_of
from ray_ddp.engine.loss import Supervised
from ray_ddp.errors import InputError
from ray_ddp.monitor import NullMonitor
from ray_ddp.recipe import Batch, MapDataset, Recipe
from ray_ddp.store.run import Document


@torch.no_grad()
def outputs_of(
    model: nn.Module,
    dataset: MapDataset,
    recipe: Recipe,
    options: Mapping[str, Option],
    settings: Document,
) -> Batch:
    """Returns what one batch of all the samples would give. Ragged outputs become a list."""
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise InputError("predict needs a map-style Dataset or a tensor, with at least one sample.")
    device, seed = next(model.parameters()).device, settings["seed"]
    objective = Supervised(recipe, options, settings["precision"], device, Strays())
    if recipe.forward is None:
        objective.run_model = _without_targets
    objective.run_model = helped_on(device, objective.run_model)
    batching = Batching(len(dataset), len(dataset), settings["micro_batch_size"])
    alone = Communicator(device, NullMonitor())
    dry = DryRun(recipe, options, Trained(model, None), alone, settings["precision"], seed)
    micros = [micro for micro in evaluation_rounds(batching, 0, 1) if micro]
    parts, sizes = [], []
    with dry.without_trace(dataset):
        layout = dry.layout(objective, dataset, batching)
    collate = collate_of(recipe, options, validation=True)
    for micro, batch in Loader(dataset, micros, seed, device, collate):
        if batch is not None:
            parts.append(nested.to_cpu((objective.forward(model, batch)[0], None)))
            sizes.append(len(micro.indices))
    if not parts:
        raise InputError("the recipe's collate dropped every sample.")
    return nested.widened(nested.join(parts, sizes, layout, ragged=True)[0])


def _without_targets(model: nn.Module, batch: Batch) -> tuple[Batch, None]:
    inputs = batch if isinstance(batch, list) and len(batch) == 1 else split_sample(batch)[0]
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs), None
