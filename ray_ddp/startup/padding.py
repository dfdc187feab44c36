"""What a launch does about padding: it measures the samples, or says what would help."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Mapping

import numpy as np
from torch.utils.data import default_collate

from ray_ddp.data.chats.tokenized import TokenizedSet
from ray_ddp.data.lengths import GPU_PASS_LENGTH, Lengths, Measure
from ray_ddp.data.retry import retried
from ray_ddp.data.seeding import preserved_generators, seed_all, seed_generators
from ray_ddp.data.shards.dataset import allows_random_access, probed_part, shards_in
from ray_ddp.errors import InputError
from ray_ddp.integrations.causal.losses import packing_of
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Batch, MapDataset, Recipe, collate_of, with_options
from ray_ddp.startup.dry_run import DryRun
from ray_ddp.startup.found_lengths import HEAVY_SHARE, MAX_MEASURED, measure_of, probe_padding
from ray_ddp.startup.workload import Workload
from ray_ddp.utils.device import is_gpu
from ray_ddp.utils.reachable import generators_of
from ray_ddp.utils.snapshot import unchanged

MAX_LENGTH = 2**31 - 1
EXAMPLE = "length=lambda sample: len(sample['input_ids'])"


def measure_lengths(
    workload: Workload, dataset: MapDataset, wanted: np.ndarray, world: World
) -> Lengths:
    """Returns the lengths of the wanted samples, and 1 for the others. Every rank reads a share."""
    recipe, config = workload.recipe, workload.config
    if recipe.length:
        length, pass_cost = Measure(with_options(recipe.length, config.options))
    else:
        assert workload.found_length
        length, pass_cost = workload.found_length
    generators = generators_of(dataset, recipe.collate)

    def read(index: int) -> Batch:
        seed_all(config.seed, "length", index)
        seed_generators(generators, config.seed, "length", index)
        return dataset[index]

    packing = packing_of(recipe)
    rules = (
        max(pass_cost, GPU_PASS_LENGTH * is_gpu(world.device)),
        bool(packing and packing.longest_row),
    )
    if isinstance(dataset, TokenizedSet):
        return Lengths(dataset.lengths, *rules)
    own = wanted[world.rank :: world.size].tolist()
    with preserved_generators(), unchanged(dataset, length, tensors=False):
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


def find_length(workload: Workload, dry: DryRun, may_group: bool) -> Measure | None:
    """Returns how to measure the training samples, if that saves padding and costs little.

    Where it does not, a run with much padding gets a note. Every rank must call it.
    """
    train, size, found, note = workload.train, dry.micro_batch_size, None, None
    collate = collate_of(dry.recipe, dry.options, validation=False)
    if not allows_random_access(train):  # for which `length` is not used
        return None
    # A collate function may need whole batches.
    with dry.world.alone(), dry.without_trace(train, model=False), contextlib.suppress(Exception):
        if collate or isinstance(probed_part(train)[0], Mapping):
            found = probe_padding(probed_part(train), collate or default_collate, size)
    if found and found.share >= HEAVY_SHARE:
        note = (
            f"Note: about {found.share:.0%} of each micro-batch is padding. Give the recipe a "
            f"`length`, such as {EXAMPLE}, for the same steps in less time."
        )
    elif found and found.masked >= HEAVY_SHARE:
        note = (
            f"Note: about {found.masked:.0%} of each sample is padding. Pad in `collate` instead, "
            "for the same steps in less time."
        )
    is_at_hand = not (workload.is_streamed or shards_in(train)) and len(train) <= MAX_MEASURED
    groups = bool(found and found.is_worth_measuring and is_at_hand and may_group)
    if dry.world.all(groups) and found:
        dry.notes.append(
            f"Note: about {found.share:.0%} of each micro-batch would be padding, so each step's "
            "samples are grouped by length, if the check finds that exact."
        )
        return measure_of(found, collate or default_collate, dry.trained)
    dry.notes += [note] if note else []
    return None
