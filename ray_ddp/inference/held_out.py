"""Makes sure that what `evaluate` scores as held out was held out from the run."""

from dataclasses import dataclass

import numpy as np

from ray_ddp.checkpoint.seen_images import SeenImages, read_seen_images, seen_images
from ray_ddp.data.fingerprint import fingerprint, same_data
from ray_ddp.data.images.sets import ImageSet
from ray_ddp.data.sets import Sets
from ray_ddp.errors import InputError
from ray_ddp.inference.saved import SavedRun
from ray_ddp.launch.ray.ray_data import load_sets_for_ray
from ray_ddp.recipe import MapDataset
from ray_ddp.startup.datasets import data_path
from ray_ddp.store.run import Document
from ray_ddp.utils.logs import notes_sent_to
from ray_ddp.utils.wording import count

PICKED = (
    "the run chose its best weights by these test samples, which were its validation set. Pass "
    "--weights last, or --split val."
)


@dataclass
class Request:
    """What `evaluate` was asked to score."""

    run: SavedRun
    stored: Document  # the run's config.json
    data: str | None
    own: str | None  # where the run's own data lies
    split: str | None
    weights: str
    is_whole: bool

    @property
    def wants_held_out(self) -> bool:
        return not self.is_whole and self.split not in ("train", "all")

    @property
    def is_other(self) -> bool:
        return bool(self.data) and data_path(self.data) != data_path(self.own)

    @property
    def picks_by_val(self) -> bool:
        """Whether the run's validation set had a say in the weights."""
        return self.weights == "best" and not self.stored["val_is_test"]

    def load(self, data: str | None) -> Sets:
        run, legacy = self.run, self.stored["legacy_splits"]
        # `sft` and `dpo` take the run's chat template from it.
        options: dict = {"stored_info": run.info} | run.options
        return load_sets_for_ray(run.recipe, data, options, run.settings["seed"], legacy)

    def is_runs(self, part: str, dataset: MapDataset) -> bool:
        """Tells whether the samples are the run's "train" set, or one of its "val" sets."""
        now = fingerprint(dataset, self.run.settings["seed"])
        stored = self.stored["data"].items()
        return any(same_data(each, now) for name, each in stored if name.startswith(part))


def held_out(
    request: Request, dataset: MapDataset, split: str, train: MapDataset | None
) -> tuple[MapDataset, str]:
    """Returns the samples to score, and words on any that were left out.

    Images are told apart one by one. Other samples are vouched for by a set that is unchanged:
    themselves, or `train`, the training set that came with them.

    Raises:
        InputError: If no sample is left, or the run may have trained on them.
    """
    if isinstance(dataset, ImageSet) and (seen := _seen(request)):
        return _unseen(dataset, seen, split == "test" and request.picks_by_val)
    if request.is_runs("val", dataset):
        if split == "test" and request.picks_by_val:
            raise InputError(PICKED)
    elif _may_be_trained_on(request, dataset, split, train):
        raise InputError(
            "the data is not as the run had it, so the run may have trained on these samples. "
            "Restore the data, or pass samples that it has never seen as --data, with --split all."
        )
    return dataset, ""


def _seen(request: Request) -> SeenImages | None:
    """Reads the run's record, or else makes it from data that is still as the run had it."""
    if seen := read_seen_images(request.run.folder):
        return seen
    for data in dict.fromkeys([request.own, request.data or request.own]):
        try:
            with notes_sent_to(lambda _: None):
                sets = request.load(data)
        except InputError:
            continue
        if isinstance(sets.train, ImageSet) and request.is_runs("train", sets.train):
            return seen_images(sets.train, sets.vals.values())
    return None


def _unseen(dataset: ImageSet, seen: SeenImages, without_val: bool) -> tuple[ImageSet, str]:
    untrained = dataset.without(seen.train)
    if not len(untrained):
        raise InputError(
            "the run trained on all of these images. Pass others as --data, or score them all "
            "the same with --split all."
        )
    rest = untrained.without(seen.val if without_val else np.empty(0, np.uint64))
    if not len(rest):
        raise InputError(PICKED)
    left_out = {"trained": len(dataset) - len(untrained), "validated": len(untrained) - len(rest)}
    words = [f"{count(n, 'image')} that the run {verb} on" for verb, n in left_out.items() if n]
    return rest, f", without {' and '.join(words)}" if words else ""


def _may_be_trained_on(
    request: Request, dataset: MapDataset, split: str, train: MapDataset | None
) -> bool:
    if split == "all":
        return False
    if request.is_other:  # it may be the run's own data with a few images more
        return isinstance(dataset, ImageSet) and dataset.is_of_train and dataset.is_legacy
    if "stream" in request.stored["data"]["train"]:  # which need not be the same twice
        return False
    return train is None or not request.is_runs("train", train)
