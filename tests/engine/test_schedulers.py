"""Schedulers give the rates that they give in a plain loop, across a resume."""

import dataclasses
import io

import pytest
import torch
from timm.scheduler import CosineLRScheduler, PlateauLRScheduler
from torch.optim import lr_scheduler as lrs

import ray_ddp
from ray_ddp.config import Config
from ray_ddp.loop.cadence import Cadence
from ray_ddp.loop.schedule import build_rates
from ray_ddp.startup.settings import resolve_config
from tests import runs
from tests.release import unfinished

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of", "ignore:PlateauLRScheduler")
EPOCHS, STEPS = 6, 3  # of each epoch
BASE = unfinished.recipe_of("plain")


def sgd():
    return torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)


def rates_for(fields, optimizer, epochs=EPOCHS, **settings):
    recipe = dataclasses.replace(BASE, epochs=epochs, **fields)
    config = Config(launcher="inline", storage_path="runs", name="run", **settings)
    config = resolve_config(config, recipe)
    cadence = Cadence.of(config, STEPS)
    return build_rates(recipe, config, {"": optimizer}, cadence, cadence.total_steps)


def ours(fields, first_epochs=EPOCHS):
    """Returns each step's rate, in a run that is stored and built again after every step."""
    found, stored = [], None
    for step in range(EPOCHS * STEPS):
        rates = rates_for(fields, optimizer := sgd(), EPOCHS if step > STEPS else first_epochs)
        if stored:
            states = torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
            optimizer.load_state_dict(states[0])
            rates.load_state_dict(states[1])
        rates.before_step(step)
        found.append(rates.used()["lr"])
        rates.after_step()
        if (step + 1) % STEPS == 0:
            rates.after_evaluation("min", 1.0)
        torch.save((optimizer.state_dict(), rates.state_dict()), stored := io.BytesIO())
    return found


def plain(build, total, after_step=None, after_epoch=None):
    found, scheduler = [], build(optimizer := sgd(), total)
    for epoch in range(1, EPOCHS + 1):
        for _ in range(STEPS):
            found.append(optimizer.param_groups[0]["lr"])
            if after_step:
                after_step(scheduler, len(found))
        if after_epoch:
            after_epoch(scheduler, epoch)
    assert len(set(found)) > 1
    return found


class Delayed(lrs.LRScheduler):
    """Holds another, as warm-up packages do."""

    def __init__(self, optimizer, inner):
        self.inner = inner
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            self.inner.step()


class Noam:
    def __init__(self, optimizer, _total):
        self.groups, self.optimizer, self.count = optimizer.param_groups, optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.count**-0.5


def halving(optimizer, _):
    return lrs.StepLR(optimizer, 2, 0.5)


def nested(optimizer, total):
    inner = [lrs.LinearLR(optimizer), Delayed(optimizer, lrs.CosineAnnealingLR(optimizer, total))]
    return lrs.ChainedScheduler(inner)


def step(scheduler, _):
    scheduler.step()


CASES = {
    "by epoch": (halving, "epoch", {"after_epoch": step}),
    "by step": (halving, "step", {"after_step": step}),
    "of the epochs": (lrs.CosineAnnealingLR, "epoch", {"after_epoch": step}),
    "inside others": (nested, None, {"after_step": step}),
    "no library's": (Noam, None, {"after_step": step}),
    "timm by step": (
        lambda made, total: CosineLRScheduler(made, total, warmup_t=3, t_in_epochs=False),
        None,
        {"after_step": CosineLRScheduler.step_update},
    ),
    "timm by epoch": (CosineLRScheduler, "epoch", {"after_epoch": CosineLRScheduler.step}),
    "timm by score": (
        lambda made, _: PlateauLRScheduler(made, patience_t=1, warmup_t=1, mode="min"),
        None,
        {"after_epoch": lambda scheduler, epoch: scheduler.step(epoch, 1.0)},
    ),
}


@pytest.mark.parametrize(("build", "interval", "calls"), CASES.values(), ids=CASES)
def test_the_rates_are_a_plain_loops(build, interval, calls):
    fields = {"scheduler": build, "scheduler_interval": interval}
    expected = plain(build, EPOCHS * (1 if interval == "epoch" else STEPS), **calls)
    assert ours(fields) == expected
    assert ours(fields, first_epochs=2)[STEPS + 1 :] == pytest.approx(expected[STEPS + 1 :])


@pytest.mark.parametrize(
    "build",
    [
        halving,
        CosineLRScheduler,
        lambda made, _: lrs.CosineAnnealingLR(made, 6),
        lambda made, _: lrs.LambdaLR(made, lambda epoch: 0.9**epoch),
        lambda made, _: lrs.SequentialLR(made, [lrs.LinearLR(made), halving(made, 0)], [2]),
    ],
)
def test_an_interval_is_not_guessed(build):
    with pytest.raises(ray_ddp.InputError, match="scheduler_interval='epoch'"):
        rates_for({"scheduler": build}, sgd())


def test_a_schedule_overwrites_a_callbacks_rate_only_if_allowed():
    def second_rate(**settings):
        rates = rates_for({"schedule": "linear"}, optimizer := sgd(), **settings)
        rates.before_step(0)
        optimizer.param_groups[0]["lr"] = 5.0
        rates.before_step(9)
        return rates.used()["lr"]

    with pytest.raises(ray_ddp.InputError, match="would overwrite"):
        second_rate()
    assert second_rate(allow_inexact=True) == 0.05


def test_a_streams_epochs_step_the_scheduler_and_the_interval_is_the_runs():
    by_step = dataclasses.replace(
        unfinished.recipe_of("stream"), scheduler=lrs.CosineAnnealingLR, scheduler_interval="step"
    )
    by_epoch = dataclasses.replace(by_step, scheduler_interval="epoch")
    settings = {"name": "run", "launcher": "inline", "log_every": 1}
    for last in (4, 6, None):
        ray_ddp.fit(by_epoch, max_steps=last, **settings)
    expected = [rate for rate in (0.01, 0.0075, 0.0025) for _ in range(4)]
    assert [row["lr"] for row in runs.metrics("run")] == pytest.approx(expected)
    with pytest.raises(ray_ddp.InputError, match="scheduler_interval: was epoch, now step"):
        ray_ddp.fit(by_step, steps=20, **settings)
