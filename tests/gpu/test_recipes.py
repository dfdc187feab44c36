"""Every field of a recipe and every example, on two GPUs and across a resume, as on the CPU."""

import collections
import dataclasses
import functools
import os
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate

import ray_ddp
from ray_ddp import ArrayDataset, Callback, Compose, Normalize, RandomCrop, RandomHorizontalFlip
from ray_ddp.recipe import OPTIONAL_SETTINGS
from tests import runs
from tests import test_example_recipes as examples
from tests.engine import odd_recipes, parts, test_combinations
from tests.engine.groups import resume_on_two_workers
from tests.engine.parts import recipe
from tests.engine.plain import Plain
from tests.gpu import machine
from tests.processes import ROOT

pytestmark = [pytest.mark.gpu, machine.stand_in_only]

SCALES = torch.tensor([1.0, 2.0, 0.5], dtype=torch.float64)
ON_CPU = torch.tensor([3.0, 1.0, 2.0], dtype=torch.float64)
CRITERION = nn.CrossEntropyLoss(torch.tensor([1, 4, 0.5], dtype=torch.float64))


@dataclasses.dataclass(frozen=True)
class Frozen:
    inputs: torch.Tensor


class Slotted:
    __slots__ = ("inputs", "parent")


class Graph:
    """Moves itself in place, as graph libraries' batches do."""

    def __init__(self, inputs):
        self._store = {"x": inputs}

    def to(self, device):
        self._store = {name: value.to(device) for name, value in self._store.items()}


class Encoding(collections.UserDict):
    def __getattr__(self, name):
        if name in self.__dict__.get("data", ()):
            return self.data[name]
        raise AttributeError(name)


def of_every_kind(samples):
    inputs, labels = default_collate(samples)
    slotted = Slotted()
    slotted.inputs, slotted.parent = inputs, slotted
    queue, packed = collections.deque([inputs]), pack_sequence(list(inputs[:, None]))
    kinds = Frozen(inputs), slotted, Graph(inputs), Encoding(x=inputs), queue, packed
    kinds += (Attributes(x=inputs),)
    return types.SimpleNamespace(kinds=kinds, labels=labels, text="as it is")


def from_every_kind(model, batch):
    frozen, slotted, graph, encoding, queue, packed, named = batch.kinds
    assert packed.batch_sizes.is_cpu and batch.text == "as it is"
    each = frozen.inputs, slotted.inputs, graph._store["x"], encoding.x, queue[0], packed.data
    return model(torch.stack([*each, named.x]).mean(0)), batch.labels


class Distance(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centres", torch.eye(3, dtype=torch.float64))

    def forward(self, outputs, labels):
        return (outputs - self.centres[labels]).norm(dim=1).mean()


class Masked(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs * self.mask)


def masked(_info):
    model = Masked(*parts.mlp())
    model.mask = torch.tensor([1, 0, 1, 1, 0.5], dtype=torch.float64)  # no buffer
    return model


def sometimes_nothing(model, batch):
    """Each batch of one sample counts or not, which the plain loop below does by a mask."""
    return model(batch[0]).square().mean() if batch[1].item() else None


@functools.cache
def teacher():
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(7)
        return nn.Sequential(nn.BatchNorm1d(5), parts.mlp()).double().eval()


def adversarial(model, batch):
    with torch.enable_grad():
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs)
    shift = torch.zeros(len(inputs), 5, dtype=torch.float64)
    shift[:, :2] = 0.1 * slope[:, :2]
    shift += 0.01 * slope
    return F.cross_entropy(model(batch[0] + shift), batch[1], SCALES)


def reweighted():
    array = np.ones((2, 3))
    weights = torch.from_numpy(array)[1]

    class Reweighs(Callback):
        def before_step(self, run):
            array[1, 0] = 1 + run.step

    return recipe(loss=lambda o, y: F.cross_entropy(o, y, weights), callbacks=[Reweighs()])


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


