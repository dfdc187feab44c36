"""Named validation sets, generated answers, a mixture and stated settings, on two workers."""

import dataclasses
import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import IterableDataset, TensorDataset

import ray_ddp
from ray_ddp import InputError, Recipe, evaluate
from ray_ddp.config import Config
from ray_ddp.startup.settings import resolve_config
from tests import runs
from tests.engine import groups


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(points(5, 3))


def data(path, share=1):
    train = ray_ddp.mix({"a": points(20, 0), "b": points(4, 4)}, [1, share])
    return train, {"news": points(11, 1), "code": points(2, 2), "live": Streamed()}


def words(model, batch):
    return [f"class {n}" for n in model(batch[0]).argmax(1)], [f"class {n}" for n in batch[1]]


def in_order(answers, references):
    """Goes by each answer's place, so that the order shows."""
    pairs = enumerate(zip(answers, references, strict=True))
    return {"match": sum(place * int(a[-1]) + (a == b) for place, (a, b) in pairs)}


recipe = Recipe(
    data=data,
    model=lambda info: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double(),
    generate=words,
    score=in_order,
    best="min:code_loss",
    epochs=2,
    batch_size=8,
    lr=0.5,
    clip_grad_norm=0.2,
)


def cases():
    return {"named": (recipe, {}), "sharded": (recipe, {"shard": "full"})}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return groups.train_on_two_workers(tmp_path_factory.mktemp("named"), cases)


@pytest.mark.parametrize("name", cases())
def test_each_set_has_its_own_loss_and_generated_scores(trained, name):
    run = trained.run(name)
    model, summary = ray_ddp.load_model(run, "last", recipe), runs.summary(run)
    sets = {"news": points(11, 1), "code": points(2, 2), "live": points(5, 3)}
    for key, dataset in sets.items():
        inputs, labels = dataset.tensors
        assert summary[f"val_{key}_loss"] == pytest.approx(
            cross_entropy(model(inputs), labels).item()
        )
        assert summary[f"val_{key}_match"] == in_order(*words(model, dataset.tensors))["match"]
    inputs, labels = map(torch.cat, zip(*(each.tensors for each in sets.values()), strict=True))
    assert summary["val_loss"] == pytest.approx(cross_entropy(model(inputs), labels).item())
    assert summary["val_samples"] == 18
    tags = runs.events(run).Tags()
    assert "val/code_confusion" in tags["images"] and "val/news_generated" in tags["tensors"]
    best = min(row["val_code_loss"] for row in runs.metrics(run) if "val_code_loss" in row)
    inputs, labels = sets["code"].tensors
    assert cross_entropy(
        ray_ddp.load_model(run, recipe=recipe)(inputs), labels
    ).item() == pytest.approx(best)


def test_one_worker_takes_the_same_steps_and_evaluate_scores_each_set(trained, capfd):
    fit = functools.partial(ray_ddp.fit, name="run", launcher="inline")
    fit(recipe)
    torch.testing.assert_close(runs.weights("run"), runs.weights(trained.run("named")))
    assert runs.summary("run")["status"] == "finished"
    capfd.readouterr()
    evaluate.main(["runs/run", "--weights", "last"])
    shown = capfd.readouterr().out
    assert f"11 samples: loss {runs.summary('run')['val_news_loss']:.4f}" in shown
    assert "the validation set live" in shown
    with pytest.raises(InputError, match="the recipe's mix: was"):
        fit(dataclasses.replace(recipe, data=functools.partial(data, share=2)), epochs=3)
    fewer = dataclasses.replace(recipe, data=lambda path: (data(path)[0], {"code": points(2, 2)}))
    with pytest.raises(InputError, match="validation data news: was 11 samples"):
        fit(fewer, epochs=3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data": lambda _: ({"a": points(8, 0)}, None)}, "ray_ddp.mix"),
        ({"data": lambda _: (points(8, 0), {"a b": points(8, 0)})}, "Name each"),
        ({"data": lambda _: (points(8, 0), {"code": []})}, "validation set code is empty"),
        ({"best": "max:match"}, "names none of"),
        ({"generate": lambda model, batch: "one text"}, "an item for each sample"),
    ],
)
def test_mistakes_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        ray_ddp.fit(dataclasses.replace(recipe, **fields), launcher="inline")


def test_a_recipe_states_its_settings_and_a_flag_wins():
    stated = {
        "clip_grad_norm": 0.5, "precision": "bf16", "micro_batch_size": 2, "early_stop_patience": 3,
        "reproducible": True, "warmup_steps": 0.1,
    }  # fmt: skip
    own = dataclasses.replace(
        recipe,
        **stated,
        options={"wide": False, "width": 1},
        defaults=lambda wide, batch_size: {"lr": 0.1 * batch_size, "width": 9 if wide else 2},
    )

    def resolved(**given):
        where = {"launcher": "inline", "storage_path": "runs", "name": "run"}
        return resolve_config(Config.from_settings(given | where), own)

    assert {name: getattr(resolved(), name) for name in stated} == stated
    flags = resolved(clip_grad_norm="0", reproducible=False, micro_batch_size=4, batch_size=10)
    assert (flags.clip_grad_norm, flags.reproducible, flags.micro_batch_size) == (None, False, 4)
    assert (flags.lr, resolved(lr=7).lr) == (1.0, 7)
    assert [resolved(wide=True, **more).options["width"] for more in ({}, {"width": 3})] == [9, 3]
