"""Grouping by length, asked for or not, changes the padding and nothing else."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import ray_ddp
from ray_ddp import InputError, Recipe
from ray_ddp.data.reorder import joined_in_order
from ray_ddp.startup import found_lengths
from tests import runs
from tests.engine.groups import train_on_two_workers
from tests.engine.plain import Plain


def sentences(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = (torch.rand(count, generator=generator) ** 4 * 200).long() + 1
    return [(torch.randint(1, 9, (n,), generator=generator), int(n) % 3) for n in lengths]


def padded(samples):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


class Bag(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 4).double(), nn.Linear(4, 3).double()
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens):
        real = (tokens > 0)[..., None]
        return self.head((self.dropout(self.words(tokens)) * real).sum(1) / real.sum(1))


class Unmasked(Bag):
    def forward(self, tokens):
        return self.head(self.words(tokens).mean(1))


class Leaking(nn.Module):
    """Padding shows only in short samples, or only faintly."""

    def __init__(self, pool):
        super().__init__()
        self.words, self.head = nn.Embedding(50, 16, 0).double(), nn.Linear(16, 3).double()
        self.pool = pool

    def forward(self, tokens):
        return self.head(self.pool(self.words(tokens), (tokens == 0)[..., None]))


def by_maximum(features, _is_padding):
    return features.amax(1)


def by_attention(features, is_padding):
    return ((features[..., :1] - 12 * is_padding).softmax(1) * features).sum(1)


class FromFiles:
    def __init__(self, count):
        self.samples = sentences(count, 0)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        Path(__file__).read_bytes()
        return self.samples[index]


def by_token(model, batch):
    tokens = batch[0]
    return model.head(model.words(tokens)).flatten(0, 1), (tokens % 3).where(
        tokens > 0, -100
    ).flatten()


def of_neighbours(outputs, targets):
    return cross_entropy(outputs - outputs.roll(1, 0) / 2, targets)


def by_place(outputs, targets):
    return {"placed": (outputs[:, 0] + targets) @ torch.arange(len(targets)).double()}


def without_some(samples):
    return padded([sample for sample in samples if len(sample[0]) not in (2, 3)])


base = Recipe(
    data=lambda path: (sentences(70, 0), sentences(32, 1)),
    model=lambda info: Bag(),
    collate=padded,
    length=lambda sample: len(sample[0]),
    epochs=2,
    batch_size=32,
    lr=0.3,
)
unasked = dataclasses.replace(base, length=None)
EXACT = {
    "classes": base,
    "unasked": unasked,
    "unasked-ordered": dataclasses.replace(unasked, loss=of_neighbours),
    "unasked-dropped": dataclasses.replace(unasked, collate=without_some),
    "unasked-unmasked": dataclasses.replace(unasked, model=lambda info: Unmasked()),
    "from-files": dataclasses.replace(unasked, data=lambda path: (FromFiles(70), sentences(32, 1))),
    "tokens": dataclasses.replace(base, forward=by_token),
    "ordered-loss": dataclasses.replace(base, loss=of_neighbours),
    "ordered-score": dataclasses.replace(base, score=by_place, batch_size=20),
    "flat-score": dataclasses.replace(
        base, forward=by_token, score=lambda _, targets: {"first": targets[0]}
    ),
    "dropped": dataclasses.replace(base, collate=without_some, loss=of_neighbours, score=by_place),
    "drawn": dataclasses.replace(base, sample_weights=lambda train: torch.arange(len(train))),
}
dropping = dataclasses.replace(base, model=lambda info: Bag(0.3))


def cases():
    found_lengths.WEIGHTS_A_CALL = 0  # as for a model of real size
    found = {name: (recipe, {}) for name, recipe in EXACT.items()}
    return found | {
        "dropout": (dropping, {"micro_batch_size": 16}),
        "bits": (dropping, {"reproducible": True}),
        "unasked-bits": (dataclasses.replace(dropping, length=None), {"reproducible": True}),
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_on_two_workers(tmp_path_factory.mktemp("length"), cases)


@pytest.mark.parametrize("name", EXACT)
def test_steps_and_scores_are_a_plain_loops(trained, name):
    plain = Plain(EXACT[name]).fit()
    trained.assert_gives(name, plain.model)
    summary = runs.summary(trained.run(name))
    assert {key: summary[key] for key in plain.scores} == pytest.approx(plain.scores, rel=1e-7)


def test_dropout_does_not_depend_on_the_workers(trained, monkeypatch):
    monkeypatch.setattr(found_lengths, "WEIGHTS_A_CALL", 0)
    ray_ddp.fit(dropping, launcher="inline", micro_batch_size=16, name="dropout")
    torch.testing.assert_close(runs.weights("dropout"), runs.weights(trained.run("dropout")))
    ray_ddp.fit(dropping, launcher="inline", reproducible=True, name="bits")
    runs.assert_same_bits("bits", trained.run("bits"))
    without = dataclasses.replace(dropping, length=None)
    ray_ddp.fit(without, launcher="inline", reproducible=True, name="unasked-bits")
    runs.assert_same_bits("unasked-bits", trained.run("unasked-bits"))


@pytest.mark.parametrize(
    ("pool", "inexact"), [(by_maximum, False), (by_attention, False), (by_maximum, True)]
)
def test_a_model_that_sees_some_padding_is_not_grouped(pool, inexact, monkeypatch):
    monkeypatch.setattr(found_lengths, "WEIGHTS_A_CALL", 0)
    draw = np.random.default_rng(0)
    lengths = np.where(draw.random(96) < 0.3, 200, 3) + draw.integers(4, size=96)
    samples = [(torch.from_numpy(draw.integers(1, 50, n)), int(n) % 3) for n in lengths]
    recipe = dataclasses.replace(
        unasked, data=lambda path: (samples, None), model=lambda info: Leaking(pool)
    )
    weights = runs.weights(ray_ddp.fit(recipe, launcher="inline", allow_inexact=inexact).path)
    torch.testing.assert_close(weights, Plain(recipe).fit().model.state_dict(), rtol=0, atol=1e-12)


def test_outputs_of_unequal_lengths_come_back_in_order_without_a_layout():
    parts = [(torch.full((2, 9), 1.0), None), (torch.full((1, 4), 2.0), None)]
    outputs, _ = joined_in_order(parts, [2, 1], [np.array([2, 0]), np.array([1])], {}, ragged=True)
    assert [each.tolist() for each in outputs] == [[1] * 9, [2] * 4, [1] * 9]


def test_only_a_run_whose_samples_are_costly_to_measure_is_told_of_its_padding(trained):
    assert "of each micro-batch is padding" in trained.output("from-files")
    assert "is padding" not in trained.output("classes") + trained.output("unasked")


def test_the_probe_counts_the_padding_that_samples_bring_along():
    samples = [{"attention_mask": torch.tensor([1, 0, 0, 0])}]
    found = found_lengths.probe_padding(samples, torch.utils.data.default_collate, 8)
    assert (found.share, found.masked) == (0, 0.75)


def test_training_and_validation_pad_less(monkeypatch):
    def tokens(recipe, name):
        class Counter(ray_ddp.Callback):
            def on_start(self, run):
                run.model.register_forward_pre_hook(count)

        def count(model, inputs):  # in a file, since a variable would be state that a pass changes
            if not is_in_torch_dispatch_mode():  # as in the check
                with open(f"{name}-{model.training}", "a") as file:
                    print(inputs[0].numel(), file=file)

        recipe = dataclasses.replace(recipe, callbacks=[Counter()])
        ray_ddp.fit(recipe, launcher="inline", micro_batch_size=8)
        return {mode: np.loadtxt(f"{name}-{mode}").sum() for mode in (True, False)}

    grouped, plain = tokens(base, "a"), tokens(EXACT["from-files"], "b")
    assert all(0 < grouped[training] < 0.6 * plain[training] for training in (True, False))
    monkeypatch.setattr(found_lengths, "WEIGHTS_A_CALL", 0)  # as for a model of real size
    assert 0 < tokens(unasked, "c")[True] < 0.6 * plain[True]


@pytest.mark.parametrize("length", [lambda s: s[0], lambda s: -1, lambda s: 1.5, lambda s: None])
def test_a_length_that_is_no_whole_number_is_refused(length):
    with pytest.raises(InputError, match="length must give a whole number"):
        ray_ddp.fit(dataclasses.replace(base, length=length), launcher="inline")
