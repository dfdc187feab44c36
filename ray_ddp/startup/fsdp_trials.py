"""Tries the recipe's passes for --shard full, which must know how they use the model."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import torch

from ray_ddp.check.dry_run import DryRun
from ray_ddp.check.habits import Habits
from ray_ddp.data.sampler import Batching
from ray_ddp.data.seeding import seed_all
from ray_ddp.engine.dummy_batch import DummyBatch
from ray_ddp.engine.objective import Objective
from ray_ddp.errors import InputError
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.recipe import Batch, MapDataset

TRIALS = 5  # micro-batches, between which the layers that are called must not differ


class Trials:
    """Collects passes of training and of validation. Use it inside the dry run."""

    def __init__(self, strategy: Strategy, dry: DryRun, habits: Habits) -> None:
        self._strategy, self._dry = strategy, dry
        self._written = habits.once_a_step | habits.own_buffers
        self._trials: list[list[Callable[[], object]]] = []

    def add(
        self,
        phases: Mapping[str, Objective],
        dataset: MapDataset,
        cut: Batching,
        mode: Callable[[], contextlib.AbstractContextManager[object]] | None = None,
    ) -> DummyBatch:
        """Returns a filler for such passes. Those of validation run in its `mode`."""
        size = cut.size(0) // cut.micro_batches(cut.size(0))
        read = self._dry.reader(dataset, cut, validation=mode is not None)
        batches = [b for n in range(TRIALS) if (b := read(n * size, (n + 1) * size)) is not None]
        fillers = [DummyBatch(self._strategy, batch, self._written) for batch in batches]

        def run(filler: DummyBatch, objective: Objective, seed: int) -> Batch:
            seed_all("probe", seed, device=self._dry.world.device)
            with mode() if mode else contextlib.nullcontext(), torch.set_grad_enabled(not mode):
                return filler.forward(objective)

        with self._dry.world.alone():
            filler = next((f for f in fillers if mode or _trains(f, phases)), None)
        if filler is None:
            raise InputError(
                f"--shard full found no micro-batch with a loss among {TRIALS}. Use a larger "
                "--micro-batch-size, or --shard optimizer."
            )
        self._trials += [
            [functools.partial(run, each, objective, seed) for seed, each in enumerate(fillers)]
            for objective in phases.values()
        ]
        return filler

    def settle(self) -> None:
        self._dry.notes += self._strategy.choose_units(self._trials, self._written)


def _trains(filler: DummyBatch, phases: Mapping[str, Objective]) -> bool:
    return all(filler.forward(objective) is not None for objective in phases.values())
