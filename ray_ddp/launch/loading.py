"""Loads the workload on every rank. Only rank 0 reads streams, and it tells the others."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence

from ray_ddp.data.sets import Sets
from ray_ddp.data.shards.settings import ShardSettings, set_shard_settings
from ray_ddp.data.streams.digest import digest_of
from ray_ddp.data.streams.files import listed_files
from ray_ddp.data.streams.kinds import is_ray_data
from ray_ddp.data.streams.materialized import Materialized
from ray_ddp.data.streams.stream import single_process
from ray_ddp.engine.tracking.rewind import rewound
from ray_ddp.errors import refuse_inexact
from ray_ddp.launch.control.client import CoordinatorClient
from ray_ddp.launch.ray.ray_data import load_sets_for_ray, with_ray_if_needed
from ray_ddp.launch.spec import LaunchSpec
from ray_ddp.parallel.world import World
from ray_ddp.recipe import Recipe
from ray_ddp.startup.workload import Workload, load_workload
from ray_ddp.utils.reachable import sequences, variables
from ray_ddp.utils.wording import some_of

SENT_SAMPLES = 1024  # at a time
COMPARED_RANKS = 16  # and the last, whose streams rank 0 compares with its own
COMPARED_ITEMS = 8  # of a list that a stream holds


def load_on_rank(
    client: CoordinatorClient,
    spec: LaunchSpec,
    goes_first: bool,
    check: Callable[[Sets], None] | None,
    stack: contextlib.ExitStack,
) -> Workload:
    """A host's first rank goes first: the recipe's data() may download or unpack without a lock.

    Rank 0 calls `check` before it reads a stream, which `stack` will close. Call `share_samples`
    once there is a process group.
    """
    recipe, config, ranks = spec.recipe, spec.config, client.size
    assert isinstance(recipe, Recipe)
    set_shard_settings(ShardSettings.of(config))
    stack.enter_context(rewound(f"{config.storage_path}/{config.name}"))

    def load() -> Sets:
        given = recipe, config.data, config.options, config.seed, config.legacy_splits
        return with_ray_if_needed(lambda: load_sets_for_ray(*given), stack)

    sets, workload, is_resplit = load() if goes_first else None, None, False
    parts = _parts(sets) if sets and ranks > 1 else {}  # before any of them is read
    if sets and sets.sources and client.rank == 0:
        if check:
            check(sets)
        if ranks > 1:  # data() may have kept only this rank's part
            before = _numbers(sets)
            with single_process():
                sets = load()
            is_resplit = (_numbers(sets), _parts(sets)) != (before, parts)
    if sets and (client.rank == 0 or not sets.sources):
        workload = load_workload(recipe, config, sets)
        if workload.reader:
            stack.callback(workload.reader.close)
    own = workload.seen() if workload and sets and sets.sources else None
    if (seen := client.broadcast("prepared", own)) is None:
        return workload or load_workload(recipe, config, sets or load())

    if goes_first:
        workload = workload or load_workload(recipe, config, sets, seen)
    client.barrier("prepared with streams")
    sets = sets or load()
    small = [pair for pair in _numbers(sets) if 0 <= pair[1] <= ranks]
    compared = [] if client.rank else sorted({*range(min(ranks, COMPARED_RANKS)), ranks - 1})
    everyone = client.gather("numbers in streams", small, compared)
    all_parts = client.gather("parts of streams", parts if goes_first else _parts(sets), compared)
    if client.rank == 0 and not is_resplit:
        numbers = ({(name, value) for name, value in each} for each in everyone)
        _refuse_split(dict(zip(compared, numbers, strict=True)), config.allow_inexact)
        if names := [n for n in parts if any(each.get(n) != parts[n] for each in all_parts)]:
            refuse_inexact(
                config.allow_inexact,
                f"the stream's {some_of(names)} differs between the workers, as if each were to "
                "read a part. Return the whole stream from data(): rank 0 reads it for all.",
            )
    return workload or load_workload(recipe, config, sets, seen)


def _refuse_split(ranks: dict[int, set[tuple[str, int]]], allow_inexact: bool) -> None:
    """Looks, in each rank's numbers, for a split that was made before data() was called."""
    own = [{name for name, value in each if value == rank} for rank, each in ranks.items()]
    common = set.intersection(*ranks.values())
    names = [n for n in set.intersection(*own) if any((n, r) not in common for r in ranks)]
    if names:
        refuse_inexact(
            allow_inexact,
            f"the stream keeps each worker's rank, in {some_of(names)}, as if to read only a part. "
            "Return the whole stream from data(): rank 0 reads it for all.",
        )


def share_samples(workload: Workload, world: World) -> None:
    """Gives every rank the samples that rank 0 holds of the streams. It is a collective."""
    for held in (workload.train, *workload.vals.values()):
        if isinstance(held, Materialized):
            for start in range(0, world.broadcast(len(held)), SENT_SAMPLES):
                part = slice(start, start + SENT_SAMPLES)
                held.pickles[part] = world.broadcast(held.pickles[part])


def _numbers(sets: Sets) -> list[tuple[str, int]]:
    """Returns the whole numbers that the streams keep or name, and those of their settings."""
    sources = [each for each in sets.sources if not is_ray_data(each)]
    found = [(name, value) for _, name, value in variables(sources, ())]
    parts = (part for source in sources for part in vars(source).values())
    for part in filter(dataclasses.is_dataclass, parts):  # as split_dataset_by_node leaves one
        found += getattr(part, "__dict__", {}).items()
    return sorted({(name, value) for name, value in found if type(value) is int})


def _parts(sets: Sets) -> dict[str, int]:
    """Returns a digest of each list or array that the streams keep or name, and of their files."""
    sources = [each for each in sets.sources if not is_ray_data(each)]
    found = {"list of files": digest_of([listed_files(each) for each in sources]).exact}
    for name, items in sequences(sources):
        found[name] = found.get(name, 0) ^ _digest(items)
    return found


def _digest(items: Sequence[object]) -> int:
    """Goes by names without their folders and in any order, in which hosts may differ."""
    if all(isinstance(each, str | os.PathLike) for each in items[:COMPARED_ITEMS]):
        return digest_of(sorted(os.path.basename(str(each)) for each in items)).exact
    digest = digest_of([len(items), *items[:COMPARED_ITEMS]])
    return digest_of([digest.exact, f"{digest.level:.4g}"]).exact
