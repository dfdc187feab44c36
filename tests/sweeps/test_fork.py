"""--fork-from against a plain loop that changes its hyperparameters midway."""

import dataclasses
import functools
import time
import types
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, MultiStepLR, SequentialLR

import ray_ddp
from ray_ddp.checkpoint.hyperparameters import hyperparameters_in, take_new_hyperparameters
from tests import runs
from tests.processes import run_ranks
from tests.sweeps import small

fit = functools.partial(ray_ddp.fit, launcher="inline")
FIRST, LATER = (0.01, 0.0), (0.03, 0.1)
CHANGED = {"lr": 0.03, "decay": 0.1}


def assert_changes_after_two_epochs(run):
    torch.testing.assert_close(runs.weights(run), small.plain(FIRST, FIRST, LATER, LATER))


@pytest.mark.parametrize("origin", ["runs/parent", "runs/whole/checkpoints/step-00000008"])
def test_a_fork_keeps_the_state_and_takes_the_new_hyperparameters(origin):
    fit(small.recipe, name="parent", max_steps=8)
    fit(small.recipe, name="whole")
    before = runs.contents("parent"), runs.contents("whole")
    fit(small.recipe, name="fork", fork_from=origin, **CHANGED)
    assert_changes_after_two_epochs("fork")
    assert (runs.contents("parent"), runs.contents("whole")) == before
    assert runs.events("fork").PluginTagToContent("hparams")


def test_a_fork_resumes_as_any_run_and_is_then_held_to_its_own_settings():
    parent = fit(small.recipe, max_steps=8)
    fit(small.recipe, name="whole", fork_from=parent, **CHANGED)
    for steps in (9, 12, None):
        fit(small.recipe, name="parts", fork_from=parent, max_steps=steps, **CHANGED)
    runs.assert_same_bits("parts", "whole")
    with pytest.raises(ray_ddp.InputError, match=r"--lr: was 0\.03, now 0\.01"):
        fit(small.recipe, name="parts", fork_from=parent, decay=0.1)
    with pytest.raises(ray_ddp.InputError, match="would not be used"):
        fit(small.recipe, name="parts", fork_from="runs/whole", **CHANGED)


def test_a_script_forks_too():
    parent = fit(small.own_loop, max_steps=8)
    fit(functools.partial(small.own_loop, **CHANGED), name="fork", fork_from=parent)
    assert_changes_after_two_epochs("fork")


def test_a_sharded_run_forks_onto_other_workers():
    run_ranks(2, "--recipe", small.__file__, "--shard=optimizer", "--name=a", "--max-steps=8")
    fit(small.__file__, name="fork", fork_from="runs/a", **CHANGED)
    assert_changes_after_two_epochs("fork")


def test_a_fork_works_on_s3(s3):
    parent = fit(small.recipe, max_steps=8, storage_path=s3[2])
    fit(small.recipe, name="fork", fork_from=parent, **CHANGED)
    assert_changes_after_two_epochs("fork")


def test_what_cannot_be_forked_is_refused():
    fit(small.recipe, name="parent", max_steps=8)
    for settings, message in [
        ({"width": 4}, "a fork cannot change(.|\n)*model tensor 0.weight"),
        ({"batch_size": 4}, "a fork cannot change(.|\n)*--batch-size"),
        ({"epochs": 2}, "would take no step"),
        ({"fork_from": "runs/parent/checkpoints/step-00000003"}, "those of steps 4, 8"),
        ({"fork_from": "nowhere"}, "has no checkpoint"),
    ]:
        with pytest.raises(ray_ddp.InputError, match=message):
            fit(small.recipe, **{"fork_from": "runs/parent"} | settings)
    Path("runs/parent/checkpoints/step-00000008/optimizer.pt").write_bytes(b"damaged")
    with pytest.raises(ray_ddp.InputError, match=r"optimizer\.pt is missing or damaged"):
        fit(small.recipe, fork_from="runs/parent")


def rates(run):
    return {row["step"]: row["lr"] for row in runs.metrics(run) if row["step"] > 8}


def warm_then_cosine(optimizer, total, warm):
    parts = LinearLR(optimizer, 0.1, 1, warm), CosineAnnealingLR(optimizer, total - warm)
    return SequentialLR(optimizer, list(parts), [warm])


def in_steps(optimizer, total, warm):
    return MultiStepLR(optimizer, [warm, total - 2])


