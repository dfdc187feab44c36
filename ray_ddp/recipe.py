"""Recipe: what to train."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import (
    Any,
    Literal,
    Protocol,
    SupportsFloat,
    SupportsIndex,
    TypeAlias,
    TypeVar,
    runtime_checkable,
)

from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Optimizer

from ray_ddp.callback import Callback
from ray_ddp.config import SETTINGS, Option, parse_value
from ray_ddp.errors import InputError

DEFAULTED_SETTINGS = ("epochs", "batch_size", "lr", "warmup_steps", "seed")
OPTIONAL_SETTINGS = (
    "steps", "eval_every", "ema", "clip_grad_norm", "precision", "micro_batch_size",
    "early_stop_patience", "generate_samples", "sync_batchnorm", "reproducible",
)  # fmt: skip
FUNCTIONS = (
    "data", "model", "optimizer", "loss", "step", "collate", "read_file", "forward", "score",
    "scheduler", "val_collate", "sample_weights", "length", "generate", "defaults",
)  # fmt: skip
# Everyday names for options, which torch's losses take for something else.
LOSS_PARAMETERS = ("weight", "reduction", "reduce")


Returned = TypeVar("Returned")
Batch: TypeAlias = Any  # whatever the recipe's data set and `collate` make
StepResult: TypeAlias = Tensor | tuple[Tensor, SupportsFloat, Mapping[str, SupportsFloat]]
StepFunction: TypeAlias = Callable[..., StepResult | None]


class Indexable(Protocol):
    """A map-style data set as torch declares it, which is without the `__len__` that it needs."""

    def __getitem__(self, index: int, /) -> Any: ...


class MapDataset(Indexable, Protocol):
    def __len__(self) -> int: ...


class RayDataset(Protocol):
    """What is used of a `ray.data.Dataset`."""

    @property
    def context(self) -> Any: ...
    def iter_batches(self, *, batch_format: str) -> Iterable[Any]: ...


Dataset: TypeAlias = Indexable | RayDataset


class Scheduler(Protocol):
    """A learning-rate scheduler, such as torch's and timm's."""

    @property
    def step(self) -> Callable[..., object]: ...


@runtime_checkable
class MetricObject(Protocol):
    """A metric with state, such as those of torchmetrics."""

    def update(self, *args: Any, **kwargs: Any) -> object: ...
    def compute(self) -> Any: ...
    def reset(self) -> object: ...


@dataclass(frozen=True)
class DataInfo:
    """What a model needs to know about the data. It is saved with the run.

    Attributes:
        classes, num_classes: The names of the classes and their number, if the data has any.
        input_shape, input_dtype: Those of a sample's input. The shape is empty if it has several.
        mean, std: Those of `Normalize`, if the inputs are images that go through it.
        restoring: Whether saved weights will replace the model's, so that none need be downloaded.
            Build the same model either way.
        pixel_range: Black and white in image files of more than 8 bits.
        chat_template: The one through which `sft` or `dpo` has put the samples.
    """

    classes: tuple[str, ...] = ()
    input_shape: tuple[int, ...] = ()
    input_dtype: str = "float32"
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    restoring: bool = False
    pixel_range: tuple[float, ...] = ()
    chat_template: str = ""

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "DataInfo":
        """Rebuilds the info from `info` in a run's config.json, with `restoring` set."""
        return cls(
            classes=tuple(saved.get("classes", ())),
            input_shape=tuple(saved.get("input_shape", ())),
            input_dtype=saved.get("input_dtype", cls.input_dtype),
            mean=tuple(saved.get("mean", ())),
            std=tuple(saved.get("std", ())),
            restoring=True,
            pixel_range=tuple(saved.get("pixel_range", ())),
            chat_template=saved.get("chat_template", ""),
        )


