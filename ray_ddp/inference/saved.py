"""Opens a run folder and rebuilds its model, without the training data."""

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from ray_ddp.callback import StateDict
from ray_ddp.checkpoint.code import CodeRecord, read_bundle
from ray_ddp.checkpoint.manifest import Checkpoints, Manifest
from ray_ddp.checkpoint.migrations import migrate_attributes
from ray_ddp.checkpoint.run_config import read_config
from ray_ddp.checkpoint.weights import make_room_for, run_weights, saved_parts
from ray_ddp.config import Option
from ray_ddp.data.cpu_fallback import returned_to_cpu
from ray_ddp.data.images.decode import decode_new_files
from ray_ddp.data.images.scale import GivenRange, parse_range
from ray_ddp.data.seeding import preserved_generators
from ray_ddp.data.streams.kinds import Source, is_stream
from ray_ddp.data.streams.materialized import materialize
from ray_ddp.data.transforms import Normalize
from ray_ddp.engine.extra_state import ExtraState
from ray_ddp.engine.kernels import kernels_for
from ray_ddp.errors import InputError, StorageError, suggestion
from ray_ddp.inference.forward import outputs_of
from ray_ddp.packaging.bundle import open_bundle, own_modules_kept, unpacked_spec
from ray_ddp.packaging.resolve import find_recipe
from ray_ddp.recipe import Batch, DataInfo, MapDataset, Recipe, with_options
from ray_ddp.recipes import BUILT_IN
from ray_ddp.startup.frozen_origin import Built, origin_of, refuse_other_origin
from ray_ddp.startup.model import build_model
from ray_ddp.store import provenance
from ray_ddp.store.folder import Folder, Location, open_folder
from ray_ddp.store.run import BUNDLE, CONFIG, SWEEP, WEIGHTS, Document
from ray_ddp.utils.device import CPU
from ray_ddp.utils.redaction import REDACTED, add_secrets

logger = logging.getLogger(__name__)


@dataclass
class SavedRun:
    """What `load_run` returns.

    Attributes:
        model: A plain Module, on the CPU and in evaluation mode.
        info, settings, options, recipe: The run's `DataInfo`, settings, options and `Recipe`.
        weights_file: Where the weights were read.
        normalize: The `Normalize` from uint8 images to the model's input, or None.

    Methods:
        predict, read_files, with_pixel_range
    """

    model: nn.Module
    info: DataInfo
    settings: Document
    options: dict[str, Option]
    recipe: Recipe
    weights_file: str
    folder: Folder
    spec: str | None = None  # by which the recipe was found; None for an object

    @property
    def normalize(self) -> Normalize | None:
        """From uint8 images to the model's input, for runs that trained on such images."""
        return Normalize(self.info.mean, self.info.std) if self.info.mean else None

    def with_pixel_range(self, pixel_range: GivenRange) -> "SavedRun":
        """Returns the run for image files on another scale than its own. None changes nothing."""
        if not (scale := parse_range(pixel_range)):
            return self
        options = self.options | {"pixel_range": f"{scale.black},{scale.white}"}
        return replace(self, info=replace(self.info, pixel_range=tuple(scale)), options=options)

    @preserved_generators()
    def predict(self, dataset: MapDataset | Source, device: torch.device | str = "cpu") -> Batch:
        """Returns the model's outputs for every sample, in order and on the CPU.

        The samples go through the recipe's `val_collate` and `forward`, as in validation. Without
        those they need no target: a tensor of inputs will do. A stream is read to its end first.
        """
        seed = self.settings["seed"]
        samples = materialize(dataset, "data set", seed) if is_stream(dataset) else dataset
        try:
            with (
                returned_to_cpu(),
                kernels_for(torch.device(device), self.settings["precision"]),
            ):
                model = self.model.to(device)
                return outputs_of(
                    model, cast(MapDataset, samples), self.recipe, self.options, self.settings
                )
        finally:
            self.model.cpu()

    def read_files(self, paths: Sequence[str | os.PathLike[str]]) -> Iterator[Tensor | str]:
        """Yields each file as the model's input, as in validation, or what is wrong with it."""
        files = [Path(path) for path in paths]
        if self.recipe.read_file:
            read = with_options(self.recipe.read_file, self.options)
            for path in files:
                try:
                    yield torch.as_tensor(read(path))
                except (OSError, ValueError) as error:
                    yield str(error)
        elif (normalize := self.normalize) and self.info.input_shape[0] in (1, 3):
            scale = parse_range(self.info.pixel_range)
            for image in decode_new_files(files, self.info.input_shape, scale):
                yield image if isinstance(image, str) else normalize(torch.tensor(image))
        else:
            raise InputError(
                "this run's recipe does not say how a file becomes an input. Add "
                "read_file=lambda path: tensor to it, and pass it as --recipe. Or have its data() "
                "read the samples, with predict --data."
            )


def load_run(
    run: Location,
    weights: str = "best",
    recipe: Recipe | Location | None = None,
    *,
    trust_code: bool = False,
) -> SavedRun:
    """Returns a run's model with what is needed to use it.

    Unless the recipe is built in or given here, this runs the stored code that made those weights.
    The caller's classes, modules and random generators are left as they were.

    Args:
        run: A run folder, on a disk or s3://, or the Result of `fit`.
        weights: "best" by the validation score, or "last".
        recipe: A recipe to use in place of the stored one.
        trust_code: Whether to run stored code that this user did not store.

    Raises:
        InputError: If there is no such run, its code is not trusted, its weights do not fit the
            recipe, or its frozen weights have changed.
    """
    with own_modules_kept():
        return open_saved_run(run, weights, recipe, trust_code)