@pytest.mark.parametrize(
    ("scheduler", "before", "now"),
    [
        (None, {"schedule": "cosine"}, {"schedule": "constant"}),
        (None, {"warmup_steps": 12}, {"lr": 0.02}),
        (warm_then_cosine, {"warm": 10}, {"warm": 2, "lr": 0.02}),
        (in_steps, {"warm": 4}, {"warm": 12}),
    ],
)
def test_a_fork_has_the_rates_of_a_run_that_began_with_its_settings(scheduler, before, now):
    options = small.recipe.options | {"warm": 1}
    recipe = dataclasses.replace(
        small.recipe, scheduler=scheduler, scheduler_interval=None, options=options
    )
    parent = fit(recipe, max_steps=8, **before)
    fit(recipe, name="fork", fork_from=parent, log_every=1, **now)
    fit(recipe, name="fresh", log_every=1, **now)
    assert rates("fork") == pytest.approx(rates("fresh"))


def with_buffers(info=None, scale=1.0):
    net = torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.BatchNorm1d(1))
    net.register_buffer("scale", torch.tensor([scale]))
    return net


def loop_with_buffers(scale=1.0, milestone=3):
    net = with_buffers(scale=scale)
    sgd = torch.optim.SGD(net.parameters(), 0.01)
    run = ray_ddp.start(model=net, optimizer=sgd, scheduler=MultiStepLR(sgd, [milestone]))
    for _ in run.steps(16):
        net(torch.eye(4)).square().sum().backward()
        sgd.step()


@pytest.mark.parametrize("is_script", [False, True])
def test_a_constant_buffer_is_the_forks_own_and_a_changing_one_the_parents(is_script):
    def train(scale, **settings):
        if is_script:
            return fit(functools.partial(loop_with_buffers, scale), **settings)
        options = {"scale": scale, "decay": 0.0}
        return fit(
            dataclasses.replace(small.recipe, model=with_buffers, options=options), **settings
        )

    parent = train(1.0, max_steps=8)
    weights = runs.weights(train(3.0, fork_from=parent).path)
    assert (weights["scale"], weights["1.num_batches_tracked"]) == (3, 16)
    with pytest.raises(ray_ddp.InputError, match="may be a random draw"):
        train(3.0, fork_from=parent, seed=1)


def test_a_script_cannot_change_the_curve_of_its_scheduler():
    parent = fit(loop_with_buffers, max_steps=8)
    with pytest.raises(ray_ddp.InputError, match="cannot change milestones/"):
        fit(functools.partial(loop_with_buffers, milestone=12), fork_from=parent)


def test_a_rate_that_warms_up_from_zero_or_is_a_tensor_changes_in_proportion():
    def state(peak, rate, momentum=0.9):
        group = {"lr": torch.tensor(rate), "initial_lr": peak, "betas": (momentum, 0.99)}
        return {"optimizer": {"state": {0: {"step": 3}}, "param_groups": [group]}}

    fork = {"had_schedule": False, "hyperparameters": hyperparameters_in(state(0.5, 0.0))}
    states = state(0.5, 0.25)
    take_new_hyperparameters(states, fork, hyperparameters_in(state(2.0, 0.0, 0.8)))
    assert states["optimizer"] == state(2.0, 1.0, 0.8)["optimizer"]


def test_init_from_takes_the_folder_of_a_checkpoint():
    fit(small.recipe, name="parent")
    fit(small.recipe, name="a", init_from="runs/parent/checkpoints/step-00000016", max_steps=1)
    fit(small.recipe, name="b", init_from="runs/parent/model.pt", max_steps=1)
    runs.assert_same_bits("a", "b")
    with pytest.raises(ray_ddp.InputError, match="--keep-checkpoints"):
        fit(small.recipe, init_from="runs/parent/checkpoints/step-00000004")


def by_hand(rate, form):
    net = small.model()
    run = ray_ddp.start(model=net)
    lr, tensor, held = rate, torch.tensor(rate), types.SimpleNamespace(rates=[rate])
    began, count, best = time.perf_counter(), run.step, run.state.get("best", 9.0)
    for step in run.steps(8):
        net.zero_grad()
        net(torch.eye(4)).square().sum().backward()
        now = {"variable": lr, "tensor": tensor, "list": held.rates[0]}.get(form, rate * 0.5**step)
        with torch.no_grad():
            for parameter in net.parameters():
                parameter -= now * parameter.grad
        if form == "variable":
            lr *= 0.5
        elif form == "tensor":
            tensor *= 0.5
        elif form == "list":
            held.rates[0] *= 0.5
        run.log("seconds", time.perf_counter() - began)
        began, count = time.perf_counter(), count + 1
        best = run.state["best"] = best - 1


