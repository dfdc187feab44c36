"""Odd optimizers, models and data, on two workers and across a resume."""

import h5py
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import Dataset, default_collate

import ray_ddp
from tests import runs
from tests.engine import parts
from tests.engine.groups import train_on_two_workers
from tests.engine.odd_recipes import cases, exact, unfreezing_step, with_dropout
from tests.engine.parts import mlp, recipe
from tests.engine.plain import Plain


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_on_two_workers(tmp_path_factory.mktemp("odd"), cases)


@pytest.mark.parametrize("name", exact())
def test_it_gives_the_plain_loops_run_without_a_warning(trained, name):
    plain = Plain(exact()[name][0]).fit()
    trained.assert_gives(name, plain.model)
    assert runs.summary(trained.run(name))["val_loss"] == pytest.approx(
        plain.scores.get("val_loss")
    )
    assert "Warning" not in trained.output(name)


@pytest.mark.parametrize("name", ["noise", "own-generators", "mixup", "replayed-dropout"])
def test_random_draws_are_the_same_on_one_worker(trained, name):
    given, settings = cases()[name]
    ray_ddp.fit(given, launcher="inline", name="one", **{"micro_batch_size": 8} | settings)
    torch.testing.assert_close(runs.weights("one"), runs.weights(trained.run(name)))


def test_a_replayed_forward_pass_has_the_first_ones_dropout(trained):
    ray_ddp.fit(recipe(model=with_dropout), launcher="inline", name="once", micro_batch_size=4)
    torch.testing.assert_close(runs.weights("once"), runs.weights(trained.run("gathered-mean")))


def test_mixup_in_forward_leaves_validation_alone(trained):
    run, (inputs, labels) = trained.run("mixup"), parts.data(None)[1].tensors
    model = ray_ddp.load_model(run, "last", cases()["mixup"][0])
    expected = F.cross_entropy(model(inputs), labels).item()
    assert runs.summary(run)["val_loss"] == pytest.approx(expected)


def test_a_large_weight_does_not_overflow_gradients_that_are_summed_in_half_precision(trained):
    expected = Plain(cases()["heavy-weights"][0]).fit().model.state_dict()
    weights = runs.weights(trained.run("heavy-weights"))
    torch.testing.assert_close(weights, expected, rtol=0, atol=2e-3)


def test_a_loaded_model_has_the_attribute_that_a_callback_changed(trained):
    given, inputs = exact()["attribute"][0], parts.data(None)[1].tensors[0]
    model = ray_ddp.load_model(trained.run("attribute"), "last", given)
    torch.testing.assert_close(model(inputs), Plain(given).fit().model(inputs))


def test_a_model_with_a_late_buffer_loads(trained):
    model = ray_ddp.load_model(trained.run("odd-buffers"), recipe=exact()["odd-buffers"][0])
    assert model.mask.tolist() == [0, -torch.inf]


def test_a_file_that_is_opened_on_first_use_reaches_loader_processes():
    class Rows(Dataset):  # pickled by value, so the loader need not import this file
        file = None

        def __len__(self):
            return 51

        def __getitem__(self, index):
            self.file = self.file or h5py.File("rows.h5")
            return self.file["x"][index], self.file["y"][index]

    with h5py.File("rows.h5", "w") as file:
        file["x"], file["y"] = parts.data(None)[0].tensors
    given = recipe(data=lambda path: (Rows(), None))
    ray_ddp.fit(given, launcher="inline", name="run", loader_workers=1)
    torch.testing.assert_close(runs.weights("run"), Plain(recipe()).fit().model.state_dict())


def test_a_term_whose_factor_starts_at_0_is_still_the_whole_batchs():
    def warmed_up():
        factor = [0.0]

        class WarmsUp(ray_ddp.Callback):
            def before_step(self, run):
                factor[0] = run.step / 100

        def loss(outputs, labels):
            return F.cross_entropy(outputs, labels) + factor[0] * outputs.square().sum()

        return recipe(loss=loss, callbacks=[WarmsUp()])

    ray_ddp.fit(warmed_up(), launcher="inline", name="run", micro_batch_size=4)
    torch.testing.assert_close(runs.weights("run"), Plain(warmed_up()).fit().model.state_dict())


def test_a_summed_step_that_draws_noise_is_known_for_a_sum():
    def step(model, batch):
        noise = torch.randn_like(batch[0]).sum()  # it moves the loss, and not its gradient
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") + noise

    given = recipe(step=step, lr=0.005)
    ray_ddp.fit(given, launcher="inline", name="run", micro_batch_size=4)
    torch.testing.assert_close(runs.weights("run"), Plain(given).fit().model.state_dict())


def test_a_val_collate_keeps_trainings_collate_out_of_validation():
    given = recipe(collate=parts.dropping, val_collate=default_collate)
    result = ray_ddp.fit(given, launcher="inline")
    assert result.val_loss == pytest.approx(Plain(given).fit().scores["val_loss"])


def test_a_parameter_that_forward_unfreezes_is_trained():
    def model(info):
        built = mlp()
        built[0].requires_grad_(False)
        return built

    given = recipe(model=model, step=unfreezing_step)
    ray_ddp.fit(given, launcher="inline", name="run")
    plain = Plain(given).fit().model
    assert plain[0].weight.requires_grad
    torch.testing.assert_close(runs.weights("run"), plain.state_dict())
