"""A finished run is handed back for the same recipe and data, and for no other."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from ray_ddp import InputError
from ray_ddp.data.fingerprint import fingerprint, same_data
from ray_ddp.packaging.digests import digests_of
from tests import runs
from tests.store import small
from tests.store.small import At, fit
from tests.store.test_nothing_leaks import notebook

CELL = """
import argparse, functools
ARGS, NAMES, TABLE = argparse.Namespace(rate=0.1), {"a", "b", "c"}, torch.arange(6.0)
class Net(nn.Linear):
    GAIN = 1
    def forward(self, inputs, shift=0):
        return super().forward(inputs) * self.GAIN * ARGS.rate + TABLE[2] + len(NAMES) + shift
def scaled(factor):
    criterion = nn.CrossEntropyLoss(label_smoothing=0.0)
    return lambda outputs, labels: factor * criterion(outputs, labels) * float(os.getenv("GAIN", 1))
optimizer = functools.partial(torch.optim.SGD, momentum=0.5)
recipe = ray_ddp.Recipe(small.recipe.data, lambda _: Net(4, 3), optimizer, scaled(2))
"""
EDITS = [
    ("rate=0.1", "rate=0.2"),
    ('"c"', '"d"'),
    ("arange(6.0)", "arange(6.0).flip(0)"),
    ("GAIN = 1", "GAIN = 2"),
    ("shift=0", "shift=1"),
    ("+ TABLE", "- TABLE"),
    ("smoothing=0.0", "smoothing=0.5"),
    ("momentum=0.5", "momentum=0.9"),
    ("scaled(2)", "scaled(3)"),
]


def test_each_edit_and_captured_value_gives_other_digests(monkeypatch):
    first = digests_of(notebook(CELL))
    assert digests_of(notebook(f"# moved down\nunused = 1\n{CELL}")) == first
    assert [edit for edit in EDITS if digests_of(notebook(CELL.replace(*edit))) == first] == []
    monkeypatch.setenv("GAIN", "2")
    assert digests_of(notebook(CELL)) != first


@pytest.mark.parametrize(("name", "variable"), [("name", "RATE"), ("'EXP_' + name", "EXP_RATE")])
def test_a_variable_that_a_helper_reads_counts_and_the_clock_does_not(name, variable, monkeypatch):
    source = f"""
