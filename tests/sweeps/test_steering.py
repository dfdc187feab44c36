"""A run that waits for a verdict at each evaluation, without Ray."""

import pytest

import ray_ddp
from ray_ddp.config import Config
from ray_ddp.events import Evaluated
from ray_ddp.launch.fit import launch, with_recipe
from ray_ddp.launch.spec import LaunchRequest
from ray_ddp.launch.steering import Steering
from tests import runs
from tests.sweeps import small


def steered(trained, goes_on):
    given, trained = with_recipe(trained, {"launcher": "inline", "name": "steered"})
    steering = Steering()
    with steering.by(lambda event: not isinstance(event, Evaluated) or goes_on(event)):
        return launch(LaunchRequest(Config.from_settings(given), trained, steering=steering))


@pytest.mark.parametrize("trained", [small.recipe, small.own_loop], ids=["recipe", "script"])
def test_a_pause_at_every_evaluation_costs_no_step_and_changes_no_bit(trained):
    seen = []
    for step in (4, 8, 12):
        with pytest.raises(ray_ddp.RunStopped):
            steered(trained, seen.append)
        assert (runs.summary("steered")["status"], runs.checkpoints("steered")[-1]) == (
            "stopped",
            step,
        )
    assert steered(trained, seen.append).status == "finished"  # the last one is too late to stop
    ray_ddp.fit(trained, launcher="inline", name="whole")
    runs.assert_same_run("steered", "whole")
    logged = [(r["step"], r["val_loss"]) for r in runs.metrics("whole") if "val_loss" in r]
    assert [(event.step, event.scores["val_loss"]) for event in seen] == logged


def test_a_script_reports_what_it_logs_after_its_loop_and_nothing_twice():
    def loop():
        net = small.model()
        run = ray_ddp.start(model=net)
        for step in run.steps(5):
            net(small.data()[0].tensors[0]).sum().backward()
            if step == 2:
                run.log("val_loss", 3.0)
        run.log("val_last", 1.0)

    seen = []
    steered(loop, lambda event: not seen.append((event.step, event.scores)))
    assert seen == [(3, {"val_loss": 3.0}), (5, {"val_last": 1.0})]


def test_an_error_of_the_one_who_steers_saves_the_run_and_is_raised():
    with pytest.raises(ZeroDivisionError):
        steered(small.recipe, lambda event: 1 / (8 - event.step))
    assert runs.checkpoints("steered")[-1] == 8
