"""Fills in the `collate` and `forward` that a recipe of dict batches leaves out.

The model's signature decides how it is called. A recipe that makes that call itself, or whose model
is no Hugging Face one, stays as it is if it works.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor, nn

from ray_ddp.check.samples import Samples
from ray_ddp.data.arrays import is_batched
from ray_ddp.data.columns import LABEL_NAMES, Columns, collated, read_by
from ray_ddp.data.cpu_fallback import CpuFallback, helped_on
from ray_ddp.data.loader import Collate
from ray_ddp.integrations import huggingface
from ray_ddp.integrations.causal.losses import CausalForward, PreferenceStep
from ray_ddp.integrations.causal.tokens import Packing, causal_model
from ray_ddp.integrations.huggingface import SPAN, KeywordForward, OwnLossForward
from ray_ddp.recipe import Batch, MapDataset, MetricObject, Recipe, collate_of
from ray_ddp.startup.dry_run import DryRun
from ray_ddp.startup.objectives import is_torchs, objectives_of
from ray_ddp.startup.packing import find_packing
from ray_ddp.utils.device import CPU
from ray_ddp.utils.wording import some_of

Works: TypeAlias = Callable[[Recipe, Batch], bool]
FAILED = object()  # not None, which is a batch whose samples were all dropped
COLLATED = 64  # samples, among which a column that cannot be padded will show


def adapted(
    dry: DryRun,
    dataset: MapDataset,
    val: MapDataset | None,
    validation: bool,
    works: Works | None = None,
) -> Recipe:
    """Returns the recipe by which to train or score, and notes any columns that it leaves out.

    Every rank must call it. With `works`, the recipe is for outputs alone, and takes no loss.
    """
    recipe, model = dry.recipe, dry.trained.model
    if is_batched(dataset):
        return recipe
    if isinstance(recipe.step, PreferenceStep) and works is None:
        step = PreferenceStep(_packing(dry, recipe, dataset, validation))
        return dataclasses.replace(recipe, step=step)
    sample = _batch(dry, dataset, _first, 1)
    collate = collate_of(recipe, dry.options, validation)
    batch = _batch(dry, dataset, collate, 2) if collate or isinstance(sample, Mapping) else None
    if not (isinstance(batch, Mapping) or (batch is FAILED and isinstance(sample, Mapping))):
        return recipe

    def passes(tried: Recipe) -> bool:
        found, size = False, dry.least_samples
        with dry.trying(dataset), torch.set_grad_enabled(not validation):
            own = _batch(
                dry, dataset, collate_of(tried, dry.options, validation), size, dry.world.device
            )
            found = own is not FAILED and (
                works or functools.partial(_gives_a_loss, dry, validation)
            )(tried, own)
        return dry.world.broadcast(found)

    calls_the_model = bool(recipe.forward or (recipe.step and works is None))
    is_librarys = huggingface.is_pretrained(model)
    if (calls_the_model or not is_librarys) and batch is not FAILED and passes(recipe):
        return recipe
    columns = huggingface.columns_of(model)
    own_val = val if recipe.val_collate else None
    changed = dataclasses.replace(
        recipe,
        collate=_collate(dry, columns, dataset, validation),
        val_collate=None if own_val is None else _collate(dry, columns, own_val, True),
    )
    if not calls_the_model:
        forward = KeywordForward.of(model)
        if works is None and recipe.loss is None and _has_own_loss(model, forward, batch):
            forward = OwnLossForward(forward.names, True)
            forward = (
                _counting(dry, forward, changed, dataset, validation) if is_librarys else forward
            )
        elif works is None and not (recipe.loss is None or is_torchs(recipe.loss)):
            whole = dataclasses.replace(forward, whole_output=True)  # as in output.logits
            forward = whole if passes(dataclasses.replace(changed, forward=whole)) else forward
        changed = dataclasses.replace(changed, forward=forward)
    elif not is_librarys and batch is not FAILED and not passes(changed):
        return recipe  # whose own error says most
    if isinstance(changed.collate, functools.partial) and isinstance(sample, Mapping):
        own, _, selects_first = changed.collate.args
        kept = columns.kept(sample, read_by(own)) if selects_first else sample
        if not validation and (unused := [name for name in sample if name not in kept]):
            dry.notes.append(f"Note: the model is not given the samples' {some_of(unused)}.")
    return changed


def _counting(
    dry: DryRun, forward: OwnLossForward, recipe: Recipe, dataset: MapDataset, validation: bool
) -> OwnLossForward:
    """Returns the forward with the rule by which the model's loss counts labels, if it has one."""
    if packing := _packing(dry, recipe, dataset, validation):
        return CausalForward(forward.names, True, first_label=1, packing=packing)
    collate, first = collate_of(recipe, dry.options, validation), None
    with dry.trying(dataset), torch.no_grad():
        batch = _batch(dry, dataset, collate, dry.least_samples, dry.world.device)
        first = forward.find_first_label(dry.trained.model, batch)
    kind = CausalForward if (first := dry.world.broadcast(first)) == 1 else OwnLossForward
    return kind(forward.names, True, first_label=first)


