"""Runs a saved model over a data set."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from ray_ddp.config import Option
from ray_ddp.data import nested
from ray_ddp.data.cpu_fallback import helped_on
from ray_ddp.data.describe import split_sample
from ray_ddp.data.loader import Collate, Loader
from ray_ddp.data.sampler import Batching, MicroBatch
from ray_ddp.data.shards.dataset import probed_part
from ray_ddp.engine.objective import NOTHING, StepOutput, Supervised
from ray_ddp.errors import InputError
from ray_ddp.inference.columns import by_sample
from ray_ddp.inference.order import are_reversed, has_rows, tried
from ray_ddp.inference.pieces import micro_batches
from ray_ddp.integrations.huggingface import logits_of
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch, MapDataset, Recipe
from ray_ddp.startup.adapting import adapted
from ray_ddp.startup.dry_run import DryRun
from ray_ddp.startup.objectives import forward_of
from ray_ddp.store.run import Document


class ForwardSetup(NamedTuple):
    """How to get a model's outputs for the samples of a set, which need no targets."""

    objective: Supervised
    collate: Collate | None
    layout: nested.Layout  # of (outputs, None)
    joins_samples: bool  # whether `collate` makes one row of all, so that each needs its own pass


@torch.no_grad()
def passes_for(
    model: nn.Module,
    dataset: MapDataset,
    recipe: Recipe,
    options: Mapping[str, Option],
    settings: Document,
    device: torch.device,
) -> ForwardSetup:
    """Tries the recipe on a few samples. The model must be on the device."""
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
    joins_samples = False
    with dry.trying(dataset):
        joins_samples = nested.rows(samples.batch(3)) == 1 == nested.rows(samples.batch(2))
    layout = {} if joins_samples else dry.layout(objective, samples, outputs)
    return ForwardSetup(objective, samples.collate, layout, joins_samples)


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
    device = next(model.parameters()).device
    passes = passes_for(model, dataset, recipe, options, settings, device)
    is_traceable = not (passes.joins_samples or _sorts(model, dataset, passes, settings))
    size = settings["micro_batch_size"] if is_traceable else 1
    micros = list(micro_batches(Batching(len(dataset), len(dataset), size)))
    parts, sizes = [], []
    for micro, batch in Loader(dataset, micros, settings["seed"], device, passes.collate):
        if batch is not None:
            parts.append(nested.to_cpu((passes.objective.outputs(model, batch)[0], None)))
            sizes.append(len(micro.indices))
    if not parts:
        raise InputError("the recipe's collate dropped every sample.")
    return nested.widened(nested.join(parts, sizes, passes.layout, ragged=True)[0])


def _sorts(model: nn.Module, dataset: MapDataset, passes: ForwardSetup, settings: Document) -> bool:
    """Tells whether a batch has an output for each sample, but in another order."""
    probes, device = probed_part(dataset), next(model.parameters()).device
    indices = tried(probes, settings["micro_batch_size"])
    micros = [MicroBatch.in_evaluation(each) for each in (indices, indices[::-1].copy())]
    batches = [each for _, each in Loader(probes, micros, settings["seed"], device, passes.collate)]
    if any(each is None for each in batches):
        return False
    outputs = (nested.to_cpu(passes.objective.outputs(model, each)[0]) for each in batches)
    forth, back = (by_sample(each, passes.layout) for each in outputs)
    count = len(indices)
    return has_rows(forth, count) and has_rows(back, count) and not are_reversed(forth, back, count)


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
    return DryRun(recipe, options, trained, World.single(device), *stored)


def _without_targets(recipe: Recipe, model: nn.Module, batch: Batch) -> tuple[Batch, None]:
    inputs = batch if isinstance(batch, list) and len(batch) == 1 else split_sample(batch)[0]
    output = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    is_librarys = hasattr(output, "to_tuple")  # with a cache, which is of no use here
    return logits_of(output) if is_librarys or not (recipe.loss or recipe.step) else output, None