def load_model(
    run: Location,
    weights: str = "best",
    recipe: Recipe | Location | None = None,
    *,
    trust_code: bool = False,
) -> nn.Module:
    """Returns the model of `load_run`: a plain Module, on the CPU and in evaluation mode."""
    return load_run(run, weights, recipe, trust_code=trust_code).model


@preserved_generators()
def open_saved_run(
    run: Location, weights: str, recipe: Recipe | Location | None, trust_code: bool
) -> SavedRun:
    """Is `load_run` for a command, in which the stored modules go on winning over all others."""
    folder = open_folder(run)

    def build(manifest: Manifest | None) -> tuple[Recipe, dict[str, Option], Built, str | None]:
        code = manifest.get("code", config["older_code"]) if manifest else None
        stored = code["recipe"] if code else settings["recipe"]
        found, spec = _recipe(folder, stored, code, recipe, trust_code)
        options = _options(found, settings["options"])
        built = build_model(found, info, options, settings["seed"], config["widened"])
        return found, options, built, spec

    def frozen_sources() -> Iterator[Mapping[str, object]]:
        known = Checkpoints(folder).known
        yield from build(known[max(known)])[2].frozen_sources()

    try:
        if not (config := read_config(folder) or {}):
            raise _no_run(folder)
        settings, info = config["settings"], DataInfo.from_saved(config["info"])
        if settings["script"] and not recipe:
            raise InputError(
                f"{folder} was trained by a script, which alone can make its model. Load the "
                f"weights into that: model.load_state_dict(torch.load({folder.path(WEIGHTS)!r}))."
            )
        state, weights_file, manifest = run_weights(folder, weights, frozen_sources)
        found, options, built, spec = build(manifest)
    except StorageError as error:
        raise InputError(str(error)) from None
    model = built.model
    if config["frozen"] and not built.read_restoring:
        refuse_other_origin(str(folder), config["frozen"], built, origin_of(model))
    try:
        make_room_for(model, state)
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"{weights_file} does not fit the recipe's model: {error}") from None
    restore_attributes(model, stored_attributes(folder, weights_file))
    return SavedRun(model.eval(), info, settings, options, found, weights_file, folder, spec)


def stored_attributes(folder: Folder, weights_file: str) -> StateDict:
    """Returns what training has changed in the model beside its tensors, such as a temperature."""
    try:
        migrate_attributes(parts := saved_parts(folder, weights_file))
    except InputError as damage:  # which must not cost the weights
        logger.warning("Note: %s The layers' attributes are as model() made them.", damage)
        return {"changes": []}
    stored = parts.get("extra_state", {})
    own = [
        change
        for change in stored.get("changes", ())
        # Classes and globals may be the caller's.
        if change["path"][0] == "model" and not any(n.startswith("__") for n in change["path"])
    ]
    return stored | {"changes": own}


def restore_attributes(model: nn.Module, attributes: StateDict) -> None:
    if attributes["changes"]:
        ExtraState({"model": model}, [], [model], CPU).load_state_dict(attributes)


def _options(recipe: Recipe, stored: Mapping[str, Option]) -> dict[str, Option]:
    """A secret, which no run stores, comes from the variable of its name or from the recipe."""
    options = {**recipe.options, **stored}
    for name, value in stored.items():
        if isinstance(value, str) and REDACTED in value:
            options[name] = os.environ.get(name.upper()) or recipe.options.get(name) or value
    add_secrets(options)
    return options


def _recipe(
    folder: Folder,
    spec: str,
    code: CodeRecord | None,
    given: Recipe | Location | None,
    trust_code: bool,
) -> tuple[Recipe, str | None]:
    if isinstance(given, Recipe):
        return given, None
    if given or spec in BUILT_IN:
        spec = os.fspath(given or spec)
        return find_recipe(spec)[0], spec
    path = folder.path(code["file"] if code else BUNDLE)
    if (bundle := read_bundle(folder, code)) is None:
        raise InputError(
            f"{path}, the code of these weights, is missing or damaged. Pass the run's recipe as "
            "--recipe."
        )
    if not (trust_code or provenance.is_recorded("code", hashlib.sha256(bundle).hexdigest())):
        raise InputError(
            f"opening this run would execute the code in {path}, and there is no record that you "
            "stored it from this machine. If you trust whoever made the run, add --trust-code "
            "(trust_code=True in Python). Or pass your own copy of its recipe as --recipe."
        )
    return open_bundle(bundle), unpacked_spec(bundle)


def _no_run(folder: Folder) -> InputError:
    if SWEEP in folder.names():
        return InputError(
            f"{folder} holds a sweep. Give one of its trials, which `python -m ray_ddp.runs` lists."
        )
    parent, _, name = str(folder).rpartition("/")
    siblings = os.listdir(parent) if os.path.isdir(parent) else []
    hint = "" if name in siblings else suggestion(name, siblings, f"{parent}/")
    return InputError(f"{folder} is not a run folder: it has no {CONFIG}.{hint}")
