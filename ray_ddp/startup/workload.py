"""What a launch trains: a recipe's data and model, loaded alike on every rank."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from ray_ddp.checkpoint.formats.v1 import stored_info
from ray_ddp.checkpoint.identity import describe_model, describe_settings
from ray_ddp.config import ResolvedConfig
from ray_ddp.data.arrays import is_batched
from ray_ddp.data.contents import digest_of_files
from ray_ddp.data.describe import describe
from ray_ddp.data.fingerprint import Fingerprint, fingerprint
from ray_ddp.data.lengths import Measure
from ray_ddp.data.mixture import MixedSets
from ray_ddp.data.sets import Sets, val_part
from ray_ddp.data.shards.checks import check_shards
from ray_ddp.data.streams.materialized import Materialized
from ray_ddp.data.streams.read_ahead import ReadAhead
from ray_ddp.data.streams.reader import Reader
from ray_ddp.errors import InputError
from ray_ddp.integrations.lightning import check_lightning
from ray_ddp.recipe import DataInfo, MapDataset, Recipe
from ray_ddp.startup.datasets import (
    check_size,
    data_path,
    load_sets,
    open_sets,
    sample_weights_of,
    unread_sets,
)
from ray_ddp.startup.frozen_origin import Built
from ray_ddp.startup.model import build_model
from ray_ddp.store.run import Document
from ray_ddp.utils import paging
from ray_ddp.utils.checksum import checksum
from ray_ddp.utils.redaction import redacted


@dataclass
class Workload:
    recipe: Recipe
    config: ResolvedConfig
    train: MapDataset  # of a stream, the first samples
    vals: dict[str, MapDataset]  # the validation sets by name; a lone one has the name ""
    info: DataInfo
    built: Built
    fingerprints: dict[str, Fingerprint | None]  # by the keys of `Sets.parts`
    sample_weights: Tensor | None
    reader: Reader | ReadAhead | None = None  # of a training stream, on rank 0
    val_is_test: bool = False  # it is then scored, but steers nothing
    found_length: Measure | None = None  # for training, if the recipe has no `length`

    @property
    def val(self) -> MapDataset | None:
        """The first validation set."""
        return next(iter(self.vals.values()), None)

    @property
    def is_streamed(self) -> bool:
        """Whether the training set is a stream."""
        return isinstance(self.train, Materialized)

    @property
    def sets(self) -> list[object]:
        """The data sets that this rank reads during the run."""
        train = self.reader.source if isinstance(self.reader, Reader) else self.train
        return [train, *self.vals.values()]

    @property
    def model(self) -> nn.Module:
        return self.built.model

    def seen(self) -> Document:
        """Returns, as JSON, what a rank that reads no stream must know to build the same."""
        streams = {
            name: each for name, each in self.fingerprints.items() if each and "stream" in each
        }
        return {"info": stored_info(self.info), "fingerprints": streams}

    def identity(self, reads_files: bool = True) -> Document:
        """Returns config.json but for the optimizer. Call it before a strategy takes the model."""
        recipe, weights, path = self.recipe, self.sample_weights, data_path(self.config.data)
        data = {
            "data_path": path and redacted(str(path)),
            "data_files": self._digest_of_files(path) if reads_files else None,
            "widened": bool(self.built.widened),
            "best": recipe.best,
            "recipe": {
                "shuffle": bool(recipe.shuffle),
                "drop_last": bool(recipe.drop_last),
                # In half precision, since another processor may round them differently.
                "sample_weights": None if weights is None else checksum([weights.bfloat16()]),
                "mix": self.train.stated if isinstance(self.train, MixedSets) else None,
                "scheduler": recipe.scheduler is not None,
                "scheduler_interval": self.config.scheduler_interval or "step",
            },
            "info": stored_info(self.info),
            "data": self.fingerprints,
            "legacy_splits": self.config.legacy_splits,
            "val_is_test": self.val_is_test,
            "pinned_options": sorted(self.config.derived_options),
            "skipped_files": dict(getattr(self.train, "skipped", {})),
        }
        return describe_settings(self.config) | data | describe_model(self.model)

    def _digest_of_files(self, path: Path | str | None) -> str | None:
        """Arrays and shards have fingerprints of their whole, and other sets may read any file."""
        is_known = is_batched(self.train) or "shards" in (self.fingerprints["train"] or {})
        if is_known or not isinstance(path, Path):
            return None
        return digest_of_files(path, Path(self.config.storage_path).expanduser().absolute())


def load_workload(
    recipe: Recipe, config: ResolvedConfig, sets: Sets | None = None, seen: Document | None = None
) -> Workload:
    """Returns the same on every rank, since each function starts from a derived seed.

    Given what rank 0 has `seen`, it reads no stream, and leaves an empty set in its place.
    Close the `reader` when done with it.
    """
    sets = sets or load_sets(recipe, config.data, config.options, config.seed, config.legacy_splits)
    val_is_test = sets.val_is_test and not config.legacy_splits
    if val_is_test and (recipe.best or config.early_stop_patience):
        steering = "`best`" if recipe.best else "--early-stop-patience"
        raise InputError(
            f"{steering} needs a validation set, and the recipe has only a test set, which must "
            "not choose the weights. Drop it, or have data() split one off the training set and "
            "return (train_set, val_set, test_set)."
        )
    train, vals, reader = (
        open_sets(recipe, config, sets) if seen is None else unread_sets(sets, seen)
    )
    try:
        workload = _workload(recipe, config, train, vals, seen)
        return dataclasses.replace(workload, reader=reader, val_is_test=val_is_test)
    except BaseException:
        if reader:
            reader.close()
        raise


def _workload(
    recipe: Recipe,
    config: ResolvedConfig,
    train: MapDataset,
    vals: dict[str, MapDataset],
    seen: Document | None,
) -> Workload:
    check_shards(recipe, train)
    if seen is None:
        check_size(train, recipe, config)
        info = describe(train, next(iter(vals.values()), None), config.seed)
    else:
        info = dataclasses.replace(DataInfo.from_saved(seen["info"]), restoring=False)
    vals = {} if config.timing_only else vals
    prints: dict[str, Fingerprint | None] = {"train": None, "val": None}
    for name, dataset in {"train": train, **{val_part(n): v for n, v in vals.items()}}.items():
        if seen and isinstance(dataset, Materialized):
            prints[name] = seen["fingerprints"][name]
        else:
            prints[name] = fingerprint(dataset, config.seed)
    weights = sample_weights_of(recipe, config, train)
    with paging.building() if config.shard == "full" else contextlib.nullcontext():
        told = dataclasses.replace(info, restoring=config.resumes)
        built = build_model(recipe, told, config.options, config.seed, config.precision != "native")
    check_lightning(recipe, built.model)
    has_half_inputs = info.input_dtype in ("bfloat16", "float16")
    if built.widened and has_half_inputs and config.precision not in ("bf16", "fp16"):
        raise InputError(
            f"the inputs are {info.input_dtype}, and the weights are trained in float32, since "
            "small updates would round to nothing. Add --precision bf16 to compute in half "
            "precision, or --precision native to train the weights in it too."
        )
    if not any(parameter.requires_grad for parameter in built.model.parameters()):
        raise InputError("the model has no trainable parameters. Unfreeze at least one.")
    if not vals and config.early_stop_patience and not recipe.callbacks:
        raise InputError("--early-stop-patience needs a validation set, and the recipe has none.")
    return Workload(recipe, config, train, vals, info, built, prints, weights)
