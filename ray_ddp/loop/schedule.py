"""The learning rates: a pure function of the step, or the recipe's scheduler."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping
from typing import TypeAlias

from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from ray_ddp.callback import StateDict
from ray_ddp.config import ResolvedConfig
from ray_ddp.data.seeding import seed_all
from ray_ddp.errors import InputError, refuse_inexact
from ray_ddp.loop.cadence import Cadence
from ray_ddp.loop.scheduler import SchedulerAdapter, is_scheduler
from ray_ddp.loop.streams.checks import reads_total
from ray_ddp.recipe import Recipe, Scheduler, with_options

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
        self, optimizers: Mapping[str, Optimizer], decay: Decay, config: ResolvedConfig, total: int
    ) -> None:
        super().__init__(optimizers)
        warmup = config.warmup_steps
        self._warmup_steps = math.ceil(warmup * total if warmup < 1 else warmup)
        self._decay, self._total = decay, total
        self._allow_inexact = config.allow_inexact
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
                refuse_inexact(
                    self._allow_inexact,
                    "a callback or hook sets the learning rate, and the schedule would overwrite "
                    "it. Drop `schedule` and `warmup_steps` to let it decide.",
                )
            peaks += [float(group["lr"]) for group in groups[len(peaks) :]]  # a callback's groups
            for group, peak in zip(groups, peaks, strict=False):
                group["lr"] = peak * factor
        super().before_step(step)

    def state_dict(self) -> StateDict:
        return {} if list(map(len, self._peaks)) == self._at_start else {"peaks": self._peaks}

    def load_state_dict(self, state: StateDict) -> None:
        kept = zip(self._peaks, self._at_start, state["peaks"], strict=True)
        self._peaks = [own[:first] + stored[first:] for own, first, stored in kept]


class Schedulers(LearningRates):
    """The recipe's scheduler for each optimizer, stepped after each step, epoch or evaluation."""

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        build: Callable[..., Scheduler | None],
        config: ResolvedConfig,
        cadence: Cadence,
        total_steps: int,
    ) -> None:
        super().__init__(optimizers)
        self._build, self._reads_total = with_options(build, config.options), reads_total(build)
        self._config, self._cadence = config, cadence
        self._interval = config.scheduler_interval or "step"
        self._total = total_steps if self._interval == "step" else self._epochs_in(total_steps)
        self._step = self._intervals = self._evaluations = 0
        self._settings = {
            name: [copy.deepcopy(group | {"params": None}) for group in optimizer.param_groups]
            for name, optimizer in optimizers.items()
        }
        self._schedulers = {name: each for name in optimizers if (each := self._built(name))}

    def before_step(self, step: int) -> None:
        for name in self._schedulers:
            if len(self._optimizers[name].param_groups) != len(self._settings[name]):
                raise InputError(
                    "a parameter group was added that the scheduler does not know. Make it at the "
                    "start: the recipe's optimizer function can ask for all_parameters or model."
                )
        self._step = step + 1
        super().before_step(step)

    def after_step(self) -> None:
        if self._interval == "step" or self._cadence.ends_epoch(self._step):
            self._intervals += 1
            for scheduler in self._schedulers.values():
                if not scheduler.follows_score:
                    scheduler.step(self._intervals)

    def after_evaluation(self, direction: str, score: float) -> None:
        self.check(direction)
        self._evaluations += 1
        for scheduler in self._schedulers.values():
            if scheduler.follows_score:
                scheduler.step(self._evaluations, score)

    def check(self, direction: str | None) -> None:
        for scheduler in self._schedulers.values():
            if scheduler.follows_score and direction is None:
                raise InputError(
                    f"{type(scheduler.members['']).__name__} follows the score that `best` names, "
                    "and there is none. Give the recipe a validation set, or name one in `best`."
                )
            for mode in {each.mode for each in scheduler.plateaus} - {direction}:
                raise InputError(
                    f"ReduceLROnPlateau has mode={mode!r}, and follows the score that `best` names "
                    f"(accuracy by default, else loss), which is best at its {direction}. Pass "
                    f"mode={direction!r}, or set best='{mode}:NAME', such as 'min:loss'."
                )

    def state_dict(self) -> StateDict:
        return {
            "total": self._total,
            "intervals": self._intervals,
            "evaluations": self._evaluations,
            "members": {name: each.states() for name, each in self._schedulers.items()},
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restores the schedulers. In a longer run they go on as if they had known all along."""
        self._intervals, self._evaluations = state["intervals"], state["evaluations"]
        for name, scheduler in self._schedulers.items():
            if state["total"] == self._total or scheduler.follows_score or not self._reads_total:
                scheduler.load_states(state["members"][name])
                continue
            groups = self._optimizers[name].param_groups
            for group, settings in zip(groups, self._settings[name], strict=True):
                for key in group.keys() - settings.keys():
                    del group[key]
                group.update(copy.deepcopy(settings) | {"params": group["params"]})
            stretched = self._schedulers[name] = self._built(name) or scheduler
            with warnings.catch_warnings(action="ignore"):  # of steps without the optimizer's
                for count in range(1, self._intervals + 1):
                    stretched.step(count)

    def _epochs_in(self, total_steps: int) -> int:
        cadence = self._cadence
        if cadence.steps_per_epoch:
            return cadence.epoch(total_steps)
        if cadence.asked_steps and self._reads_total:
            raise InputError(
                "the recipe's scheduler needs the number of epochs, which --steps leaves open on a "
                "stream. Give the run's length as --epochs."
            )
        return cadence.asked_epochs

    def _built(self, name: str) -> SchedulerAdapter | None:
        built = self._build(self._optimizers[name], self._total)
        if built is None and name:
            return None
        if built is None or not is_scheduler(built):
            raise InputError(
                "the recipe's scheduler() must return a scheduler, which has a method `step`, not "
                f"{type(built).__name__}."
            )
        if isinstance(built, OneCycleLR) and built.total_steps < self._total:
            raise InputError(
                f"OneCycleLR spans {built.total_steps:,} of the run's {self._total:,} "
                f"{self._interval}s. Give it the function's second argument as total_steps."
            )
        scheduler = SchedulerAdapter(built)
        if not scheduler.follows_score:
            self._check_interval(scheduler)
        return scheduler

    def _check_interval(self, scheduler: SchedulerAdapter) -> None:
        """Refuses to guess. A function that uses its total of steps has written all in steps."""
        stated, kind = self._config.scheduler_interval, type(scheduler.members[""]).__name__
        if (scheduler.own_interval, stated) in (("epoch", None), ("step", "epoch")):
            raise InputError(
                f"{kind} counts {scheduler.own_interval}s, and the recipe {self._interval}s. Give "
                f"the recipe scheduler_interval={scheduler.own_interval!r}, or change t_in_epochs."
            )
        if not (stated or self._reads_total) and (member := scheduler.usually_by_epoch()):
            refuse_inexact(
                self._config.allow_inexact,
                f"{member} is usually stepped once an epoch, and would be stepped after each step. "
                "Say which is meant: give the recipe scheduler_interval='epoch' or 'step'.",
            )


def build_rates(
    recipe: Recipe,
    config: ResolvedConfig,
    optimizers: Mapping[str, Optimizer],
    cadence: Cadence,
    total_steps: int,
) -> LearningRates:
    """Returns what sets the optimizers' learning rates over a schedule of `total_steps`."""
    if recipe.scheduler:
        seed_all(config.seed, "scheduler")
        return Schedulers(optimizers, recipe.scheduler, config, cadence, total_steps)
    if config.schedule is None and callable(recipe.schedule):
        decay = with_options(recipe.schedule, config.options)
    elif config.schedule == "constant" and not config.warmup_steps:
        return LearningRates(optimizers)
    else:
        decay = DECAYS[config.schedule or "constant"]
    return Schedule(optimizers, decay, config, total_steps)
