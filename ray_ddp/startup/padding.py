"""What a launch does about padding: it measures the samples, or says that `length` would help."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import default_collate

from ray_ddp.data import nested
from ray_ddp.data.chats.tokenized import TokenizedSet
from ray_ddp.data.lengths import GPU_PASS_LENGTH, Lengths
from ray_ddp.data.loader import Collate
from ray_ddp.data.retry import retried
from ray_ddp.data.seeding import derive, preserved_generators, seed_all, seed_generators
from ray_ddp.data.shards.dataset import allows_random_access, probed_part
from ray_ddp.errors import InputError
from ray_ddp.integrations.causal.losses import packing_of
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch, MapDataset, Recipe, with_options
from ray_ddp.startup.dry_run import DryRun
from ray_ddp.startup.workload import Workload
from ray_ddp.utils.device import is_gpu
from ray_ddp.utils.reachable import generators_of
from ray_ddp.utils.snapshot import unchanged

MAX_LENGTH = 2**31 - 1
HEAVY_SHARE = 0.3  # of padding, from which a run is told
MAX_MEASURED = 200_000  # samples, of a set whose recipe has not asked for that
LOOKED_AT = 64  # samples
EXAMPLE = "length=lambda sample: len(sample['input_ids'])"


def measure_lengths(
    workload: Workload, dataset: MapDataset, wanted: np.ndarray, world: World
) -> Lengths:
    """Returns the lengths of the wanted samples, and 1 for the others. Every rank reads a share."""
    recipe, config = workload.recipe, workload.config
    assert recipe.length
    length, generators = with_options(recipe.length, config.options), generators_of(dataset)

    def read(index: int) -> Batch:
        seed_all(config.seed, "length", index)
        seed_generators(generators, config.seed, "length", index)
        return dataset[index]

    packing = packing_of(recipe)
    rules = GPU_PASS_LENGTH if is_gpu(world.device) else 0, bool(packing and packing.longest_row)
    if isinstance(dataset, TokenizedSet):
        return Lengths(dataset.lengths, *rules)
    own = wanted[world.rank :: world.size].tolist()
    with preserved_generators(), unchanged(dataset, recipe.length, tensors=False):
        samples = (retried(functools.partial(read, n), config.storage_timeout) for n in own)
        found = np.fromiter(map(_checked, map(length, samples), own), np.int32, len(own))
    values = np.ones(len(dataset), np.int32)
    for rank, part in enumerate(world.all_gather(found)):
        values[wanted[rank :: world.size]] = part
    return Lengths(values, *rules)


def with_token_lengths(dry: DryRun, train: MapDataset) -> Recipe:
    """Gives a recipe whose rows are joined a `length`, by which the workers get even shares."""
    recipe, packing, has_tokens = dry.recipe, packing_of(dry.recipe), False
    if recipe.length or not (packing and packing.longest_row) or len(train) > MAX_MEASURED:
        return recipe
    with dry.trying(train):
        has_tokens = allows_random_access(train) and _count_tokens(train[0]) >= 0
    has_tokens = dry.world.broadcast(has_tokens)
    return dataclasses.replace(recipe, length=_count_tokens) if has_tokens else recipe


def _count_tokens(sample: Batch) -> int:
    if (mask := sample.get("attention_mask")) is None:
        return len(sample["input_ids"])
    return int(np.count_nonzero(np.asarray(mask)))


def _checked(length: Batch, index: int) -> int:
    with contextlib.suppress(TypeError):
        if 0 <= (number := operator.index(length)) <= MAX_LENGTH:
            return max(1, number)
    raise InputError(
        f"the recipe's length must give a whole number from 0 to {MAX_LENGTH:,}, and gave "
        f"{length!r:.60} for sample {index}. For example: {EXAMPLE}."
    )


def padding_note(dataset: MapDataset, collate: Collate | None, size: int) -> str | None:
    """Returns advice if much of a micro-batch of that size is padding. It reads some samples."""
    if not allows_random_access(dataset):  # for which `length` is not used
        return None
    dataset = probed_part(dataset)
    chosen = np.random.default_rng(derive("probe")).integers(len(dataset), size=LOOKED_AT).tolist()
    with contextlib.suppress(Exception):  # a collate function may need whole batches
        if collate is None and not isinstance(dataset[0], Mapping):
            return None

        def batches(each: int) -> list[Batch]:
            starts = range(0, LOOKED_AT, each)
            return [(collate or default_collate)(read(chosen[n : n + each])) for n in starts]

        def read(indices: list[int]) -> list[Batch]:
            return [dataset[index] for index in indices]

        alone, together = batches(1), batches(size)
        if (share := 1 - _values_in(alone) / _values_in(together)) >= HEAVY_SHARE:
            return (
                f"Note: about {share:.0%} of each micro-batch is padding. Give the recipe a "
                f"`length`, such as {EXAMPLE}, for the same steps in less time."
            )
        masks = [batch["attention_mask"].flatten() for batch in alone]
        if (share := (torch.cat(masks) == 0).double().mean().item()) >= HEAVY_SHARE:
            return (
                f"Note: about {share:.0%} of each sample is padding. Pad in `collate` instead, and "
                f"give the recipe {EXAMPLE}, for the same steps in less time."
            )
    return None


def _values_in(batches: list[Batch]) -> int:
    return sum(tensor.numel() for _, tensor in nested.tensors(batches))
