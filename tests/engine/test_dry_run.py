"""What is refused or said before step 1, and that finding out changes nothing."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import Subset, TensorDataset, random_split
from torchmetrics.classification import MulticlassF1Score

import ray_ddp
from tests import runs
from tests.engine import parts
from tests.engine.parts import mlp, recipe
from tests.engine.plain import Plain


def fit(micro=None, **fields):
    return ray_ddp.fit(recipe(**fields), launcher="inline", name="run", micro_batch_size=micro)


def named(dataset, classes):
    dataset.classes = list(classes)
    return dataset


def with_val(change):
    return lambda path: (parts.data(None)[0], change(*parts.data(None)[1].tensors))


def regression(path):
    return [TensorDataset(s.tensors[0], s.tensors[0][:, :1]) for s in parts.data(None)]


class Unsavable(ray_ddp.Callback):
    def state_dict(self):
        return {"layer": nn.ReLU()}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"best": "max:f2", "metrics": {"f1": MulticlassF1Score(3)}}, "names none of.*f1"),
        ({"best": "max:acuracy"}, "Did you mean max:accuracy"),
        ({"metrics": {"f1": MulticlassF1Score(5)}}, "trial of validation"),
        ({"score": lambda outputs, labels: 0.5}, "must return {name: number}"),
        ({"data": with_val(lambda x, y: TensorDataset(x, x, y))}, "val_collate"),
        ({"data": regression, "model": lambda info: nn.Linear(5, 1).double()}, "MSELoss"),
        ({"forward": lambda model, batch: model(batch[0])}, r"must return \(outputs, targets\)"),
        ({"scheduler": lambda optimizer, total: ReduceLROnPlateau(optimizer)}, "mode='max'"),
        ({"scheduler": StepLR, "warmup_steps": 2}, "SequentialLR"),
        ({"optimizer": lambda p, lr: (parts.sgd(p, lr), None)}, "scheduler=lambda"),
        ({"step": {"a": parts.weighted_step}}, "an optimizer under each of those names"),
        ({"optimizer": lambda p, lr: parts.sgd(mlp().parameters(), lr)}, "none of the model's"),
        ({"scheduler": lambda optimizer, total: OneCycleLR(optimizer, 1, 2)}, "2 of the run's 8"),
        ({"forward": lambda m, b: ({"logits": m(b[0])}, b[1])}, r"model\(\*\*batch\).loss"),
        ({"loss": nn.CrossEntropyLoss}, "an instance"),
        ({"sample_weights": lambda train: [1, 2]}, "each of the 51 samples"),
        ({"callbacks": [Unsavable()]}, "Unsavable holds a torch.nn"),
        (
            {"data": lambda path: list(map(named, parts.data(None), ("abc", "bc")))},
            "label 0 is 'b' in the validation set, and 'a' to the model",
        ),
    ],
)
def test_a_mistake_is_refused_before_the_first_step(fields, message):
    steps = []

    class Counts(ray_ddp.Callback):
        def after_step(self, run):
            steps.append(run.step)

    with pytest.raises(ray_ddp.InputError, match=message):
        fit(**{"callbacks": [Counts()]} | fields)
    assert steps == []


def macro_recall(outputs, labels):
    right = (outputs.argmax(1) == labels).double()
    return torch.stack([right[labels == each].mean() for each in labels.unique()]).mean()


class Remembers(nn.Sequential):
    last = 0

    def forward(self, inputs):
        outputs = super().forward(inputs) + self.last
        self.last = outputs.detach().mean(0)
        return outputs


def attacked(model, batch):
    model.zero_grad()
    return model(batch[0]), batch[1]


def with_positions(model, batch):
    return model(batch[0]), torch.arange(len(batch[0])) // 2


def by_position(outputs, positions):
    return (outputs - outputs[positions].mean(0)).square().mean()


def says_no(info):
    model = mlp()
    nn.init.constant_(model[2].bias, -3)
    return model


def precision(outputs, labels):
    return ((outputs[:, 0] > 0) & (labels == 0)).sum() / (outputs[:, 0] > 0).sum().clamp(min=1)


def without_validation(path):
    return parts.data(None)[0], None


class Afresh(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + np.random.default_rng().random(), label


@pytest.mark.parametrize(
    "fields",
    [
        lambda: {"step": lambda model, batch: parts.dice(model(batch[0]), batch[1])},
        lambda: {"metrics": {"recall": macro_recall}},
        lambda: {"metrics": {"precision": precision}, "model": says_no},
        lambda: {"model": lambda info: Remembers(*mlp()), "data": without_validation},
        lambda: {"forward": attacked},
        lambda: {"forward": with_positions, "loss": by_position, "data": without_validation},
    ],
)
def test_what_is_no_mean_over_micro_batches_is_the_plain_loops(fields):
    summary, plain = fit(micro=4, **fields()).summary, Plain(recipe(**fields())).fit()
    torch.testing.assert_close(runs.weights("run"), plain.model.state_dict())
    for name, metric in fields().get("metrics", {}).items():
        inputs, labels = parts.data(None)[1].tensors
        assert summary[f"val_{name}"] == pytest.approx(metric(plain.model(inputs), labels).item())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data": lambda path: (Afresh(*parts.data(None)[0].tensors), None)}, "makes afresh"),
        ({"loss": lambda o, y: -parts.dice(o, y)}, "the outputs are no class scores"),
        (
            {"model": lambda info: mlp(nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8)))},
            "BatchNorm",
        ),
        ({"batch_size": 25}, "last sample joins"),
    ],
)
def test_what_may_surprise_is_said(fields, message, capsys):
    fit(micro=4, **fields)
    assert "".join(capsys.readouterr()).count(message) == 1


def test_a_set_that_never_repeats_still_resumes():
    given = recipe(data=lambda path: (Afresh(*parts.data(None)[0].tensors), None))
    results = [ray_ddp.fit(given, launcher="inline", name="run", epochs=n) for n in (1, 2)]
    assert [result.steps for result in results] == [4, 8]


def test_it_leaves_no_trace_in_a_loss_or_a_model_that_count_their_calls():
    class Counting(nn.Sequential):
        calls = 0

        def forward(self, inputs):
            self.calls += self.training
            return super().forward(inputs) * (1 + self.calls / 10)

    def fields():
        seen = []

        def loss(outputs, labels):
            seen.append(None)
            return F.cross_entropy(outputs, labels) * len(seen) ** 0.1

        data = lambda path: (parts.data(None)[0], None)  # noqa: E731
        model = lambda info: Counting(*mlp())  # noqa: E731
        return {"data": data, "model": model, "loss": loss, "whole_batch_loss": False}

    fit(**fields())
    expected = Plain(recipe(**fields())).fit().model.state_dict()
    torch.testing.assert_close(runs.weights("run"), expected)


def test_classes_are_found_through_subsets_and_concatenations():
    def data(path):
        train, val = (named(each, "abc") for each in parts.data(None))
        return random_split(Subset(train, range(40)) + val, [0.8, 0.2])

    assert ray_ddp.load_run(fit(data=data)).info.classes == ("a", "b", "c")


def test_an_option_neither_replaces_an_argument_nor_reaches_torchs_loss():
    options = {"model": "small", "weight": 3, "reduction": "sum", "steps": 1}
    for name, fields in {
        "step": parts.LOSSES["step without"](),
        "loss": {"loss": F.cross_entropy},
    }.items():
        ray_ddp.fit(
            recipe(options=options, **fields), launcher="inline", name=name, option={"steps": 2}
        )
        expected = Plain(recipe(**fields)).fit().model.state_dict()
        torch.testing.assert_close(runs.weights(name), expected)


def test_a_class_serves_as_the_model_function():
    class Net(nn.Sequential):
        def __init__(self, info):
            super().__init__(*mlp())

    assert fit(model=Net).val_loss == pytest.approx(Plain(recipe()).fit().scores["val_loss"])