def _packing(dry: DryRun, recipe: Recipe, dataset: MapDataset, validation: bool) -> Packing | None:
    """Finds a causal language model's short cuts, unless something needs all its logits."""
    model, found = dry.trained.model, None
    reads_logits = any(not isinstance(each, MetricObject) for each in recipe.metrics.values())
    reads_logits |= bool((recipe.metrics or recipe.score) and not recipe.generate)
    if causal_model(model) is None or reads_logits or dry.compiles:
        return None
    with dry.trying(dataset):
        collate = collate_of(recipe, dry.options, validation)
        found = find_packing(model, _batch(dry, dataset, collate, 2, dry.world.device))
    packing = dry.world.broadcast(found)
    if not (packing and packing.longest_row):
        dry.notes.append("Note: the rows stay padded, since joining them is not shown to be exact.")
    return packing


def _has_own_loss(model: nn.Module, forward: KeywordForward, batch: Batch) -> bool:
    takes_labels = not forward.names.isdisjoint([*LABEL_NAMES, *SPAN, "return_loss"])
    has_no_labels = batch is not FAILED and huggingface.targets_of(batch) is None
    takes_any = huggingface.columns_of(model).names is None
    return takes_labels or has_no_labels or takes_any or huggingface.is_pretrained(model)


def _gives_a_loss(dry: DryRun, validation: bool, recipe: Recipe, batch: Batch) -> bool:
    device, bare = dry.world.device, dataclasses.replace(recipe, metrics={})
    phases = objectives_of(
        bare, dry.options, dry.precision, device, CpuFallback(), None, validation
    )
    outputs = (helped_on(device, each)(dry.trained.model, batch) for each in phases.values())
    return any(isinstance(each.loss, Tensor) or each.outputs is not None for each in outputs)


def _collate(dry: DryRun, columns: Columns, dataset: MapDataset, validation: bool) -> Collate:
    """Returns a collate that gives the model's keywords.

    The library's collators see no other columns. A user's sees all, unless it fails on them.
    """
    own = collate_of(dry.recipe, dry.options, validation)
    is_users = own is not None and not getattr(own, "__module__", "").startswith("transformers")
    sees_all = is_users and _batch(dry, dataset, own, COLLATED) is not FAILED
    # A partial, since snapshots and the loader look through one for state and generators.
    return functools.partial(collated, own, columns, not dry.world.broadcast(sees_all))


def _batch(
    dry: DryRun, dataset: MapDataset, collate: Collate | None, size: int, device: torch.device = CPU
) -> Batch:
    """Returns a batch of so many samples, or FAILED."""
    with dry.without_trace(dataset, model=False), contextlib.suppress(Exception):
        return Samples(dataset, collate, dry.seed, device).batch(size)
    return FAILED


def _first(samples: list[Batch]) -> Batch:
    return samples[0]
