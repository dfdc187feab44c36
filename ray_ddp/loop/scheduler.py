"""Drives a scheduler of any library through the methods that it publishes."""

import inspect
from collections.abc import Iterator
from typing import cast

from torch.nn import Parameter
from torch.optim import Optimizer, lr_scheduler

from ray_ddp.callback import StateDict, Stateful
from ray_ddp.recipe import Scheduler

SCORE_PARAMETERS = ("metric", "metrics", "score", "loss", "val_loss")  # of a `step` method
USUALLY_BY_EPOCH = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
)


def is_scheduler(value: object) -> bool:
    return callable(getattr(value, "step", None)) and not isinstance(value, Optimizer | type)


class SchedulerAdapter:
    """A scheduler, with those that it holds as `members` under their attributes' paths."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self.members = scheduler, dict(_members(scheduler, "", set()))
        kind = lr_scheduler.ReduceLROnPlateau
        self.plateaus = [each for each in self.members.values() if isinstance(each, kind)]
        self._arguments = [
            p.name
            for p in inspect.signature(scheduler.step).parameters.values()
            if p.kind is p.POSITIONAL_OR_KEYWORD
            and (p.default is p.empty or (self.plateaus and p.name in SCORE_PARAMETERS))
        ]
        self.follows_score = any(name in SCORE_PARAMETERS for name in self._arguments)

    @property
    def own_interval(self) -> str | None:
        """The interval that one of timm's was built for."""
        in_epochs = getattr(self._scheduler, "t_in_epochs", None)
        return None if in_epochs is None else "epoch" if in_epochs else "step"

    def usually_by_epoch(self) -> str | None:
        """Names a member that scripts usually step once an epoch."""
        for each in self.members.values():
            functions = getattr(each, "lr_lambdas", ())
            named = [f.__code__.co_varnames[:1] for f in functions if inspect.isfunction(f)]
            if isinstance(each, USUALLY_BY_EPOCH) or {("e",), ("ep",), ("epoch",)} & set(named):
                return type(each).__name__
        return None

    def step(self, count: int, score: float | None = None) -> None:
        """Steps the scheduler for the `count`-th time."""
        if update := getattr(self._scheduler, "step_update", None):
            update(count)  # of timm's two methods, only the one for its interval acts
        self._scheduler.step(
            **{n: score if n in SCORE_PARAMETERS else count for n in self._arguments}
        )

    def states(self) -> dict[str, StateDict]:
        """Returns each member's state, without the others and the optimizer that it refers to."""
        return {
            path: _plain(own.state_dict() if (own := _stateful(each)) else vars(each))
            for path, each in self.members.items()
        }

    def load_states(self, states: dict[str, StateDict]) -> None:
        for path, each in self.members.items():
            if path in states:
                own = _stateful(each)
                (own.load_state_dict if own else vars(each).update)(states[path])


def _stateful(scheduler: object) -> Stateful | None:
    """Returns None where the attributes are the state. timm's `state_dict` may leave some out."""
    is_whole = hasattr(scheduler, "load_state_dict") and not hasattr(scheduler, "step_update")
    return cast(Stateful, scheduler) if is_whole else None


def _members(value: object, path: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if is_scheduler(value):
        yield path, value
        value = getattr(value, "__dict__", {})
    if isinstance(value, dict | list | tuple):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(inner, f"{path}.{key}", seen)


def _plain(state: StateDict) -> StateDict:
    """Returns the state without what building the scheduler again provides."""
    for key in ("_schedulers", "lr_lambdas"):  # torch's lists of its parts' states
        if isinstance(parts := state.get(key), list):
            state = state | {key: [_plain(p) if isinstance(p, dict) else p for p in parts]}
    return {key: value for key, value in state.items() if not _is_built(value)}


def _is_built(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_is_built, value.values() if isinstance(value, dict) else value))
    return callable(value) or is_scheduler(value) or isinstance(value, Optimizer | Parameter)
