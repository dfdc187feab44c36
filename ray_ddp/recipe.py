"""Recipe: what to train."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, SupportsFloat, TypeAlias, TypeVar

from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Optimizer

from ray_ddp.config import SETTINGS, Option, flag, parse_value
from ray_ddp.errors import InputError

DEFAULTED_SETTINGS = ("epochs", "batch_size", "lr", "warmup_steps", "seed")


Returned = TypeVar("Returned")
Batch: TypeAlias = Any  # whatever the recipe's data set and `collate` make
StepResult: TypeAlias = Tensor | tuple[Tensor, SupportsFloat, Mapping[str, SupportsFloat]]


class Indexable(Protocol):
    """A map-style data set as torch declares it, which is without the `__len__` that it needs."""

    def __getitem__(self, index: int, /) -> Any: ...


class MapDataset(Indexable, Protocol):
    def __len__(self) -> int: ...


@dataclass(frozen=True)
class DataInfo:
    """What a model needs to know about the data. It is saved with the run."""

    classes: tuple[str, ...] = ()
    input_shape: tuple[int, ...] = ()  # of one sample; empty when a sample has no single input
    input_dtype: str = "float32"
    mean: tuple[float, ...] = ()  # set when the inputs are images that go through Normalize
    std: tuple[float, ...] = ()
    restoring: bool = False  # saved weights will replace the model's, so download none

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
        )


@dataclass(frozen=True)
class Recipe:
    """Data, a model and how to train it.

    A function here that has a parameter named like one of `options` is given that option's value.

    Args:
        data: `path -> (train, val)`, two map-style data sets. `val` may be None.
        model: `info -> Module`.
        optimizer: `(parameters, lr) -> Optimizer`. The default is SGD.
        loss: `(outputs, targets) ->` the batch's mean. The default is cross-entropy.
        epochs, batch_size, lr, warmup_steps, seed: Defaults of the settings of those names.
        schedule: A name, or `(step, total steps) ->` a factor of `lr`.
        metrics: `{name: (outputs, targets) -> the batch's mean}`.
        step: `(model, batch) -> loss` or `(loss, weight, metrics)`, for `loss` and `metrics`.
        collate: `samples -> batch`.
        best: "max:NAME" or "min:NAME". The default is accuracy, else loss.
        read_file: `path ->` one input, for predict.
        channels_last: Whether convolutions use that memory layout.
        options: `{name: default}`. Each becomes a flag and a keyword of `fit`.

    Raises:
        InputError: If a field has the wrong form.
    """

    data: Callable[..., tuple[Indexable, Indexable | None]]
    model: Callable[..., nn.Module]
    optimizer: Callable[..., Optimizer] | None = None
    loss: Callable[..., Tensor] | None = None
    epochs: int = 10
    batch_size: int = 64
    lr: float = 0.01
    schedule: str | Callable[..., float] = "constant"
    warmup_steps: int = 0
    seed: int = 0
    metrics: Mapping[str, Callable[..., SupportsFloat]] = field(default_factory=dict)
    step: Callable[..., StepResult] | None = None
    collate: Callable[..., Batch] | None = None
    best: str | None = None
    read_file: Callable[..., Tensor | ArrayLike] | None = None
    channels_last: bool = False
    options: Mapping[str, Option] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("data", "model", "optimizer", "loss", "step", "collate", "read_file"):
            value = getattr(self, name)
            instance = name == "model" and hasattr(value, "state_dict")
            optional = value is None and name not in ("data", "model")
            if instance or not (callable(value) or optional):
                raise InputError(
                    f"Recipe({name}=...) must be a function, not a {type(value).__name__}. "
                    "For example: data=lambda path: (train, val), model=lambda info: MyNet()."
                )
        for name in DEFAULTED_SETTINGS + (() if callable(self.schedule) else ("schedule",)):
            value = parse_value(name, SETTINGS[name].metadata["parse"], getattr(self, name))
            object.__setattr__(self, name, value)
        if self.best is not None and self.best[:4] not in ("max:", "min:"):
            raise InputError(f"Recipe(best=...) must be 'max:NAME' or 'min:NAME': {self.best!r}.")
        if self.step and (self.loss or self.metrics):
            raise InputError(
                "Recipe(step=...) returns the loss and metrics; drop those two fields."
            )
        for name, default in self.options.items():
            if name in (*SETTINGS, "config", "help") or not name.isidentifier():
                raise InputError(f"a recipe cannot have an option named {flag(name)}; rename it.")
            if not isinstance(default, bool | int | float | str | None):
                raise InputError(f"option {name!r} must default to a number, text, bool or None.")


def with_options(
    function: Callable[..., Returned], options: Mapping[str, object]
) -> Callable[..., Returned]:
    """Returns the function with the options that its signature names filled in."""
    try:
        named = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return function
    wanted = {name: value for name, value in options.items() if name in named}
    return (lambda *args: function(*args, **wanted)) if wanted else function