def with_tensors():
    return {
        "any-batch": recipe(collate=of_every_kind, forward=from_every_kind),
        "partial": recipe(loss=functools.partial(F.cross_entropy, weight=SCALES.clone())),
        "derived": recipe(loss=lambda o, y: F.cross_entropy(o * (1 + SCALES[None]), y)),
        "loss-in-a-step": recipe(step=lambda model, batch: CRITERION(model(batch[0]), batch[1])),
        "metric-module": recipe(metrics={"distance": Distance()}),
        "meant-for-the-cpu": recipe(metrics={"cost": lambda o, y: ON_CPU[y.cpu()].numpy().mean()}),
        "attribute": recipe(model=masked),
        "teacher": recipe(step=lambda m, b: F.mse_loss(m(b[0]), teacher()(b[0]).detach())),
        "made-in-the-pass": recipe(step=adversarial),
        "numpy": recipe(metrics={"top": lambda o, y: np.max(np.asarray(o), 1).mean()}),
        "shared-with-numpy": reweighted(),
    }


def exact():
    found = {name: (each, {}) for name, each in with_tensors().items()}
    found |= {f"odd-{name}": case for name, case in odd_recipes.exact().items()}
    for number in range(len(test_combinations.LOSSES)):  # each has another loss
        case = test_combinations.draw(number)
        settings = {"micro_batch_size": case["micro"], "clip_grad_norm": case["clip"]}
        found[f"drawn-{number}"] = test_combinations.recipe_of(case), settings
    found["other-fields"] = (
        recipe(
            schedule=lambda step, total: 1.0,
            val_collate=default_collate,
            whole_batch_loss=True,
            length=lambda sample: 1 + 2000 * int(sample[1]),
            model=lambda info, width=4: nn.Sequential(
                nn.Linear(5, width), nn.Linear(width, 3)
            ).double(),
            options={"width": 4},
            read_file=torch.load,
            channels_last=True,
        ),
        {},
    )
    return found


def augmented(dtype):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (40, 2, 6, 6), dtype)
    masks = (pixels[:, 0] > pixels[:, 1]).astype(np.uint8)
    top = 1 if dtype == np.uint8 else np.iinfo(dtype).max
    normalize = Compose([Normalize([top / 2], [top]), torch.Tensor.double])
    augment = Compose([RandomCrop(6, 1), RandomHorizontalFlip(), normalize])
    return ArrayDataset(pixels, masks, augment), ArrayDataset(pixels[:9], masks[:9], normalize)


class Relabels(Callback):
    def before_step(self, run):
        self.labels[:] = (np.arange(len(self.labels)) + run.step) % 3


def by_position(model, batch):
    assert type(batch) is tuple
    return model(batch[0] + batch[2] / 5), batch[1]


def as_on_the_cpu():
    """No plain loop draws as these do, so the engine on the CPU is the reference."""

    def pixelwise(dtype, **settings):
        convolution = lambda info: nn.Conv2d(2, 2, 3, padding=1).double()  # noqa: E731
        return recipe(data=lambda path: augmented(dtype), model=convolution), settings

    inputs, labels = (each.numpy() for each in parts.data(None)[0].tensors)

    def mapped(_path):
        np.save(name := f"inputs-{os.getpid()}.npy", inputs)
        dataset = ArrayDataset(np.load(name, mmap_mode="r"), labels)
        live.callbacks[0].labels = dataset.targets
        return dataset, None

    def centred(batch):
        return torch.from_numpy(np.tanh((batch - SCALES[[0, 1, 2, 0, 1]]).numpy()))

    def in_memory(_path):
        dataset = ArrayDataset(inputs, labels)
        live.callbacks[0].labels = dataset.targets
        return dataset, None

    def with_positions(samples):  # pickled by value, so loader processes need not import this file
        return *default_collate(samples), torch.arange(5).expand(len(samples), 5)

    live = recipe(data=in_memory, callbacks=[Relabels()])
    return {
        "resident": pixelwise(np.uint8),
        "uint16": pixelwise(np.uint16),
        "prefetched": pixelwise(np.uint32, gpu_data_fraction=0, loader_workers=2),
        "relabelled": (live, {}),
        "relabelled-beside-a-file": (dataclasses.replace(live, data=mapped), {}),
        "own-transform": (
            recipe(data=lambda path: [ArrayDataset(inputs, labels, centred)] * 2),
            {},
        ),
        "dropout": (
            recipe(model=odd_recipes.with_dropout, loss=parts.dice),
            {"micro_batch_size": 4},
        ),
        "sometimes-nothing": (
            recipe(step=sometimes_nothing, batch_size=3, epochs=1),
            {"micro_batch_size": 1},
        ),
        "reproducible": (recipe(reproducible=True), {}),
        "generated": (
            recipe(
                generate=lambda model, batch: model(batch[0]).argmax(1),
                score=lambda answers, labels: {"apart": np.abs(np.subtract(answers, labels)).sum()},
                generate_samples=11,
                clip_grad_norm=0.5,
            ),
            {},
        ),
        "expanded": (
            recipe(collate=with_positions, forward=by_position, epochs=1),
            {"loader_workers": 1},
        ),
    }


