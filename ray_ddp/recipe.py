"""Recipe: what to train."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_ddp.config import SETTINGS, flag, parse_value
from ray_ddp.errors import InputError

DEFAULTED_SETTINGS = ("epochs", "batch_size", "lr", "warmup_steps", "seed")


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
        values: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in saved.items()
        }
        return cls(**values, restoring=True)


@dataclass(frozen=True)
class Recipe:
    """Data, a model and how to train it. docs/recipes.md describes each field.

    A function here that has a parameter named like one of `options` is given that option's value.
    """

    data: Callable[..., Any]  # path -> (train, validation or None)
    model: Callable[..., Any]  # DataInfo -> Module
    optimizer: Callable[..., Any] | None = None  # (parameters, lr) -> Optimizer; default SGD
    loss: Callable[..., Any] | None = None  # (outputs, targets) -> mean; default cross-entropy
    epochs: int = 10
    batch_size: int = 64
    lr: float = 0.01
    schedule: str | Callable[..., float] = "constant"  # or (step, total steps) -> factor of lr
    warmup_steps: int = 0
    seed: int = 0
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    step: Callable[..., Any] | None = None  # (model, batch) -> loss or (loss, weight, metrics)
    collate: Callable[..., Any] | None = None  # list of samples -> batch
    best: str | None = None  # "max:NAME" or "min:NAME"; default accuracy, else loss
    read_file: Callable[..., Any] | None = None  # path -> one input, for predict
    channels_last: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # name -> default; each is a flag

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


def with_options(function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """The function, with the options that its signature names filled in."""
    try:
        named = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return function
    wanted = {name: value for name, value in options.items() if name in named}
    return (lambda *args: function(*args, **wanted)) if wanted else function
