"""What a recipe may not do with shards, and the cache that they need, said before step 1."""

import math

from ray_ddp.data.shards.cache import block_folder, disk_room
from ray_ddp.data.shards.dataset import ShardedDataset, allows_random_access
from ray_ddp.data.shards.layout import MEMORY_BYTES
from ray_ddp.errors import InputError
from ray_ddp.logs import warn_once
from ray_ddp.recipe import MapDataset, Recipe


def check_shards(recipe: Recipe, train: MapDataset) -> None:
    """Raises InputError if training would fetch the same blocks again and again."""
    if not allows_random_access(train):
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
            "or write Parquet with a smaller row_group_size."
        )
    if reader.is_remote:
        warn_once(
            "Note: the cache is smaller than the blocks that are shuffled together, so a node's "
            f"processes may each fetch some of them. {fix} would hold them."
        )


def _rounded_up(value: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / unit) * unit