@dataclass(frozen=True)
class Recipe:
    """Data, a model and how to train it.

    A function here that has a parameter named like one of `options` is given that option's value.
    A recipe is a frozen dataclass, so `dataclasses.replace` derives one from another.

    Args:
        data: `path -> (train, val)` or `(train, val, test)`. `val` may be None. Each is a
            map-style Dataset (`read_shards` gives one), an IterableDataset or a Ray Data Dataset.
            `train` may also be what `mix` gives, and `val` a dict of up to 100 named sets. `path`
            is --data as a Path, or as text for a URL, or None. A `DatasetDict` will do for all.
        model: `info -> Module`.
        optimizer: `(parameters, lr) -> Optimizer` or `{name: Optimizer}`. The default is SGD.
        loss: `(outputs, targets) ->` the batch's loss. The default is cross-entropy.
        epochs, batch_size, lr, warmup_steps, seed: Defaults of the settings of those names.
        schedule: "constant", "cosine", "linear", "step" (a tenth at 50% and at 75% of the run), or
            `(step, total steps) ->` a factor of `lr`, counted from the end of the warm-up.
        metrics: `{name: (outputs, targets) -> number}`, or torchmetrics objects.
        step: `(model, batch) -> loss` or `(loss, weight, metrics)`, in place of `loss`; or
            `{name: function}`, phases that run in order, each with the optimizer of its name.
        collate: `samples -> batch`. One that draws random numbers, other than to mask tokens,
            needs a `val_collate`.
        best: "max:NAME" or "min:NAME". The default is accuracy, else loss.
        read_file: `path ->` one input, for predict.
        channels_last: Whether convolutions use that memory layout, which is often faster, but
            breaks `.view` and changes dropout masks. "gpu" uses it only on GPUs.
        options: `{name: default}`. Each becomes a flag of its default's type, and a keyword of
            `fit`. One that has a setting's name is set only by `--option NAME=VALUE` or
            `option={NAME: VALUE}`.
        forward: `(model, batch) -> (outputs, targets)`. Beside `step`, validation uses it.
        score: `(outputs, targets) -> {name: number}` on the whole validation set, on the CPU.
        generate: `(model, batch) -> (answers, references)`, each with an item for each sample.
            `score` and metric objects then get these in validation, in place of `forward`'s.
        steps, eval_every, ema, clip_grad_norm, precision, micro_batch_size, early_stop_patience,
            generate_samples, sync_batchnorm, reproducible: Defaults of the settings of those names.
        defaults: `() -> {name: value}`, defaults of settings and options that depend on others.
            Its parameters name those others, as in `lambda batch_size: {"lr": 1e-4 * batch_size}`.
        scheduler: `(optimizer, total_steps) ->` a scheduler, in place of `schedule`.
        scheduler_interval: Whether it is stepped after each "step" or "epoch". With "epoch" the
            function gets the number of epochs. One that is usually stepped by epoch needs this.
        callbacks: `Callback`s, which are called in this order.
        val_collate: `samples -> batch` in validation. The default is `collate`.
        shuffle, drop_last: As in a DataLoader, for the training set. No stream is shuffled.
        sample_weights: `train ->` a weight for each sample. Epochs are drawn with replacement.
        whole_batch_loss: Whether the loss couples the samples. By default the check finds out.
        length: `sample ->` its length. A step's samples are then grouped so that they pad less.

    Raises:
        InputError: If a field has the wrong form.
    """

    data: Callable[..., Sequence[Dataset | Mapping[str, Dataset] | None] | Mapping[str, Dataset]]
    model: Callable[..., nn.Module]
    optimizer: Callable[..., Optimizer | Mapping[str, Optimizer]] | None = None
    loss: Callable[..., Tensor] | None = None
    epochs: int = 10
    batch_size: int = 64
    lr: float | None = 0.01  # None leaves it to `defaults`
    schedule: str | Callable[..., float] = "constant"
    warmup_steps: float = 0
    seed: int = 0
    metrics: Mapping[str, Callable[..., SupportsFloat] | MetricObject] = field(default_factory=dict)
    step: StepFunction | Mapping[str, StepFunction] | None = None
    collate: Callable[..., Batch] | None = None
    best: str | None = None
    read_file: Callable[..., Tensor | ArrayLike] | None = None
    channels_last: bool | Literal["gpu"] = False
    options: Mapping[str, Option] = field(default_factory=dict)
    _: KW_ONLY
    forward: Callable[..., tuple[Batch, Batch]] | None = None
    score: Callable[..., Mapping[str, SupportsFloat]] | None = None
    steps: int | None = None
    eval_every: int | None = None
    scheduler: Callable[..., Scheduler | None] | None = None
    ema: float | None = None
    callbacks: Sequence[Callback] = ()
    val_collate: Callable[..., Batch] | None = None
    shuffle: bool = True
    drop_last: bool = False
    sample_weights: Callable[..., Tensor | ArrayLike] | None = None
    whole_batch_loss: bool | None = None
    length: Callable[..., SupportsIndex] | None = None
    scheduler_interval: Literal["step", "epoch"] | None = None
    generate: Callable[..., Batch] | None = None
    generate_samples: int | None = None
    clip_grad_norm: float | None = None
    precision: str | None = None
    micro_batch_size: int | None = None
    early_stop_patience: int | None = None
    sync_batchnorm: bool | None = None
    reproducible: bool | None = None
    defaults: Callable[..., Mapping[str, Option]] | None = None

    def __post_init__(self) -> None:
        for name in FUNCTIONS:
            given = getattr(self, name)
            phases = name == "step" and isinstance(given, Mapping) and given
            for value in given.values() if phases else [given]:
                instance = name == "model" and isinstance(value, nn.Module)
                optional = given is None and name not in ("data", "model")
                if instance or not (callable(value) or optional):
                    raise InputError(
                        f"Recipe({name}=...) must be a function, not a {type(value).__name__}. "
                        "For example: data=lambda path: (train, val), model=lambda info: MyNet()."
                    )
        settings = [*DEFAULTED_SETTINGS, *(() if callable(self.schedule) else ("schedule",))]
        if self.lr is None and self.defaults:
            settings.remove("lr")
        for name in settings + [n for n in OPTIONAL_SETTINGS if getattr(self, n) is not None]:
            value = parse_value(name, SETTINGS[name].metadata["parse"], getattr(self, name))
            object.__setattr__(self, name, value)
        for name, default in self.options.items():
            if not name.isidentifier():
                raise InputError(f"option {name!r} must be named as a parameter is; rename it.")
            if not isinstance(default, bool | int | float | str | None):
                raise InputError(f"option {name!r} must default to a number, text, bool or None.")
        for mistake, message in self._mistakes():
            if mistake:
                raise InputError(message)

    def _mistakes(self) -> list[tuple[object, str]]:
        listed = isinstance(self.callbacks, list | tuple)
        scores_outputs = self.metrics or (self.score and not self.generate)
        return [
            (
                self.best is not None and self.best[:4] not in ("max:", "min:"),
                f"Recipe(best=...) must be 'max:NAME' or 'min:NAME': {self.best!r}.",
            ),
            (
                isinstance(self.loss, type) and issubclass(self.loss, nn.Module),
                "Recipe(loss=...) is a class. Give it an instance, such as nn.CrossEntropyLoss().",
            ),
            (
                not hasattr(self.metrics, "items"),
                "Recipe(metrics=...) must be a dict, such as {'f1': F1Score(...)}.",
            ),
            (
                self.step and not self.forward and (self.loss or scores_outputs),
                "Recipe(step=...) returns the loss and metrics; drop those two fields and `score`, "
                "or add forward=lambda model, batch: (outputs, targets) for validation to use.",
            ),
            (
                not (listed and all(isinstance(each, Callback) for each in self.callbacks)),
                "Recipe(callbacks=...) must be a list of instances of ray_ddp.Callback subclasses.",
            ),
            (
                isinstance(self.channels_last, str) and self.channels_last != "gpu",
                f"Recipe(channels_last=...) must be True, False or 'gpu': {self.channels_last!r}.",
            ),
            (
                self.scheduler_interval not in (None, "step", "epoch"),
                "Recipe(scheduler_interval=...) must be 'step' or 'epoch': "
                f"{self.scheduler_interval!r}.",
            ),
            (
                self.scheduler_interval == "epoch" and not self.scheduler,
                "scheduler_interval is for a `scheduler`, and the recipe has none. Drop it.",
            ),
            (
                self.sample_weights and not self.shuffle,
                "sample_weights draws the samples at random. Drop shuffle=False.",
            ),
        ]


