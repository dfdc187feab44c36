"""Five examples in float64, on two workers and across a resume, each against a plain loop."""

import dataclasses
import importlib

import pytest
import torch
from torch.utils.data import Subset

from tests import runs
from tests.engine.groups import train_on_two_workers
from tests.engine.plain import Plain, batches

pytestmark = pytest.mark.slow


def example(name, **changes):
    recipe = importlib.import_module(f"examples.{name}").recipe
    return dataclasses.replace(recipe, **changes)


def fixed_noise(real):
    return real.flatten(1)[:, 18:34, None, None].mul(1000).sin()


def gan_with_fixed_noise():
    """A plain loop cannot draw the run's noise, so here that is a function of the images."""
    module = importlib.import_module("examples.dcgan")

    def fixed(phase):
        def step(gan, real):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(module, "noise_for", fixed_noise)
                return phase(gan, real)

        return step

    return example("dcgan", steps=6, step={n: fixed(f) for n, f in module.recipe.step.items()})


def cases():
    torch.set_default_dtype(torch.float64)
    scenes, gpt = example("detector").data, example("char_gpt")
    return {
        "fine_tune": (example("fine_tune", epochs=2), {}),
        "dcgan": (example("dcgan", steps=6), {}),
        "fixed_dcgan": (gan_with_fixed_noise(), {}),
        "contrastive": (example("contrastive", epochs=1), {"micro_batch_size": 24}),
        "detector": (
            example(
                "detector",
                data=lambda path: [
                    Subset(s, range(n)) for s, n in zip(scenes(path), (12, 5), strict=True)
                ],
                batch_size=4,
                epochs=6,
                schedule="constant",
            ),
            {},
        ),
        "char_gpt": (
            example("char_gpt", model=lambda info: gpt.model(info, 16), steps=4, eval_every=4),
            {},
        ),
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_on_two_workers(tmp_path_factory.mktemp("examples"), cases)


@pytest.fixture
def recipes():
    yield {name: recipe for name, (recipe, _) in cases().items()}
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("name", "score"),
    [
        ("fine_tune", "val_f1"),
        ("contrastive", "val_recall_at_10"),
        ("detector", "val_map"),
        ("char_gpt", "val_loss"),
    ],
)
def test_an_example_gives_the_plain_loops_weights_and_score(trained, recipes, name, score):
    plain = Plain(recipes[name]).fit()
    trained.assert_gives(name, plain.model)
    assert runs.summary(trained.run(name))[score] == pytest.approx(plain.scores[score])
    assert plain.scores[score] > 0
    assert "Warning" not in trained.output(name)


def test_the_gan_gives_the_plain_loops_weights(trained, recipes):
    recipe = recipes["fixed_dcgan"]
    torch.manual_seed(0)
    gan = recipe.model(None)
    optimizers = recipe.optimizer(None, recipe.lr, gan)
    for _, real in zip(range(6), batches(recipe, recipe.data(None)[0]), strict=False):
        for name, loss in recipe.step.items():
            optimizers[name].zero_grad()
            loss(gan, real).backward()
            optimizers[name].step()
    weights, expected = runs.weights(trained.run("fixed_dcgan")), dict(gan.named_parameters())
    torch.testing.assert_close({name: weights[name] for name in expected}, expected)


def test_the_samples_reach_tensorboard(trained):
    assert [each.step for each in runs.events(trained.run("dcgan")).Images("samples")] == [6]
    (text,) = runs.events(trained.run("char_gpt")).Tensors("sample")
    assert b"The " in text.tensor_proto.string_val[0]
