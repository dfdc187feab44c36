"""Runs a saved model over a data set."""

import functools
from collections.abc import Mapping

import torch
from torch import nn

from ray_ddp.config import Option
from ray_ddp.data import nested
from ray_ddp.data.cpu_fallback import helped_on
from ray_ddp.data.describe import split_sample
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching, evaluation_rounds
from ray_ddp.engine.objective import NOTHING, StepOutput, Supervised
from ray_ddp.errors import InputError
from ray_ddp.integrations.huggingface import logits_of
from ray_ddp.monitor import NullMonitor
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch, MapDataset, Recipe
from ray_ddp.startup.adapting import adapted
from ray_ddp.startup.dry_run import DryRun
from ray_ddp.startup.objectives import forward_of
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
    dry = dry_run_of(TrainedModules(model, None), recipe, options, settings, device)

    def objective_of(recipe: Recipe) -> Supervised:
        forward = (
            forward_of(recipe, options)
            if recipe.forward
            else functools.partial(_without_targets, recipe)
        )
        return Supervised(helped_on(device, forward), None, {}, settings["precision"], device)

    def works(recipe: Recipe, batch: Batch) -> bool:
        return objective_of(recipe).outputs(model, batch)[0] is not None

    def outputs(objective: Supervised, model: nn.Module, batch: Batch) -> StepOutput:
        return NOTHING._replace(outputs=objective.outputs(model, batch)[0])

    dry.recipe = recipe = adapted(dry, dataset, dataset, validation=True, works=works)
    objective, samples = objective_of(recipe), dry.samples(dataset, validation=True)
    size, joins_samples = settings["micro_batch_size"], False
    with dry.trying(dataset):
        joins_samples = nested.rows(samples.batch(3)) == 1 == nested.rows(samples.batch(2))
    # Where `collate` makes one row of all samples, only a batch of one tells them apart.
    layout = {} if joins_samples else dry.layout(objective, samples, outputs)
    batching = Batching(len(dataset), len(dataset), 1 if joins_samples else size)
    micros = [micro for micro in evaluation_rounds(batching, 0, 1) if micro]
    parts, sizes = [], []
    for micro, batch in Loader(dataset, micros, seed, device, samples.collate):
        if batch is not None:
            parts.append(nested.to_cpu((objective.outputs(model, batch)[0], None)))
            sizes.append(len(micro.indices))
    if not parts:
        raise InputError("the recipe's collate dropped every sample.")
    return nested.widened(nested.join(parts, sizes, layout, ragged=True)[0])


def scoring_recipe(
    model: nn.Module,
    dataset: MapDataset,
    recipe: Recipe,
    options: Mapping[str, Option],
    settings: Document,
    device: torch.device,
) -> Recipe:
    """Returns the recipe with any `collate` and `forward` that training filled in."""
    dry = dry_run_of(TrainedModules(model.to(device), None), recipe, options, settings, device)
    return adapted(dry, dataset, dataset, validation=True)


def dry_run_of(
    trained: TrainedModules,
    recipe: Recipe,
    options: Mapping[str, Option],
    settings: Document,
    device: torch.device,
) -> DryRun:
    """Returns a dry run on one process, by a stored run's settings."""
    names = "precision", "seed", "batch_size", "micro_batch_size", "generate_samples"
    stored = (settings[name] for name in names)
    return DryRun(recipe, options, trained, World(device, NullMonitor()), *stored)


def _without_targets(recipe: Recipe, model: nn.Module, batch: Batch) -> tuple[Batch, None]:
    inputs = batch if isinstance(batch, list) and len(batch) == 1 else split_sample(batch)[0]
    output = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    is_librarys = hasattr(output, "to_tuple")  # with a cache, which is of no use here
    return logits_of(output) if is_librarys or not (recipe.loss or recipe.step) else output, None