def with_options(
    function: Callable[..., Returned], options: Mapping[str, object]
) -> Callable[..., Returned]:
    """Returns the function with the options that its signature names filled in.

    A parameter that the caller fills by position is not an option, whatever its name.
    """
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return function
    places = {p.name: math.inf if p.kind is p.KEYWORD_ONLY else n for n, p in enumerate(parameters)}
    reserved = (
        LOSS_PARAMETERS if getattr(function, "__module__", "") == "torch.nn.functional" else ()
    )
    wanted = {n: value for n, value in options.items() if n in places and n not in reserved}
    if not wanted:
        return function
    return lambda *args: function(
        *args, **{name: value for name, value in wanted.items() if places[name] >= len(args)}
    )


def collate_of(
    recipe: Recipe, options: Mapping[str, Option], validation: bool
) -> Callable[..., Batch] | None:
    """Returns the recipe's collate function for training or validation, with its options."""
    collate = (recipe.val_collate if validation else None) or recipe.collate
    return with_options(collate, options) if collate else None


def functions_of(recipe: Recipe) -> list[object]:
    """Returns what of a recipe is called as the run goes, but for its callbacks."""
    called = [name for name in FUNCTIONS if name not in ("data", "model", "defaults")]
    return [getattr(recipe, name) for name in (*called, "metrics")]