import time
START, setting = time.time(), lambda name: float(os.getenv({name}, 0))
recipe = ray_ddp.Recipe(small.recipe.data, lambda _: START and nn.Dropout(setting("RATE")))
"""
    first = digests_of(notebook(source))
    assert digests_of(notebook(source)) == first
    monkeypatch.setenv(variable, "0.5")
    assert digests_of(notebook(source)) != first


def test_a_token_that_is_set_only_later_is_no_edit(monkeypatch):
    source = 'recipe = ray_ddp.Recipe(small.recipe.data, lambda _: os.getenv("SLACK_TOKEN"))'
    first = digests_of(notebook(source))
    monkeypatch.setenv("SLACK_TOKEN", "4f1c9e02b7d34a58")
    assert digests_of(notebook(source)) == first


def from_a_file(_info):
    (model := torch.nn.Linear(4, 3)).load_state_dict(torch.load("start.pt"))
    return model


@pytest.mark.parametrize(
    "settings",
    [{"init_from": "start.pt"}, {"recipe": dataclasses.replace(small.recipe, model=from_a_file)}],
)
def test_a_finished_run_is_refused_for_other_weights_to_begin_from(settings):
    torch.save(torch.nn.Linear(4, 3).state_dict(), "start.pt")
    fit(max_steps=2, **settings)
    assert fit(**settings).summary == fit(**settings).summary
    torch.save(torch.nn.Linear(4, 3).state_dict(), "start.pt")
    with pytest.raises(InputError, match="other weights than it began from"):
        fit(**settings)


def test_unseeded_weights_are_no_other_start():
    def model(_info):
        torch.seed()
        return torch.nn.Linear(4, 3)

    recipe = dataclasses.replace(small.recipe, model=model)
    assert fit(recipe=recipe).summary == fit(recipe=recipe).summary


def test_a_finished_run_is_refused_for_other_values_and_left_as_it_was():
    summary = fit(recipe=notebook(CELL)).summary
    before = runs.contents("run")
    with pytest.raises(InputError, match=r"finished result of a different run.*criterion"):
        fit(recipe=notebook(CELL.replace("smoothing=0.0", "smoothing=0.5")))
    assert runs.contents("run") == before
    assert fit(recipe=notebook(CELL)).summary == summary


def test_a_file_is_compared_by_its_code_and_the_values_that_it_reads(monkeypatch):
    source = Path(small.FILE).read_text().replace("forward(inputs)", "forward(inputs) * GAIN")
    source += "\nGAIN = float(open('gain').read())"
    Path("gain").write_text("1")
    Path("mine.py").write_text(source)
    summary = fit(recipe="mine.py").summary
    Path("mine.py").write_text(f"{source}  # a comment")
    assert fit(recipe="mine.py").summary == summary
    Path("gain").write_text("2")
    with pytest.raises(InputError, match=r"different run.*GAIN"):
        fit(recipe="mine.py")


def test_what_training_does_to_a_recipe_is_no_edit(capsys):
    seen = []
    recipe = dataclasses.replace(small.recipe, callbacks=[At(2, lambda run: seen.append(1))])
    assert fit(recipe=recipe).summary == fit(recipe=recipe).summary
    assert seen == [1] and "Already finished" in capsys.readouterr().out


class Rows(Dataset):
    def __init__(self, rows, label=lambda rows, index: rows[index]):
        self.rows, self.label, self.reads = rows, label, np.zeros(len(rows), int)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.ones(4), self.label(self.rows, index)


def closing_over(labels):
    class Closed(Rows):
        def __getitem__(self, index):
            return torch.ones(4), labels[index]

    return Closed([0] * len(labels))


SETS = {
    "closure": closing_over,
    "list": lambda y: [(torch.ones(4), label) for label in torch.tensor(y)],
    "array": lambda y: Rows(np.array(y)),
    "fractions": lambda y: Rows(torch.tensor(y) / 7),
    "dicts": lambda y: Rows([{"y": "abc"[n]} for n in y], lambda rows, n: rows[n]["y"]),
    "table": lambda y: Rows(pd.DataFrame({"y": y}), lambda rows, n: rows.y[n]),
    "nested": lambda y: ConcatDataset([Subset(Rows(y), range(len(y) - 1)), Rows([1, 2])]),
}


@pytest.mark.parametrize("kind", SETS)
def test_one_other_label_among_thousands_is_other_data(kind):
    labels = [n % 3 for n in range(3000)]
    first = json.loads(json.dumps(fingerprint(SETS[kind](labels), 0)))
    assert same_data(first, fingerprint(SETS[kind](list(labels)), 0))
    labels[1234] = 2
    assert not same_data(first, fingerprint(SETS[kind](labels), 0))


def test_a_moved_folder_and_a_counter_are_the_same_data():
    one, other = (
        Rows([(f"{root}/{n}.png", n % 3) for n in range(90)], lambda rows, n: rows[n][1])
        for root in ("/old place", "/new")
    )
    other.reads[:40] += 1
    assert same_data(fingerprint(one, 0), fingerprint(other, 0))


def test_a_finished_run_is_refused_for_another_label_file():
    Path("labels").mkdir()
    for number in range(100):
        Path(f"labels/{number}").write_text(str(number % 3))

    def data(path):
        return Rows([0] * 100, lambda _, index: int((path / str(index)).read_text())), None

    recipe = dataclasses.replace(small.recipe, data=data, epochs=1, batch_size=50)
    summary = fit(recipe=recipe, data="labels").summary
    Path("labels").rename("moved")
    assert fit(recipe=recipe, data="moved").summary == summary
    Path("moved/1").write_text("0")
    with pytest.raises(InputError, match="files in --data have changed"):
        fit(recipe=recipe, data="moved")
