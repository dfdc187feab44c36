"""Picks the samples that `evaluate` scores, and says what they are."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from torch.utils.data import ConcatDataset

from ray_ddp.data.fingerprint import fingerprint, same_data
from ray_ddp.data.images.sets import decode_images
from ray_ddp.data.shards.settings import ShardSettings, set_shard_settings
from ray_ddp.data.streams.held import held_whole
from ray_ddp.data.streams.stream import Stream
from ray_ddp.engine.datasets import data_path
from ray_ddp.errors import InputError
from ray_ddp.inference.saved import SavedRun
from ray_ddp.launch.ray.ray_data import load_sets_for_ray, with_ray_if_needed
from ray_ddp.recipe import MapDataset
from ray_ddp.store.run import Document

TITLES = {"train": "training set", "val": "validation set", "test": "test set"}


class Selection(NamedTuple):
    dataset: MapDataset
    description: str


def select(
    run: SavedRun, stored: Document, data: str | None, split: str | None, skip_bad: bool
) -> Selection:
    """Returns a split of `data`, or of the run's own data. `stored` is the run's config.json.

    The default is the validation set, or all of `data` if that has none.

    Raises:
        InputError: If there is no such split, or the recipe ignores a `data` that does not exist.
    """
    set_shard_settings(ShardSettings(run.settings.get("cache_limit", ShardSettings.cache_limit)))
    own = stored.get("data_path")
    if own is None or not ("://" in own or Path(own).exists()):  # the project may have moved
        own = run.settings["data"]
    if run.settings["recipe"] == "images" and (data or split == "test"):
        return _of_images(run, data or own, own, split, skip_bad)
    with contextlib.ExitStack() as stack:
        return with_ray_if_needed(lambda: _of_recipe(run, stored, data, own, split), stack)


def _of_recipe(
    run: SavedRun, stored: Document, data: str | None, own: str | None, split: str | None
) -> Selection:
    seed, path = run.settings["seed"], data_path(data or own)
    loaded = load_sets_for_ray(run.recipe, data or own, run.options, seed)._asdict()
    sets = {name: dataset for name, dataset in loaded.items() if dataset is not None}
    _check_pixel_range(run, sets["train"])
    split = split or ("val" if "val" in sets or not data else "all")
    if split != "all" and split not in sets:
        raise InputError(
            f"the recipe's data() returns no {TITLES[split]}. Pass other samples as --data, or "
            f"pick one of: {', '.join(f'--split {name}' for name in sets)}."
        )
    for name in sets if split == "all" else [split]:
        if isinstance(sets[name], Stream):
            sets[name] = held_whole(sets[name].source, TITLES[name], seed)
            if not sets[name]:
                raise InputError(f"the {TITLES[name]} is an empty stream. Check --data.")
    chosen = sets if split == "all" else {split: sets[split]}
    prints = [fingerprint(dataset, seed) for dataset in chosen.values()]
    known = [
        TITLES[name]
        for name, before in stored["data"].items()
        if before and any(same_data(before, now) for now in prints)
    ]
    is_other = bool(data) and path != data_path(own)
    if is_other and isinstance(path, Path) and not path.exists() and (known or split == "test"):
        raise InputError(f"--data {path} does not exist, and the recipe's data() ignores it.")
    text = "all samples" if split == "all" else f"the {TITLES[split]}"
    text += f" of {path}" if path else ""
    if is_other and any(isinstance(each, Stream) for each in sets.values()):
        text += "; --split all scores its other samples too"
    elif is_other and len(chosen) < len(sets):
        total = sum(map(len, sets.values()))
        text += f", {len(sets[split]):,} of its {total:,} samples; --split all scores them all"
    if known and (is_other or known != [TITLES.get(split)]):
        text += f". These samples are the run's own {' and '.join(known)}"
        text += ": is it a copy, or does data() ignore its path?" if is_other else ""
    elif not (known or is_other) and _was_seen_whole(stored, split):
        text += ", which has changed since the run"
    parts = list(chosen.values())
    return Selection(parts[0] if len(parts) == 1 else ConcatDataset(parts), text)


def _was_seen_whole(stored: Document, split: str) -> bool:
    before = stored["data"].get(split)
    return bool(before) and not (split == "train" and "stream" in before)


def _of_images(run: SavedRun, data: str, own: str, split: str | None, skip_bad: bool) -> Selection:
    info = run.info
    decoded = decode_images(data, info.input_shape, skip_bad, info.pixel_range, split)
    split = split or decoded.held_out_name() or "all"
    every = [row for row in range(len(decoded.images)) if row not in decoded.bad]
    rows = every if split == "all" else decoded.named_rows(split)
    if not rows:
        raise InputError(f"{data} has no image that can be read.")
    text = f"{'all images' if split == 'all' else f'the {TITLES[split]}'} of {decoded.source}"
    if split == "all" and decoded.source == data_path(own):
        text += ". These samples include the run's own training set"
    return Selection(decoded.dataset(rows, info.classes, run.normalize), text)


def _check_pixel_range(run: SavedRun, dataset: MapDataset) -> None:
    scale, trained = getattr(dataset, "pixel_range", ()), run.info.pixel_range
    if scale and trained and scale != trained:
        raise InputError(
            f"the data is read with the pixel range {scale}, and the run has {trained}. Pass the "
            "run's to read_images, or the data's as --pixel-range."
        )
