"""Runs a saved model over a data set."""

import functools
from collections.abc import Mapping

import torch
from torch import nn

from ray_ddp.check.dry_run import DryRun
from ray_ddp.config import Option
from ray_ddp.data import nested
from ray_ddp.data.cpu_fallback import CpuFallback, helped_on
from ray_ddp.data.describe import split_sample
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching, evaluation_rounds
from ray_ddp.engine.objective import Supervised
from ray_ddp.errors import InputError
from ray_ddp.integrations.fitting import Fitting, for_scoring
from ray_ddp.integrations.keywords import (
    KeywordForward,
    LabelledForward,
    keywords_of,
    logits_of,
    pretrained_in,
)
from ray_ddp.monitor import NullMonitor
from ray_ddp.parallel.trained import TrainedModules
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch, MapDataset, Recipe, collate_of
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
    keywords, is_pretrained = KeywordForward(keywords_of(model)), bool([*pretrained_in(model)])

    def objective_of(recipe: Recipe) -> Supervised:
        objective = Supervised(recipe, options, settings["precision"], device, CpuFallback())
        if recipe.forward is None:
            objective.run_model = functools.partial(_without_targets, recipe, keywords)
        objective.run_model = helped_on(device, objective.run_model)
        return objective

    def works(recipe: Recipe, batch: Batch) -> bool:
        return objective_of(recipe).forward(model, batch)[0] is not None

    batching = Batching(len(dataset), len(dataset), settings["micro_batch_size"])
    dry = _dry_run(model, recipe, options, settings, device)
    has_rows = is_pretrained and not (recipe.forward or recipe.loss or recipe.step)
    forwards = [] if recipe.forward else [keywords, LabelledForward(keywords.names)]
    fitting = Fitting(dry, dataset, dataset, batching.micro_batch_size, validation=True)
    dry.recipe = recipe = fitting.first(works, [None, *forwards])
    objective = objective_of(recipe)
    micros = [micro for micro in evaluation_rounds(batching, 0, 1) if micro]
    parts, sizes = [], []
    layout: nested.Layout = {}
    if not has_rows:  # the probe would keep the logits of 50 samples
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


def scoring_recipe(
    model: nn.Module,
    dataset: MapDataset,
    recipe: Recipe,
    options: Mapping[str, Option],
    settings: Document,
    device: torch.device,
) -> Recipe:
    """Returns the recipe with any `collate` and `forward` that training filled in."""
    dry = _dry_run(model.to(device), recipe, options, settings, device)
    return for_scoring(dry, dataset, settings["micro_batch_size"])


def _dry_run(
    model: nn.Module,
    recipe: Recipe,
    options: Mapping[str, Option],
    settings: Document,
    device: torch.device,
) -> DryRun:
    alone, trained = World(device, NullMonitor()), TrainedModules(model, None)
    return DryRun(recipe, options, trained, alone, settings["precision"], settings["seed"])


def _without_targets(
    recipe: Recipe, keywords: KeywordForward, model: nn.Module, batch: Batch
) -> tuple[Batch, None]:
    # These two change the logits, so such a model is called as it is in validation.
    if isinstance(batch, Mapping) and keywords.names & {"decoder_input_ids", "use_cache"}:
        return keywords(model, batch)[0], None
    inputs = batch if isinstance(batch, list) and len(batch) == 1 else split_sample(batch)[0]
    output = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    is_librarys = hasattr(output, "to_tuple")  # with a cache, which is of no use here
    return logits_of(output) if is_librarys or not (recipe.loss or recipe.step) else output, None
