"""Gives --shard full the passes from which it learns how the recipe uses the model."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from ray_ddp.data import nested
from ray_ddp.data.seeding import seed_all
from ray_ddp.engine.modes import Modes
from ray_ddp.engine.objective import Objective, Supervised
from ray_ddp.integrations.causal.losses import packing_of
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.recipe import Batch, MapDataset
from ray_ddp.startup.dry_run import DryRun

TRIALS = 5  # micro-batches, between which the layers that are called must not differ

Use = tuple[Mapping[str, Objective], MapDataset]


def choose_units(
    dry: DryRun,
    strategy: Strategy,
    written: Collection[str],
    uses: Sequence[Use],
    modes: Modes,
) -> None:
    """Has the strategy settle its units, and adds its notes to the dry run's.

    The first of the `uses` is training, and the others are validation.
    """

    def run(objective: Objective, batch: Batch, seed: int, validates: bool) -> Batch:
        seed_all("check", seed, device=dry.world.device)
        model, own = strategy.model, nested.map_tensors(torch.clone, batch)
        mode = modes.evaluating() if validates else contextlib.nullcontext()
        with mode, torch.set_grad_enabled(not validates):
            try:
                return objective(model, own).loss
            except Exception:  # the loss may need a whole batch
                if not (isinstance(objective, Supervised) and objective.has_outputs):
                    raise
                return objective.outputs(model, nested.map_tensors(torch.clone, batch))

    trials: list[list[Callable[[], object]]] = []
    for validates, (objectives, dataset) in enumerate(uses):
        with dry.without_trace(dataset, model=False):
            samples = dry.samples(dataset, bool(validates))
            drawn = [samples.batch(dry.micro_batch_size, number) for number in range(TRIALS)]
        batches = [batch for batch in drawn if batch is not None]
        trials += [
            [
                functools.partial(run, each, batch, n, bool(validates))
                for n, batch in enumerate(batches)
            ]
            for each in objectives.values()
        ]
    packing = packing_of(dry.recipe)  # which the trials' hooks turn off
    reused = packing.reused_layers(strategy.model) if packing else []
    with dry.without_trace([]):
        dry.notes += strategy.choose_units(trials, written, reused, bool(dry.recipe.callbacks))
