"""A recipe's callbacks, scores and rates, as they reach the run folder."""

import pytest
import torch
from sklearn.metrics import f1_score
from torch.optim.lr_scheduler import CosineAnnealingLR
from torchmetrics.classification import MulticlassF1Score

import ray_ddp
from tests import runs
from tests.engine import parts
from tests.engine.groups import train_on_two_workers
from tests.engine.parts import recipe
from tests.engine.plain import Plain


class Talks(ray_ddp.Callback):
    def __init__(self):
        self.total = 0.0

    def after_step(self, run):
        self.total += run.model[2].bias[0].item()
        run.log("custom", run.step + run.rank)

    def after_evaluation(self, run):
        run.scores["total"], run.scores["near_4"] = self.total, -abs(run.step - 4)
        run.log_text("said", f"<b>{run.step}</b>")
        run.log_image("drawn", torch.rand(4, 3, 5, 5))

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class StopsOnRank1(ray_ddp.Callback):
    def after_step(self, run):
        if (run.rank, run.step) == (1, 5):
            run.stop()


class Averages(ray_ddp.Callback):
    def on_start(self, run):
        self.average = torch.optim.swa_utils.AveragedModel(run.model)

    def after_step(self, run):
        self.average.update_parameters(run.model)

    def after_evaluation(self, run):
        run.scores["averaged"] = self.average.module[2].bias[0].item()

    def state_dict(self):
        return self.average.state_dict()

    def load_state_dict(self, state):
        self.average.load_state_dict(state)


def cases():
    each_class = {"f1": MulticlassF1Score(3, average=None)}
    return {
        "talks": (recipe(callbacks=[Talks()], best="max:near_4"), {"log_every": 1}),
        "averages": (recipe(callbacks=[Averages()]), {}),
        "stops": (recipe(callbacks=[StopsOnRank1()]), {}),
        "patient": (
            recipe(score=lambda o, y: {"flat": 1, "loss": 1}, best="max:flat", eval_every=2),
            {"steps": 20, "early_stop_patience": 2},
        ),
        "scored": (
            recipe(metrics=each_class, optimizer=parts.groups, scheduler=CosineAnnealingLR),
            {"log_every": 1},
        ),
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_on_two_workers(tmp_path_factory.mktemp("callbacks"), cases)


def test_what_a_callback_logs_counts_once_and_its_score_picks_the_best(trained):
    run = trained.run("talks")
    events = runs.events(run)
    assert [row["custom"] for row in runs.metrics(run)] == list(range(1, 9))
    assert [each.step for each in events.Images("drawn")] == [4, 8]
    assert [each.step for each in events.Tensors("said")] == [4, 8]
    assert [each.value for each in events.Scalars("val/near_4")] == [0, -4]
    assert "step-00000004" in ray_ddp.load_run(run, recipe=recipe()).weights_file
    assert runs.summary(f"{run}-resumed")["val_total"] == runs.summary(run)["val_total"]


def test_a_state_that_on_start_makes_is_restored(trained):
    run = trained.run("averages")
    assert runs.summary(f"{run}-resumed")["val_averaged"] == runs.summary(run)["val_averaged"]
    assert "Warning" not in trained.output("averages")


def test_one_ranks_stop_ends_all_with_an_evaluation(trained):
    plain = Plain(recipe(steps=5)).fit()
    trained.assert_gives("stops", plain.model)
    assert runs.summary(trained.run("stops"))["val_loss"] == pytest.approx(plain.scores["val_loss"])


def test_patience_counts_evaluations(trained):
    assert [row["step"] for row in runs.metrics(trained.run("patient"))] == [2, 4, 6]


def test_a_row_of_scores_and_each_groups_rate_are_logged(trained):
    run, (inputs, labels) = trained.run("scored"), parts.data(None)[1].tensors
    guesses = ray_ddp.load_model(run, "last", recipe())(inputs).argmax(1)
    found = [runs.summary(run)[f"val_f1_{number}"] for number in range(3)]
    assert found == pytest.approx(f1_score(labels, guesses, average=None))
    halfway = runs.metrics(run)[4]
    assert (halfway["lr_0"], halfway["lr_1"]) == pytest.approx((0.05 / 2, 0.05 / 6))


def test_a_longer_run_stretches_its_scheduler():
    for steps in (4, 8):
        given = recipe(scheduler=CosineAnnealingLR)
        ray_ddp.fit(given, launcher="inline", name="run", steps=steps, log_every=1)
    rates = [row["lr"] for row in runs.metrics("run")]
    assert (rates[2], rates[4]) == pytest.approx((0.025, 0.025))


def test_a_method_that_only_looks_like_a_hook_is_refused():
    class Misnamed(ray_ddp.Callback):
        def after_step(self, run):
            self.on_tenth_step()

        def on_tenth_step(self):
            pass

        def on_epoch_end(self, run):
            pass

    with pytest.raises(ray_ddp.InputError, match="callback's on_epoch_end would never be called"):
        ray_ddp.fit(recipe(callbacks=[Misnamed()]), launcher="inline")