def on_gpus(cases):
    machine.plug_in()
    return {name: (each, more | {"use_gpu": True}) for name, (each, more) in cases().items()}


def all_cases():
    return exact() | as_on_the_cpu()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return resume_on_two_workers(
        tmp_path_factory.mktemp("gpu"), functools.partial(on_gpus, all_cases)
    )


def test_the_cases_use_every_field_of_a_recipe():
    default = ray_ddp.Recipe(data=None.__eq__, model=None.__eq__)
    recipes = [each for each, _ in all_cases().values()]
    names = {field.name for field in dataclasses.fields(default)}
    used = {n for n in names if any(getattr(each, n) != getattr(default, n) for each in recipes)}
    settings = {"seed", "warmup_steps", "defaults", *OPTIONAL_SETTINGS}
    assert names - used <= {"scheduler_interval", *settings}  # which touch no tensor themselves


@pytest.mark.parametrize("name", exact())
def test_it_gives_the_plain_loops_run(trained, name):
    case, settings = exact()[name]
    plain, run = Plain(case, settings.get("clip_grad_norm")).fit(), trained.resumed(name)
    last = ray_ddp.load_model(run, "last", exact()[name][0])
    torch.testing.assert_close(last.state_dict(), plain.model.state_dict(), rtol=1e-6, atol=1e-7)
    assert {score: runs.summary(run)[score] for score in plain.scores} == pytest.approx(
        plain.scores
    )
    assert "standin:1" in trained.output(name)


@pytest.mark.parametrize("name", as_on_the_cpu())
def test_it_gives_the_cpus_run(trained, name):
    case, settings = as_on_the_cpu()[name]
    settings = {"micro_batch_size": None if name == "reproducible" else 8} | settings
    result = ray_ddp.fit(case, launcher="inline", **settings)
    torch.testing.assert_close(runs.weights(trained.resumed(name)), runs.weights(result.path))
    found, expected = runs.summary(trained.resumed(name)), runs.summary(result.path)
    for score in ("val_loss", *(["val_apart"] if case.generate else [])):
        assert found[score] == pytest.approx(expected[score])


def example_cases():
    sys.path.append(str(ROOT / "examples/port"))
    found = examples.cases()
    del found["fixed_dcgan"]
    gan, settings = found["dcgan"]  # whose noise goes by the cut
    found["dcgan"] = gan, settings | {"micro_batch_size": gan.batch_size // 2}
    found["char_lm"] = examples.example("char_lm", steps=4), {"width": 16, "context": 8}
    return found | {"port": (examples.example("port.recipe", steps=4), {})}


@pytest.fixture(scope="module")
def trained_examples(tmp_path_factory):
    cases = functools.partial(on_gpus, example_cases)
    return resume_on_two_workers(tmp_path_factory.mktemp("examples"), cases)


@pytest.fixture
def example_recipes(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield example_cases()
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "name", ["fine_tune", "contrastive", "detector", "char_gpt", "dcgan", "char_lm", "port"]
)
def test_an_example_gives_the_cpus_run(trained_examples, example_recipes, name):
    case, settings = example_recipes[name]
    settings = {"micro_batch_size": case.batch_size // 2} | settings
    result, run = ray_ddp.fit(case, launcher="inline", **settings), trained_examples.resumed(name)
    torch.testing.assert_close(runs.weights(run), runs.weights(result.path))
    assert runs.figures(run)[-1]["train_loss"] > 0
    assert "Warning" not in trained_examples.output(name)
