"""Picks the samples that `evaluate` scores, and says what they are."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from torch.utils.data import ConcatDataset

from ray_ddp.data.fingerprint import fingerprint, same_data
from ray_ddp.data.images.decoded import decode_images
from ray_ddp.data.images.holdout import is_legacy, legacy_splits
from ray_ddp.data.images.sets import ImageSet, named_rows
from ray_ddp.data.images.splits import SPLITS, TEST, VALIDATION
from ray_ddp.data.sets import title_of, val_part
from ray_ddp.data.shards.settings import ShardSettings, set_shard_settings
from ray_ddp.data.streams.stream import Stream
from ray_ddp.errors import InputError
from ray_ddp.inference.held_out import Request, held_out
from ray_ddp.inference.saved import SavedRun
from ray_ddp.inference.spool import spooled
from ray_ddp.launch.ray.ray_data import with_ray_if_needed
from ray_ddp.recipe import Batch, MapDataset
from ray_ddp.startup.datasets import data_path
from ray_ddp.store.run import Document


class Selection(NamedTuple):
    dataset: MapDataset
    description: str
    name: str = ""  # of a validation set


class Choice(NamedTuple):
    """What the flags say of the samples."""

    data: str | None = None
    split: str | None = None
    skip_bad: bool = False
    weights: str = "best"
    is_whole: bool = False  # whether to keep the samples that the run has trained on


def select(run: SavedRun, stored: Document, choice: Choice) -> list[Selection]:
    """Returns a split of `data`, or of the run's own data. `stored` is the run's config.json.

    The default is the validation set, or all of `data` if that has none. Only the splits "train"
    and "all", when asked for, keep images that the run trained on. Named validation sets give a
    selection each.

    Raises:
        InputError: If there is no such split, it cannot be shown to be held out, or the recipe
            ignores a `data` that does not exist.
    """
    request, data = request_of(run, stored, choice), choice.data
    with contextlib.ExitStack() as stack, legacy_splits(stored["legacy_splits"]):
        if run.settings["recipe"] == "images" and (data or choice.split == "test"):
            return [_of_images(request, data or request.own or "", choice.skip_bad)]
        return with_ray_if_needed(lambda: _of_recipe(request), stack)


def request_of(run: SavedRun, stored: Document, choice: Choice) -> Request:
    """Finds the run's own data, and has shards read by the run's settings."""
    set_shard_settings(ShardSettings(run.settings["cache_limit"]))
    own = stored["data_path"]
    if own is None or not ("://" in own or Path(own).exists()):  # the project may have moved
        own = run.settings["data"]
    return Request(run, stored, choice.data, own, choice.split, choice.weights, choice.is_whole)


def call_data(stored: Document, choice: Choice, run: SavedRun) -> list[MapDataset]:
    """Calls the recipe's `data` for what it sets up, on a worker that is sent its samples."""
    request = request_of(run, stored, choice)
    request.load(request.data or request.own)
    return []


def _of_recipe(request: Request) -> list[Selection]:
    sets = request.load(request.data or request.own)
    check_pixel_range(request.run, sets.train)
    split = request.split or ("val" if sets.vals or not request.data else "all")
    parts = [val_part(name) for name in sets.vals if split == "val"] or [split]
    return [_of_split(request, dict(sets.parts), each) for each in parts]


def _of_split(request: Request, sets: dict[str, Batch], split: str) -> Selection:
    stored, is_other = request.stored, request.is_other
    seed, path = request.run.settings["seed"], data_path(request.data or request.own)
    if "val" in sets and sets["val"] is sets.get("test"):
        split = "test" if split == "val" and stored["val_is_test"] else split
        del sets["val" if split == "test" else "test"]
    like = sets.get("val", sets["train"])
    wants_test = split == "test" and split not in sets
    if wants_test and isinstance(like, ImageSet) and (test := like.test_set()):
        sets["test"] = test
    if split != "all" and split not in sets:
        raise InputError(
            f"the recipe's data() returns no {title_of(split)}. Pass other samples as --data, or "
            f"pick one of: {', '.join(dict.fromkeys(f'--split {n.split()[0]}' for n in sets))}."
        )
    for name in sets if split == "all" else [split]:
        if isinstance(sets[name], Stream):
            sets[name] = spooled(sets[name].source, title_of(name), seed)
            if not sets[name]:
                raise InputError(f"the {title_of(name)} is an empty stream. Check --data.")
    chosen = sets if split == "all" else {split: sets[split]}
    prints = [fingerprint(dataset, seed) for dataset in chosen.values()]
    known = [
        title_of("test" if name == "val" and stored["val_is_test"] else name)
        for name, before in stored["data"].items()
        if before and any(same_data(before, now) for now in prints)
    ]
    if is_other and isinstance(path, Path) and not path.exists() and (known or split == "test"):
        raise InputError(f"--data {path} does not exist, and the recipe's data() ignores it.")
    parts = list(chosen.values())
    dataset = parts[0] if len(parts) == 1 else ConcatDataset(parts)
    text = "all samples" if split == "all" else f"the {title_of(split)}"
    text += f" of {path}" if path else ""
    if request.wants_held_out:
        train = None if isinstance(sets["train"], Stream) else sets["train"]
        dataset, left_out = held_out(request, dataset, split, train)
        text += left_out
    if is_other and any(isinstance(each, Stream) for each in sets.values()):
        text += "; --split all scores its other samples too"
    elif is_other and len(chosen) < len(sets):
        total = sum(map(len, sets.values()))
        text += f", {len(dataset):,} of its {total:,} samples; --split all scores them all"
    if known and (is_other or known != [split != "all" and title_of(split)]):
        text += f". These samples are the run's own {' and '.join(known)}"
        text += ": is it a copy, or does data() ignore its path?" if is_other else ""
    elif not (known or is_other) and _was_seen_whole(stored, split):
        text += ". The set has changed since the run"
    return Selection(dataset, text, split.partition(" ")[2])


def _was_seen_whole(stored: Document, split: str) -> bool:
    before = stored["data"].get(split)
    return bool(before) and not (split == "train" and "stream" in before)


def _of_images(request: Request, data: str, skip_bad: bool) -> Selection:
    info, split = request.run.info, request.split
    decoded = decode_images(data, info.input_shape, skip_bad, info.pixel_range, split == "test")
    if split is None:
        has_val, has_test = (len(decoded.rows(each)) for each in (VALIDATION, TEST))
        if has_test and not has_val:  # which was the validation set of a run with legacy splits
            split = "val" if is_legacy() and not request.is_other else "test"
        else:
            split = "val" if has_val or not request.is_other else "all"
    rows = decoded.rows() if split == "all" else named_rows(decoded, SPLITS[split])
    if not len(rows):
        raise InputError(f"{data} has no image that can be read.")
    dataset: MapDataset = ImageSet(decoded, rows, info.classes, request.run.normalize)
    text = f"{'all images' if split == 'all' else f'the {title_of(split)}'} of {decoded.source}"
    if request.wants_held_out:
        dataset, left_out = held_out(request, dataset, split, None)
        text += left_out
    elif split == "all" and not request.is_other:
        text += ". These samples include the run's own training set"
    return Selection(dataset, text)


def check_pixel_range(run: SavedRun, dataset: object) -> None:
    scale, trained = getattr(dataset, "pixel_range", ()), run.info.pixel_range
    if scale and trained and scale != trained:
        raise InputError(
            f"the data is read with the pixel range {scale}, and the run has {trained}. Pass the "
            "run's to read_images, or the data's as --pixel-range."
        )