@pytest.mark.parametrize(
    ("form", "name"), [("variable", "lr"), ("tensor", "tensor"), ("list", "held.rates.0")]
)
def test_a_fork_is_refused_if_its_parents_variable_would_replace_its_own(form, name):
    for steps in (2, 4):
        parent = fit(functools.partial(by_hand, 0.01, form), name="parent", max_steps=steps)
    for _ in range(2):
        with pytest.raises(ray_ddp.InputError, match=f"{name} begins at 0.03 .* began at 0.01"):
            fit(functools.partial(by_hand, 0.03, form), name="fork", fork_from=parent)
    fit(functools.partial(by_hand, 0.01, form), name="same", fork_from=parent)
    fit(functools.partial(by_hand, 0.01, form), name="whole")
    torch.testing.assert_close(runs.weights("same"), runs.weights("whole"), rtol=0, atol=0)


def test_a_rate_that_is_computed_from_the_step_forks_beside_clocks_and_counters():
    parent = fit(functools.partial(by_hand, 0.01, "formula"), max_steps=4)
    fit(functools.partial(by_hand, 0.03, "formula"), name="fork", fork_from=parent)
    net = small.model()
    for step in range(8):
        net.zero_grad()
        net(torch.eye(4)).square().sum().backward()
        torch.optim.SGD(net.parameters(), (0.01 if step < 4 else 0.03) * 0.5**step).step()
    torch.testing.assert_close(runs.weights("fork"), net.state_dict())


class Cooling(ray_ddp.Callback):
    def __init__(self, heat, is_late):
        self.first, self.heat = heat if is_late else None, None if is_late else heat

    def on_start(self, run):
        self.heat = self.first or self.heat

    def before_step(self, run):
        self.heat *= 0.9


@pytest.mark.parametrize("is_late", [False, True])
def test_a_recipes_fork_is_refused_likewise(is_late):
    def train(heat, **settings):
        recipe = dataclasses.replace(small.recipe, callbacks=[Cooling(heat, is_late)])
        return fit(recipe, **settings)

    parent = train(2.0, max_steps=8)
    with pytest.raises(ray_ddp.InputError, match="heat begins at 3 in the fork, and began at 2"):
        train(3.0, fork_from=parent)
    assert train(2.0, fork_from=parent, lr=0.02).steps == 16
    assert train(3.0, fork_from=parent, allow_inexact=True).steps == 16


def keeping_its_rate(lr):
    net = small.model()
    sgd, base = torch.optim.SGD(net.parameters(), lr), None
    for step in ray_ddp.start(model=net, optimizer=sgd).steps(8):
        base = base or sgd.param_groups[0]["lr"]
        sgd.param_groups[0]["lr"] = base * 0.5**step
        net(torch.eye(4)).square().sum().backward()
        sgd.step()


class KeepingItsRate(ray_ddp.Callback):
    base = None

    def before_step(self, run):
        self.base = self.base or run.optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("is_script", [False, True])
def test_a_fork_is_refused_if_its_parent_has_kept_a_copy_of_the_changed_setting(is_script):
    def train(lr, **settings):
        if is_script:
            return fit(functools.partial(keeping_its_rate, lr), **settings)
        return fit(
            dataclasses.replace(small.recipe, callbacks=[KeepingItsRate()]), lr=lr, **settings
        )

    parent = train(0.01, max_steps=4)
    with pytest.raises(ray_ddp.InputError, match=r"lr begins at 0.03 .* kept it in \S*base"):
        train(0.03, fork_from=parent)


def annealing(scale):
    net = with_buffers(scale=scale)
    for _ in ray_ddp.start(model=net).steps(4):
        net.scale *= 0.5


def test_a_fork_is_refused_if_training_has_updated_the_buffer_that_it_changes():
    parent = fit(functools.partial(annealing, 1.0), max_steps=2)
    with pytest.raises(ray_ddp.InputError, match="begins the buffer scale with another"):
        fit(functools.partial(annealing, 3.0), fork_from=parent)
