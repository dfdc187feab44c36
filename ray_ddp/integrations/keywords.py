"""Calls a model that takes a batch as keywords and returns named outputs, as Hugging Face's do."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from ray_ddp.data import nested
from ray_ddp.data.columns import LABEL_NAMES, Columns
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch

SPAN = ("start_positions", "end_positions")  # the targets of extractive question answering


class Answer(NamedTuple):
    """What is kept of a model's output. Caches and hidden states are let go."""

    loss: Tensor
    logits: Batch
    balances: bool  # whether it has the load-balancing loss of a mixture of experts


@dataclass(frozen=True)
class KeywordForward:
    """A recipe's `forward` that gives (logits, labels). Only a decoder gets to see the labels."""

    names: frozenset[str]  # of the model's keywords

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Batch, Batch]:
        decodes = "decoder_input_ids" in self.names and "decoder_input_ids" not in batch
        hidden = () if decodes else target_names(batch)
        inputs = {name: value for name, value in batch.items() if name not in hidden}
        return logits_of(self.call(model, inputs)), targets_of(batch)

    def call(self, model: nn.Module, inputs: Mapping[str, Batch]) -> Batch:
        uncached = {"use_cache": False} if "use_cache" in self.names else {}
        return model(**{**uncached, **inputs})


class LabelledForward(KeywordForward):
    """Gives (logits, labels) of a model that cannot be called without the labels."""

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Batch, Batch]:
        return logits_of(self.call(model, batch)), targets_of(batch)


class OwnLossForward(KeywordForward):
    """Gives (`Answer`, labels) of a model that computes its own loss."""

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Batch, Batch]:
        asked = {"return_loss": True} if "return_loss" in self.names else {}
        output = self.call(model, {**asked, **batch})
        fields = _fields(output)
        if not isinstance(loss := fields.get("loss"), Tensor):
            raise InputError(
                f"the model returns a {type(output).__name__} with no loss for a batch of "
                f"{', '.join(batch)}. Give the samples `labels`, as numbers, or use a collator "
                "that makes them, and a model with a head for the task. Or give the recipe a loss."
            )
        balances = any(
            name.endswith("aux_loss") and isinstance(value, Tensor)
            for name, value in fields.items()
        )
        return Answer(loss, logits_of(output), balances), targets_of(batch)


def logits_of(output: Batch) -> Batch:
    """Returns `logits`; else all that are named so, as a span's two are; else all its tensors."""
    fields = _fields(output)
    if not fields or "logits" in fields:
        return fields.get("logits", output)
    tensors = {name: t for name, t in fields.items() if isinstance(t, Tensor) and t.ndim}
    if named := tuple(tensor for name, tensor in tensors.items() if name.endswith("_logits")):
        return named if len(named) > 1 else named[0]
    # CLIP's logits_per_image has a column for each sample of the micro-batch.
    return {name: each for name, each in tensors.items() if not name.startswith("logits_per")}


def target_names(batch: Mapping[str, Batch]) -> tuple[str, ...]:
    if all(name in batch for name in SPAN):
        return SPAN
    named = tuple(name for name in LABEL_NAMES if name in batch)[:1]
    return named or tuple(name for name in batch if "label" in name)


def targets_of(batch: Mapping[str, Batch]) -> Batch:
    """Returns the labels, a tuple if there are several kinds, or None."""
    found = tuple(batch[name] for name in target_names(batch))
    return found[0] if len(found) == 1 else found or None


def columns_of(model: nn.Module) -> Columns:
    """Returns what `forward` takes. Its **kwargs stand for the names of a model that it wraps."""
    names, is_open = _parameters(model)
    if not is_open:
        return Columns(names, takes_others=False)
    inner = [_parameters(each)[0] for each in pretrained_in(model)]
    return Columns(names.union(*inner)) if inner else Columns()


def keywords_of(model: nn.Module) -> frozenset[str]:
    """Returns the keywords that the model is known to take."""
    names, is_open = _parameters(model)
    return names.union(*(_parameters(each)[0] for each in pretrained_in(model) if is_open))


def pretrained_in(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost Hugging Face models, which name in `forward` all that they read."""
    if hasattr(type(model), "main_input_name"):  # of the type, since peft's wrappers pass it on
        yield model
    else:
        for child in model.children():
            yield from pretrained_in(child)


def _parameters(model: nn.Module) -> tuple[frozenset[str], bool]:
    """Returns the names in `forward`, and whether it has **kwargs."""
    try:
        found = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):
        return frozenset(), True
    named = (p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return frozenset(named), any(p.kind is p.VAR_KEYWORD for p in found)


def _fields(output: Batch) -> dict[str, Batch]:
    if isinstance(output, Mapping):
        members = dict(output.items())
    elif hasattr(output, "_asdict"):
        members = output._asdict()
    elif isinstance(output, Tensor):
        members = {}
    else:
        own = {name: getattr(output, name, None) for name in ("loss", "logits")}
        members = (nested.members_of(output) or {}) | own
    return {k: value for k, value in members.items() if isinstance(k, str) and value is not None}
