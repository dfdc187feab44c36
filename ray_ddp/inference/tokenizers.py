"""Finds the tokenizer or processor that belongs to an exported transformers model."""

import contextlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ray_ddp.errors import InputError, refuse_inexact
from ray_ddp.inference.saved import SavedRun
from ray_ddp.recipe import with_options
from ray_ddp.recipes import language
from ray_ddp.utils.reachable import instances_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


class Preprocessor(Protocol):
    def save_pretrained(self, save_directory: Path, /) -> object: ...


def save_tokenizer(
    run: SavedRun, model: "PreTrainedModel", given: str | None, folder: Path, allow_inexact: bool
) -> str | None:
    """Saves the one that is `given`, else the recipe's, else that of the model's name.

    Returns where it is from, or None if there is none.
    """
    if given:
        found, origin = _load(given), given
        if not found:
            raise InputError(
                f"--tokenizer {given} has no tokenizer or processor that transformers can load. "
                "Give a folder that save_pretrained wrote, or a model's name."
            )
    elif found := _held(run):
        origin = "the recipe"
    else:
        origin = model.name_or_path or ""
        found = _load(origin)
    if not found:
        logger.warning(
            "Note: the export has no tokenizer or processor, since the recipe holds none and "
            "none comes with the model. Name one with --tokenizer."
        )
        return None
    for each in found:
        each.save_pretrained(folder)
        _compare_sizes(each, model, not given and origin == model.name_or_path, allow_inexact)
    return f"{' and '.join(type(each).__name__ for each in found)}, from {origin}"


def text_tokenizer(run: SavedRun, model: "PreTrainedModel") -> "PreTrainedTokenizerBase":
    """Returns the recipe's tokenizer, or else that of the model's name."""
    from transformers import PreTrainedTokenizerBase

    for each in _held(run) or _load(model.name_or_path or ""):
        if isinstance(found := getattr(each, "tokenizer", each), PreTrainedTokenizerBase):
            return found
    raise InputError(
        "the recipe holds no tokenizer, and none comes with the model. Call "
        "ray_ddp.load_model(RUN).generate with your own."
    )


def _held(run: SavedRun) -> list[Preprocessor]:
    """Returns those nearest to the batches, since they have the tokens that the recipe added."""
    from transformers import (
        FeatureExtractionMixin,
        ImageProcessingMixin,
        PreTrainedTokenizerBase,
        ProcessorMixin,
    )

    recipe = run.recipe
    if language.is_language_recipe(recipe):
        return [with_options(language.trained_tokenizer, run.options)(run.info)]
    holders = (recipe.collate, recipe.val_collate, recipe.forward, recipe.step, recipe.data)
    for holder in (*holders, recipe.read_file, recipe.model, run.model):
        if processors := instances_of((ProcessorMixin,), holder):
            return [processors[0]]  # which saves its parts
        found: list[Preprocessor] = [
            *instances_of((PreTrainedTokenizerBase,), holder)[:1],
            *instances_of((ImageProcessingMixin, FeatureExtractionMixin), holder)[:1],
        ]
        if found:
            return found
    return []


def _load(name: str) -> list[Preprocessor]:
    from transformers import AutoProcessor, AutoTokenizer, PreTrainedTokenizerBase

    for kind in (AutoProcessor, AutoTokenizer) if name else ():
        with contextlib.suppress(Exception):  # a missing file comes as one of many kinds
            found = kind.from_pretrained(name, trust_remote_code=False)
            # For a folder with only a model, transformers makes one up that knows no words.
            is_text = isinstance(found, PreTrainedTokenizerBase)
            if not is_text or len(found) > len(found.all_special_tokens) + 1:
                return [found]
    return []


def _compare_sizes(
    found: Preprocessor, model: "PreTrainedModel", is_guess: bool, allow_inexact: bool
) -> None:
    from transformers import PreTrainedTokenizerBase

    tokenizer = getattr(found, "tokenizer", found)
    rows = getattr(model.config.get_text_config(), "vocab_size", None)
    if not rows or not isinstance(tokenizer, PreTrainedTokenizerBase):
        return
    # Many models are published with spare rows, so a guess is in doubt only for a resized one.
    differs = len(tokenizer) != rows and is_guess and _is_resized(model, rows)
    if differs or (len(tokenizer) > rows and not is_guess):
        refuse_inexact(
            allow_inexact,
            f"the tokenizer has {len(tokenizer)} tokens, and the model {rows}. If the run used "
            "another, as with added tokens, name that one with --tokenizer.",
        )


def _is_resized(model: "PreTrainedModel", rows: int) -> bool:
    try:
        published = type(model.config).from_pretrained(str(model.name_or_path))
    except OSError:
        return True
    return getattr(published.get_text_config(), "vocab_size", None) != rows
