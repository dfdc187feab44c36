"""What a recipe may not do with shards, and the cache that they need, said before step 1."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import cast

from torch.utils.data import default_collate

from ray_ddp.data.mixture import MixedSets
from ray_ddp.data.seeding import preserved_generators
from ray_ddp.data.shards.cache import block_folder, disk_room
from ray_ddp.data.shards.columns import FLOAT, INTEGER, TEXT
from ray_ddp.data.shards.dataset import ShardedDataset, allows_random_access, shards_in
from ray_ddp.data.shards.layout import MEMORY_BYTES
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch, MapDataset, Recipe
from ray_ddp.utils.logs import warn_once
from ray_ddp.utils.snapshot import unchanged

MOST_TRIED = 16  # blocks with missing values


def check_shards(recipe: Recipe, train: MapDataset) -> None:
    """Raises InputError if training would fetch the same blocks again and again."""
    if isinstance(train, MixedSets):
        for each in train.datasets:
            check_shards(recipe, cast(MapDataset, each))
    elif not allows_random_access(train):
        why = f"reads shards of over {MEMORY_BYTES >> 20} MiB at random, a block for each sample"
        if recipe.sample_weights:
            raise InputError(f"sample_weights {why}. Weight the loss instead.")
        if recipe.shuffle and not isinstance(train, ShardedDataset):
            raise InputError(
                f"the training set, a {type(train).__name__}, {why}. Return what read_shards "
                "gives: split or join sets by their patterns, and change samples in `transform`."
            )
    if not isinstance(train, ShardedDataset):
        return
    reader, layout = train.reader, train.reader.layout
    window = layout.window if recipe.shuffle else layout.largest
    # Twice, since equal blocks are replaced at about the same time. And the sizes are estimates.
    needed = 1.2 * min(2 * window, layout.bytes) if layout.is_mapped else window
    if layout.is_mapped and needed > (room := disk_room()):
        raise InputError(
            f"the shards need {needed / 1e6:,.0f} MB in {block_folder()}, which may take "
            f"{room / 1e6:,.0f} MB, half of its disk's room. Set RAY_DDP_CACHE to a larger disk."
        )
    if needed <= reader.room:
        return
    fix = f"--cache-limit {_rounded_up((needed + reader.index_bytes) / 1e9):g}"
    if layout.is_mapped:
        raise InputError(
            f"the shuffle reads {layout.lanes} blocks side by side, of up to "
            f"{layout.largest / 1e6:,.0f} MB each, and the cache cannot hold them. Use {fix}, "
            "write Parquet with a smaller row_group_size, or decompress gzipped shards."
        )
    if reader.is_remote:
        warn_once(
            "Note: the cache is smaller than the blocks that are shuffled together, so a node's "
            f"processes may each fetch some of them. {fix} would hold them."
        )


def check_alike(train: object, val: object) -> None:
    """Raises InputError if a column is text in one set, and holds numbers in the other."""
    for one, other in itertools.product(shards_in(train), shards_in(val)):
        for name in one.columns.keys() & other.columns.keys():
            kinds = one.columns[name], other.columns[name]
            if TEXT in kinds and (INTEGER in kinds or FLOAT in kinds):
                raise InputError(
                    f"the column {name} is {kinds[0]} in the training set, and {kinds[1]} in the "
                    "validation set. Write both alike. For CSV and the names of folders, give "
                    f"both column_types={{{name!r}: 'string'}}."
                )


def check_missing_values(dataset: object, collate: Callable[[list[Batch]], Batch] | None) -> None:
    """Raises InputError if a row with a missing value cannot be made a batch, while others can."""
    if not (isinstance(dataset, ShardedDataset) and dataset.nulls):
        return
    transform, layout = dataset.transform or (lambda row: row), dataset.reader.layout

    def failure(*rows: Batch) -> Exception | None:
        try:
            (collate or default_collate)([transform(copy.deepcopy(row)) for row in rows])
        except Exception as error:
            return error
        return None

    with preserved_generators(), unchanged(dataset.transform, collate, tensors=False):
        (usual,) = dataset.stored([0], keep=False)
        for name, block in itertools.islice(dataset.nulls.items(), MOST_TRIED):
            rows = map(dataset.reader.samples(block, keep=False), range(layout.rows[block]))
            row: Batch = next((r for r in cast(Iterator[Batch], rows) if r[name] is None), None)
            if row and (error := failure(usual, row)) and not failure(usual, usual):
                raise InputError(
                    f"a row of {dataset.reader.index_of(block).file} has no value for {name}, and "
                    f"the recipe fails on it ({type(error).__name__}: {error}). Remove such rows, "
                    "or give them a value in `transform`."
                )


def _rounded_up(value: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / unit) * unit
