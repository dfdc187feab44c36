"""Fills in the `collate` and `forward` that a recipe of dict batches leaves out.

A recipe that works as it is written stays as it is. For any other, each way of joining its data
to its model is tried on one micro-batch, and the first that works is taken.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ray_ddp.check.dry_run import DryRun
from ray_ddp.data.arrays import is_batched
from ray_ddp.data.columns import LABEL_NAMES, Columns, collated, read_by
from ray_ddp.data.cpu_fallback import CpuFallback, helped_on
from ray_ddp.data.loader import Collate, Loader
from ray_ddp.data.sampler import MicroBatch
from ray_ddp.engine.objective import objectives_of
from ray_ddp.integrations.keywords import (
    SPAN,
    KeywordForward,
    LabelledForward,
    OwnLossForward,
    columns_of,
    keywords_of,
    pretrained_in,
)
from ray_ddp.recipe import Batch, MapDataset, Recipe, collate_of
from ray_ddp.utils.device import CPU
from ray_ddp.utils.wording import some_of

Works: TypeAlias = Callable[[Recipe, Batch], bool]
FAILED = object()  # not None, which is a batch whose samples were all dropped
TRIED = 64  # samples, among which a column that cannot be padded will show


def for_training(dry: DryRun, train: MapDataset, val: MapDataset | None, size: int) -> Recipe:
    """Returns the recipe to train by, and notes any columns that it leaves out.

    Every rank must call it. `size` is that of a micro-batch.
    """
    fitting = Fitting(dry, train, val, size, validation=False)
    recipe = fitting.first(fitting.gives_a_loss, _forwards(dry.recipe, dry.trained.model))
    if recipe is not dry.recipe and (unused := fitting.unused(recipe)):
        dry.notes.append(f"Note: the model is not given the samples' {some_of(unused)}.")
    return recipe


def for_scoring(dry: DryRun, dataset: MapDataset, size: int) -> Recipe:
    """Returns the recipe to score the set by."""
    fitting = Fitting(dry, dataset, dataset, size, validation=True)
    return fitting.first(fitting.gives_a_loss, _forwards(dry.recipe, dry.trained.model))


@dataclass
class Fitting:
    """Tries variants of the dry run's recipe on `dataset`, and leaves no trace."""

    dry: DryRun
    dataset: MapDataset
    val: MapDataset | None
    size: int
    validation: bool  # whether `dataset` is read as in validation

    def first(self, works: Works, forwards: Sequence[KeywordForward | None]) -> Recipe:
        """Returns the first variant that works, or else the one whose error will say most.

        None among the `forwards` stands for the recipe's own.
        """
        written = self.dry.recipe
        if is_batched(self.dataset):
            return written
        has_dicts, collates = self.dry.world.broadcast(self._look(written))
        if not has_dicts or self._passes(works, written):
            return written
        variants = list(self._variants(forwards))
        found = next((each for each in variants if self._passes(works, each)), None)
        has_no_loss = not (written.loss or written.step or written.forward)
        is_meant = not collates or has_no_loss or _is_torchs(written.loss)
        return found or (variants[0] if is_meant and _takes_labels(self._model) else written)

    def gives_a_loss(self, recipe: Recipe, batch: Batch) -> bool:
        dry, device = self.dry, self.dry.world.device
        bare = dataclasses.replace(recipe, metrics={})  # whose errors are none of the fit's
        phases = objectives_of(bare, dry.options, dry.precision, device, CpuFallback())[
            self.validation
        ]
        outputs = (helped_on(device, each)(self._model, batch) for each in phases.values())
        return any(isinstance(each.loss, Tensor) or each.outputs is not None for each in outputs)

    def unused(self, recipe: Recipe) -> list[str]:
        """Returns the columns that reach neither the recipe's collate nor the model."""
        assert isinstance(recipe.collate, functools.partial)
        own, columns, selects_first = recipe.collate.args
        with self._without_trace():
            sample = self._attempt(self.dataset, _first, 1)
        if not (selects_first and isinstance(sample, Mapping)):
            return []
        return [name for name in sample if name not in columns.kept(sample, read_by(own))]

    @property
    def _model(self) -> nn.Module:
        return self.dry.trained.model

    def _look(self, recipe: Recipe) -> tuple[bool, bool]:
        """Tells whether there are dicts to try the recipe on, and whether it can collate them."""
        with self._without_trace():
            is_dict = isinstance(self._attempt(self.dataset, _first, 1), Mapping)
            batch = self._batch(recipe) if is_dict or recipe.collate or recipe.val_collate else None
        has_dicts = batch is not None and (is_dict or isinstance(batch, Mapping))
        return has_dicts, batch is not FAILED

    def _variants(self, forwards: Sequence[KeywordForward | None]) -> Iterator[Recipe]:
        recipe = self.dry.recipe
        for columns in dict.fromkeys([columns_of(self._model), Columns()]):
            collate = self._collate(columns, self.dataset, self.validation)
            val_collate = None
            if recipe.val_collate and self.val is not None:
                val_collate = self._collate(columns, self.val, validation=True)
            for forward in forwards:
                yield dataclasses.replace(
                    recipe,
                    collate=collate,
                    val_collate=val_collate,
                    forward=forward or recipe.forward,
                )

    def _collate(self, columns: Columns, dataset: MapDataset, validation: bool) -> Collate:
        """Other columns are kept from the library's collators. A user's may need them."""
        own = collate_of(self.dry.recipe, self.dry.options, validation)
        is_users = own is not None and not getattr(own, "__module__", "").startswith("transformers")
        # A partial, since the dry run and the loader look through one for state and generators.
        ways = [functools.partial(collated, own, columns, s) for s in (not is_users, is_users)]
        with self._without_trace():
            tried = enumerate(ways if own else ())
            works = (n for n, way in tried if self._attempt(dataset, way, TRIED) is not FAILED)
            chosen = next(works, 0)
        return ways[self.dry.world.broadcast(chosen)]

    def _passes(self, works: Works, recipe: Recipe) -> bool:
        passes = False
        with (
            self._without_trace(),
            contextlib.suppress(Exception),
            torch.set_grad_enabled(not self.validation),
        ):
            batch = self._batch(recipe)
            passes = batch is not FAILED and works(recipe, batch)
        return self.dry.world.broadcast(passes)

    def _batch(self, recipe: Recipe) -> Batch:
        collate = collate_of(recipe, self.dry.options, self.validation)
        return self._attempt(self.dataset, collate, self.size, self.dry.world.device)

    def _attempt(
        self, dataset: MapDataset, collate: Collate | None, size: int, device: torch.device = CPU
    ) -> Batch:
        """Returns a batch of the first samples, or FAILED."""
        micro = MicroBatch(-1, -1, 0, np.arange(min(size, len(dataset))))
        with contextlib.suppress(Exception):
            return next(iter(Loader(dataset, [micro], self.dry.seed, device, collate)))[1]
        return FAILED

    @contextlib.contextmanager
    def _without_trace(self) -> Iterator[None]:
        with self.dry.without_trace(self.dataset, self.val), self.dry.world.alone():
            yield


def _forwards(recipe: Recipe, model: nn.Module) -> list[KeywordForward | None]:
    """Returns the ways to call the model, with the likeliest first."""
    names = keywords_of(model)
    if recipe.step or recipe.forward:
        return [None]
    if recipe.loss is None:
        # Cross-entropy must not stand in for a loss of the model's that has failed.
        return [
            OwnLossForward(names),
            None,
            *([] if _takes_labels(model) else [KeywordForward(names)]),
        ]
    of_logits: list[KeywordForward | None] = [KeywordForward(names), LabelledForward(names)]
    return [*of_logits, None] if _is_torchs(recipe.loss) else [None, *of_logits]


def _first(samples: list[Batch]) -> Batch:
    return samples[0]


def _is_torchs(loss: object) -> bool:
    return getattr(loss, "__module__", "").startswith("torch.nn")


def _takes_labels(model: nn.Module) -> bool:
    named = not keywords_of(model).isdisjoint([*LABEL_NAMES, *SPAN])
    return named or next(pretrained_in(model), None) is not None
