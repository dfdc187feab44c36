"""Passes that count for nothing, with which a rank keeps in step under --shard full.

Every pass is then a collective, while a batch is cut as in any other run, and so unevenly.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ray_ddp.data import nested
from ray_ddp.engine.objective import Combine, Objective, Supervised
from ray_ddp.parallel.buffers import copies, put_back
from ray_ddp.parallel.strategy import Strategy
from ray_ddp.recipe import Batch


@dataclass
class DummyBatch:
    strategy: Strategy
    batch: Batch
    written: Collection[str]  # the parameters that forward changes

    @contextlib.contextmanager
    def without_trace(self) -> Iterator[None]:
        """Puts back the buffers after the block's passes."""
        trained = self.strategy.trained
        before = copies(trained, {*dict(trained.named_buffers()), *self.written})
        yield
        put_back(trained, before, resize=False)

    def forward(self, objective: Objective) -> Batch:
        """Returns the loss, or for a loss on the whole batch the outputs and targets."""
        batch, model = nested.map_tensors(torch.clone, self.batch), self.strategy.model
        if isinstance(objective, Supervised) and objective.weighting.combine is Combine.WHOLE:
            return objective.forward(model, batch)
        return objective(model, batch).loss

    def term(self, objective: Objective, wanted: Sequence[bool] | None = None) -> Tensor | None:
        """Returns what depends on the `wanted` ones of the outputs that can have a gradient."""
        found = [t for _, t in nested.tensors(self.forward(objective)) if t.requires_grad]
        terms = [t.real.sum() for n, t in enumerate(found) if wanted is None or wanted[n]]
        return functools.reduce(torch.add, terms) if terms else None

    def sit_out(self, objective: Objective) -> None:
        """Takes part in a pass of the others that has no backward pass."""
        with self.without_trace():
            self.strategy.run_pass(functools.partial(self.forward, objective))
