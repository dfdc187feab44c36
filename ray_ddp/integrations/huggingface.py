"""Calls a model that takes a batch as keywords and returns named outputs, as Hugging Face's do."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from ray_ddp.data import nested
from ray_ddp.data.columns import LABEL_NAMES, Columns
from ray_ddp.data.labels import NO_LABEL
from ray_ddp.data.transfer import host_copy
from ray_ddp.engine.denominators import Count, Denominators
from ray_ddp.engine.objective import (
    UNWATCHED,
    StepOutput,
    Supervised,
    as_scalar,
    checked_denominators,
)
from ray_ddp.errors import InputError
from ray_ddp.recipe import Batch

SPAN = ("start_positions", "end_positions")  # the targets of extractive question answering


@dataclass(frozen=True)
class KeywordForward:
    """A recipe's `forward` that gives (logits, labels), or with `whole_output` (output, labels)."""

    names: frozenset[str]  # of the model's keywords
    needs_labels: bool  # whether they have no default
    whole_output: bool = False

    @classmethod
    def of(cls, model: nn.Module) -> "KeywordForward":
        required = (p.name for p in _parameters(model) if p.default is p.empty)
        return cls(keywords_of(model), not {*LABEL_NAMES, *SPAN}.isdisjoint(required))

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Batch, Batch]:
        # Without them, a decoder would make its input from the source text.
        decodes = "decoder_input_ids" in self.names and "decoder_input_ids" not in batch
        hidden = () if decodes or self.needs_labels else target_names(batch)
        output = self.call(model, {k: value for k, value in batch.items() if k not in hidden})
        return output if self.whole_output else logits_of(output), targets_of(batch)

    def call(self, model: nn.Module, inputs: Mapping[str, Batch]) -> Batch:
        uncached = {"use_cache": False} if "use_cache" in self.names else {}
        return model(**{**uncached, **inputs})


@dataclass(frozen=True)
class OwnLossForward(KeywordForward):
    """Gives ((loss, logits), labels) of a model that computes its own loss."""

    first_label: int | None = None  # of a row that its loss counts; None if that has another rule

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Batch, Batch]:
        asked = {"return_loss": True} if "return_loss" in self.names else {}
        output = self.call(model, {**asked, **batch})
        if not isinstance(loss := _fields(output).get("loss"), Tensor):
            raise InputError(
                f"the model returns a {type(output).__name__} with no loss for a batch of "
                f"{', '.join(batch)}. Give the samples `labels`, as numbers, or use a collator "
                "that makes them, and a model with a head for the task. Or give the recipe a loss."
            )
        return (loss, logits_of(output)), targets_of(batch)

    def find_first_label(self, model: nn.Module, batch: Batch) -> int | None:
        """Returns `first_label`, from the loss's denominator on a batch that ignores no label."""
        (name,) = target_names(batch)
        if (labels := batch[name]).is_floating_point():
            return 0
        with Denominators(sees_all=False) as tracer:
            self(model, {**batch, name: labels.clamp(min=0)})
        counts = {labels[..., 1:].numel(): 1} if labels.ndim > 1 else {}
        counts[labels.numel()] = 0
        return counts.get(int(tracer.found[0])) if len(tracer.found) == 1 else None

    def count_labels(self, labels: Tensor) -> Count:
        """Returns how many labels count in the library's loss."""
        if labels.is_floating_point():
            return labels.numel()
        labels = labels if (on_host := host_copy(labels)) is None else on_host
        return (labels[..., self.first_label :] != NO_LABEL).sum()


class OwnLoss(Supervised):
    """A model that returns its loss beside its logits. Metrics get (logits, labels).

    For the library's models the first denominator is counted from the labels, so that no pass
    needs to be watched.
    """

    has_outputs = False
    adapter: OwnLossForward

    def __call__(self, model: nn.Module, batch: Batch, watch: bool = False) -> StepOutput:
        tracer = Denominators(sees_all=True) if watch else None
        with tracer or UNWATCHED:
            (loss, logits), labels = self.outputs(model, batch)
        logits, found = nested.map_tensors(Tensor.detach, logits), checked_denominators(tracer)
        if self.unwatched_denominators:
            found = [self.adapter.count_labels(labels), *found]
        metrics = self.metrics_of(logits, labels, tracer)
        return StepOutput(as_scalar(loss), None, metrics, logits, labels, found)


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
    if not _takes_any_keyword(model):
        return Columns(keywords_of(model), takes_others=False)
    return Columns(keywords_of(model)) if is_pretrained(model) else Columns()


def keywords_of(model: nn.Module) -> frozenset[str]:
    """Returns the keywords that the model is known to take."""
    inner = pretrained_in(model) if _takes_any_keyword(model) else ()
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return frozenset(
        p.name for each in (model, *inner) for p in _parameters(each) if p.kind in kinds
    )


def is_pretrained(model: nn.Module) -> bool:
    """Tells whether it is a Hugging Face model, or a wrapper that passes its keywords on to one."""
    first = next(pretrained_in(model), None)
    return first is model or (first is not None and _takes_any_keyword(model))


def pretrained_in(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost Hugging Face models, which name in `forward` all that they read."""
    if hasattr(type(model), "main_input_name"):  # of the type, since peft's wrappers pass it on
        yield model
    else:
        for child in model.children():
            yield from pretrained_in(child)


@contextlib.contextmanager
def quietly(hides_warnings: bool) -> Iterator[None]:
    """Hides the progress bars of transformers in the block, and if asked all warnings."""
    from transformers.utils import logging as reports

    level, has_bars = reports.get_verbosity(), reports.is_progress_bar_enabled()
    reports.set_verbosity(reports.ERROR if hides_warnings else level)
    reports.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore" if hides_warnings else None):
            yield
    finally:
        reports.set_verbosity(level)
        if has_bars:
            reports.enable_progress_bar()


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):  # as for TorchScript
        return [inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]


def _takes_any_keyword(model: nn.Module) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in _parameters(model))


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
