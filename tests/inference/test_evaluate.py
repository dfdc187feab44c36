"""Which samples `evaluate` and `predict` take, against the loaded model and scikit-learn."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss
from torch.utils.data import TensorDataset

import ray_ddp
from tests.engine import parts
from tests.processes import Process


def table(path):
    rows = torch.tensor(np.loadtxt(path))
    return rows[:, :5], rows[:, 5].long()


def thirds(path):
    inputs, labels = table(path)
    return [TensorDataset(inputs[start::3], labels[start::3]) for start in range(3)]


class Centred(parts.Contrastive):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3, dtype=torch.float64))

    def forward(self, outputs, labels):
        self.centre = self.centre.lerp(outputs.detach().mean(0), 0.5 * self.training)
        return super().forward(outputs - self.centre, labels)


split = parts.recipe(data=thirds)
ignores_path = parts.recipe(data=lambda path: thirds("first.txt"))
no_validation = parts.recipe(data=lambda path: (TensorDataset(*table(path)), None))
contrastive = parts.recipe(data=thirds, loss=Centred())


def fit(name):
    for seed, file in enumerate(("first.txt", "second.txt")):
        np.savetxt(file, np.column_stack(parts.points(60 + seed * 9, seed).tensors))
    return ray_ddp.fit(f"{__name__}:{name}", data="first.txt", launcher="inline", name="run")


def evaluate(run, *flags, expected=0):
    return Process("ray_ddp.evaluate", run, *flags).wait(expected)


def loss_line(run, inputs, labels):
    loss = log_loss(labels, ray_ddp.load_model(run)(inputs).softmax(1).detach())
    return f"{len(labels)} samples: loss {loss:.4f}"


def test_it_scores_the_split_asked_for_and_says_which():
    run, first, second = fit("split").path, table("first.txt"), table("second.txt")
    shown = evaluate(run, "--data", "second.txt")
    assert loss_line(run, *(each[1::3] for each in second)) in shown
    assert "second.txt, 23 of its 69 samples; --split all" in shown
    assert loss_line(run, *second) in evaluate(run, "--data", "second.txt", "--split", "all")
    assert "Check --data" in evaluate(run, "--data", "absent.txt", expected=2)
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    shown = evaluate(run, "--split", "test")
    assert loss_line(run, *(each[2::3] for each in first)) in shown
    assert "Data: the test set of" in shown


def test_a_path_that_the_recipe_ignores_is_no_silent_score():
    run = fit("ignores_path").path
    assert "does not exist" in evaluate(run, "--data", "absent.txt", expected=2)
    assert "the run's own validation set" in evaluate(run, "--data", "second.txt")


def test_training_data_is_scored_only_if_asked_for_and_is_named():
    run = fit("no_validation").path
    assert "no validation set" in evaluate(run, expected=2)
    assert "the run's own training set" in evaluate(run, "--data", "first.txt")
    assert loss_line(run, *table("second.txt")) in evaluate(run, "--data", "second.txt")


def test_a_split_that_may_have_moved_is_refused():
    run = fit("split").path
    rows = np.loadtxt("first.txt")
    np.savetxt("first.txt", rows[1:])
    for flags in ([], ["--split", "test"]):
        assert "may have trained on these samples" in evaluate(run, *flags, expected=2)
    np.savetxt("first.txt", [*rows[:-2], rows[0] * [2, 2, 2, 2, 2, 1], rows[-1]])
    assert "has changed since the run" in evaluate(run)  # the training set has not


def test_a_loss_is_scored_with_its_trained_state_and_whole_batches():
    result = fit("contrastive")
    assert f"loss {result.val_loss:.4f}" in evaluate(result.path, "--weights", "last")


def test_predict_gives_every_samples_output_in_order():
    run, (inputs, labels) = ray_ddp.load_run(fit("split")), table("second.txt")
    expected = run.model(inputs)
    for dataset in (inputs, TensorDataset(inputs), TensorDataset(inputs, labels)):
        torch.testing.assert_close(run.predict(dataset), expected)
    forward = lambda model, batch: ({"by_class": model(-batch[0]).T}, None)  # noqa: E731
    run.recipe = dataclasses.replace(split, forward=forward)
    torch.testing.assert_close(
        run.predict(TensorDataset(inputs)), {"by_class": run.model(-inputs).T}
    )
    with pytest.raises(ray_ddp.InputError, match="at least one sample"):
        run.predict([])
