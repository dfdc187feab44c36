"""Gets a recipe's data sets ready: calls `data`, opens streams, and checks what comes back."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from ray_ddp.config import Option, ResolvedConfig
from ray_ddp.data.images.holdout import legacy_splits
from ray_ddp.data.images.sets import ImageSet
from ray_ddp.data.mixture import MixedSets
from ray_ddp.data.seeding import seed_all
from ray_ddp.data.sets import Sets, sets_of, title_of, val_part
from ray_ddp.data.streams.fed import FedReader
from ray_ddp.data.streams.kinds import is_ray_data
from ray_ddp.data.streams.materialized import Materialized, materialize
from ray_ddp.data.streams.read_ahead import ReadAhead
from ray_ddp.data.streams.reader import Reader
from ray_ddp.data.streams.stream import Stream
from ray_ddp.errors import InputError
from ray_ddp.loop.callbacks.users import overrides
from ray_ddp.loop.streams.checks import check_for_stream
from ray_ddp.recipe import MapDataset, Recipe, with_options
from ray_ddp.store.run import Document
from ray_ddp.utils.reachable import walk
from ray_ddp.utils.redaction import REDACTED
from ray_ddp.utils.sharing import can_change
from ray_ddp.utils.snapshot import unchanged
from ray_ddp.utils.wording import count

MAX_WEIGHTED_SAMPLES = 1 << 24  # torch.multinomial's limit


def data_path(data: str | None) -> Path | str | None:
    """Returns --data as a recipe gets it."""
    return data if data is None or "://" in data else Path(data).expanduser().absolute()


def load_sets(
    recipe: Recipe, data: str | None, options: Mapping[str, Option], seed: int, legacy: bool = False
) -> Sets:
    """Calls the recipe's `data`, with `legacy` splits if the run began with those.

    Raises InputError if it finds no files or returns no sets.
    """
    if data and REDACTED in data:
        raise InputError(f"the run keeps no secret of its data, {data}. Give it again as --data.")

    def call() -> object:
        seed_all(seed, "data")
        return with_options(recipe.data, options)(data_path(data))

    try:
        with legacy_splits(legacy):
            sets = sets_of(call)
            for part, each in sets.parts.items():
                if legacy and isinstance(each, ImageSet) and not each.is_legacy:
                    sets.parts[part] = each.read_again()  # it was read outside data()
            return sets
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"the recipe cannot read its data: {error}. Check --data.") from None


def open_sets(
    recipe: Recipe, config: ResolvedConfig, sets: Sets
) -> tuple[MapDataset, dict[str, MapDataset], Reader | ReadAhead | None]:
    """Reads the start of a training stream, and all of each validation stream."""
    train, vals, reader = sets.train, {}, None
    if isinstance(train, Stream):
        check_for_stream(recipe, config)
    for name, val in sets.vals.items():
        title = title_of(val_part(name))
        if isinstance(val, Stream):
            val = materialize(val.source, title, config.seed)
        if len(val):
            vals[name] = val
        elif name:
            raise InputError(f"the {title} is empty. Check --data.")
    if isinstance(train, Stream):
        reader = _reader_of(train, recipe, config)
        train = reader.first
    return train, vals, reader


def _reader_of(stream: Stream, recipe: Recipe, config: ResolvedConfig) -> Reader | ReadAhead:
    settings = stream, config.batch_size, recipe.drop_last, config.seed
    if is_ray_data(stream.source):  # which reads ahead by itself, and needs this process's Ray
        return Reader(*settings)
    models = [each for each in walk([recipe.model], False) if isinstance(each, nn.Module)]
    if not (
        (recipe.callbacks or models) and can_change([*recipe.callbacks, *models], stream.source)
    ):
        return ReadAhead(*settings) if config.loader_workers else Reader(*settings)
    hooks = ("after_step", "after_evaluation")
    late = [each for each in recipe.callbacks if any(overrides(each, hook) for hook in hooks)]
    return FedReader(*settings, changes_after_steps=can_change(late, stream.source))


def unread_sets(sets: Sets, seen: Document) -> tuple[MapDataset, dict[str, MapDataset], None]:
    """Puts an empty `Materialized` in the place of each stream, for a rank that reads none."""
    vals = {
        name: Materialized() if isinstance(val, Stream) else val
        for name, val in sets.vals.items()
        if not isinstance(val, Stream) or val_part(name) in seen["fingerprints"]
    }
    return Materialized() if isinstance(sets.train, Stream) else sets.train, vals, None


def check_size(train: MapDataset, recipe: Recipe, config: ResolvedConfig) -> None:
    """Raises InputError if the training set has too few samples for a step."""
    if len(train) == 0:
        raise InputError("the training stream is empty. Check --data.")
    if recipe.drop_last and len(train) < config.batch_size:
        raise InputError(
            f"drop_last leaves nothing of {count(len(train), 'sample')} at --batch-size "
            f"{config.batch_size}. Lower that."
        )


def sample_weights_of(recipe: Recipe, config: ResolvedConfig, train: MapDataset) -> Tensor | None:
    """Calls the recipe's `sample_weights`. Raises InputError if no epoch can be drawn by them."""
    if recipe.sample_weights is None:
        return None
    if isinstance(train, MixedSets):
        raise InputError("sample_weights would replace the order of ray_ddp.mix. Drop one of them.")
    seed_all(config.seed, "sample weights")
    with unchanged(train, tensors=False):
        given = with_options(recipe.sample_weights, config.options)(train)
    weights = torch.as_tensor(given, dtype=torch.float64, device="cpu")
    if weights.shape != (len(train),) or len(train) > MAX_WEIGHTED_SAMPLES:
        raise InputError(
            f"sample_weights must give a number for each of the {len(train):,} samples, and at "
            f"most {MAX_WEIGHTED_SAMPLES:,}; it gave the shape {tuple(weights.shape)}."
        )
    if not (weights.isfinite().all() and weights.min() >= 0 and weights.max() > 0):
        raise InputError("sample_weights must be finite, not negative, and not all 0.")
    return weights
