"""The learning rates: a pure function of the step, or a torch scheduler."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping
from typing import TypeAlias

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from ray_ddp.callback import StateDict
from ray_ddp.errors import InputError
from ray_ddp.utils.logs import warn_once

Decay: TypeAlias = Callable[[int, int], float]  # (steps taken, steps in all) -> factor of the peak

DECAYS: dict[str, Decay] = {
    "constant": lambda step, total: 1.0,
    "cosine": lambda step, total: 0.5 * (1 + math.cos(math.pi * step / total)),
    "linear": lambda step, total: 1 - step / total,
    "step": lambda step, total: 0.1 ** ((2 * step >= total) + (4 * step >= 3 * total)),
}


class LearningRates:
    """Leaves the rates to the optimizers. Build any of these before those are restored."""

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._optimizers = optimizers
        self._used: list[list[float | None]] = []

    def before_step(self, step: int) -> None:
        """Sets the rates of the step that follows `step` steps."""
        self._used = [
            [None if g.get("lr") is None else float(g["lr"]) for g in optimizer.param_groups]
            for optimizer in self._optimizers.values()
        ]

    def after_step(self) -> None:
        pass

    def after_evaluation(self, direction: str, score: float) -> None:
        """Takes the score that `best` names."""

    def check(self, direction: str | None) -> None:
        """Raises InputError unless it can follow a score that is best at "max" or "min"."""

    def used(self) -> dict[str, float]:
        """Returns the last step's `lr`, and each parameter group's if there are several."""
        if not self._used:
            LearningRates.before_step(self, 0)
        rates = {}
        for (name, optimizer), used in zip(self._optimizers.items(), self._used, strict=True):
            for number, (group, rate) in enumerate(zip(optimizer.param_groups, used, strict=False)):
                label = str(group.get("name", number)) if len(used) > 1 else ""
                if rate is not None:
                    rates["_".join(filter(None, ("lr", name, label)))] = rate
        first = {"lr": next(iter(rates.values()))} if rates else {}
        return first | rates if len(rates) > 1 else first

    def state_dict(self) -> StateDict:
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        pass


class Schedule(LearningRates):
    """A linear warm-up, then `decay` over the rest."""

    def __init__(
        self, optimizers: Mapping[str, Optimizer], decay: Decay, warmup_steps: int, total: int
    ) -> None:
        super().__init__(optimizers)
        self._decay, self._warmup_steps, self._total = decay, warmup_steps, total
        if any(g.get("lr") is None for each in optimizers.values() for g in each.param_groups):
            raise InputError(
                "the optimizer has no learning rate to schedule. Give it one, or drop `schedule` "
                "and `warmup_steps`."
            )
        self._peaks = [[float(g["lr"]) for g in each.param_groups] for each in optimizers.values()]
        self._at_start = [len(peaks) for peaks in self._peaks]

    def before_step(self, step: int) -> None:
        warmup = self._warmup_steps
        if step < warmup:
            factor = (step + 1) / warmup
        else:
            factor = float(self._decay(step - warmup, self._total - warmup))
        for number, optimizer in enumerate(self._optimizers.values()):
            groups, peaks = optimizer.param_groups, self._peaks[number]
            if self._used and any(
                group["lr"] != used for group, used in zip(groups, self._used[number], strict=False)
            ):
                warn_once(
                    "Warning: a callback or hook sets the learning rate, and the schedule "
                    "overwrites it. Drop `schedule` and `warmup_steps` to let it decide."
                )
            peaks += [float(group["lr"]) for group in groups[len(peaks) :]]  # a callback's groups
            for group, peak in zip(groups, peaks, strict=False):
                group["lr"] = peak * factor
        super().before_step(step)

    def state_dict(self) -> StateDict:
        return {} if list(map(len, self._peaks)) == self._at_start else {"peaks": self._peaks}

    def load_state_dict(self, state: StateDict) -> None:
        self._peaks = state["peaks"]


class Schedulers(LearningRates):
    """The recipe's torch scheduler for each optimizer."""

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        build: Callable[[Optimizer, int], LRScheduler | None],
        total: int,
    ) -> None:
        super().__init__(optimizers)
        self._build, self._total, self._steps = build, total, 0
        self._settings = {
            name: [copy.deepcopy(group | {"params": None}) for group in optimizer.param_groups]
            for name, optimizer in optimizers.items()
        }
        built = {name: self._built(name) for name in optimizers}
        self._schedulers = {name: each for name, each in built.items() if each is not None}

    def before_step(self, step: int) -> None:
        for name in self._schedulers:
            if len(self._optimizers[name].param_groups) != len(self._settings[name]):
                raise InputError(
                    "a parameter group was added that the scheduler does not know. Make it at the "
                    "start: the recipe's optimizer function can ask for all_parameters or model."
                )
        super().before_step(step)

    def after_step(self) -> None:
        self._steps += 1
        for scheduler in self._schedulers.values():
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()

    def after_evaluation(self, direction: str, score: float) -> None:
        self.check(direction)
        for scheduler in self._plateaus():
            scheduler.step(score)

    def check(self, direction: str | None) -> None:
        for scheduler in self._plateaus():
            if direction is None:
                raise InputError(
                    "ReduceLROnPlateau follows the score that `best` names, and there is none. "
                    "Give the recipe a validation set, or name a score in `best`."
                )
            if scheduler.mode != direction:
                raise InputError(
                    f"ReduceLROnPlateau has mode={scheduler.mode!r}, and follows the score that "
                    f"`best` names (accuracy by default, else loss), which is best at its "
                    f"{direction}. Pass mode={direction!r}, or set best='{scheduler.mode}:NAME', "
                    "such as 'min:loss'."
                )

    def state_dict(self) -> StateDict:
        states = {name: each.state_dict() for name, each in self._schedulers.items()}
        return {"total": self._total, "steps": self._steps, "schedulers": states}

    def load_state_dict(self, state: StateDict) -> None:
        """In a run that has been made longer, a scheduler goes on as if it had known all along."""
        self._steps = state["steps"]
        for name, scheduler in self._schedulers.items():
            if state["total"] == self._total or isinstance(scheduler, ReduceLROnPlateau):
                scheduler.load_state_dict(state["schedulers"][name])
                continue
            groups = self._optimizers[name].param_groups
            for group, settings in zip(groups, self._settings[name], strict=True):
                for key in group.keys() - settings.keys():
                    del group[key]
                group.update(copy.deepcopy(settings) | {"params": group["params"]})
            stretched = self._schedulers[name] = self._built(name) or scheduler
            with warnings.catch_warnings(action="ignore"):  # of steps without the optimizer's
                for _ in range(self._steps):
                    stretched.step()

    def _plateaus(self) -> list[ReduceLROnPlateau]:
        return [each for each in self._schedulers.values() if isinstance(each, ReduceLROnPlateau)]

    def _built(self, name: str) -> LRScheduler | None:
        scheduler = self._build(self._optimizers[name], self._total)
        if not (isinstance(scheduler, LRScheduler) or (scheduler is None and name)):
            raise InputError(
                "the recipe's scheduler() must return a scheduler of torch.optim.lr_scheduler, "
                f"not {type(scheduler).__name__}."
            )
        advice = (
            f"of the run's {self._total:,} steps. It is stepped after each: give it total_steps."
        )
        if isinstance(scheduler, OneCycleLR) and scheduler.total_steps < self._total:
            raise InputError(f"OneCycleLR spans {scheduler.total_steps:,} {advice}")
        if isinstance(scheduler, CosineAnnealingLR) and 2 * scheduler.T_max <= self._total:
            warn_once(f"Warning: CosineAnnealingLR rises again after {scheduler.T_max:,} {advice}")
        return scheduler
