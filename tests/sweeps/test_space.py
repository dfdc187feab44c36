"""What --search means, and the commands that a trial's values give."""

import itertools
import math
import random
import shlex
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import kstest

from ray_ddp import InputError
from ray_ddp.cli.flags import Parser
from ray_ddp.config import Config
from ray_ddp.script.spec import Script
from ray_ddp.sweep import parser_for_sweep
from ray_ddp.sweeps.plan import Plan
from ray_ddp.sweeps.record import Record
from ray_ddp.sweeps.settings import SweepSettings
from ray_ddp.sweeps.space import Space

OPTIONS = {"width": 8, "decay": 0.0, "model": "a", "flip": True, "steps": 3, "free": None}


def space(*words, options=OPTIONS):
    return Space(SweepSettings.taken_from({"search": list(words)}).search, options)


def test_lists_give_every_combination_once_with_the_right_types():
    drawn = space("lr=1e-2, 1e-3,0.01", "batch-size=32,64", "flip=yes,no").draw(None, 0)
    expected = itertools.product([0.01, 0.001], [32, 64], [True, False])
    assert sorted(tuple(each.values()) for each in drawn) == sorted(expected)
    assert list(drawn[0]) == ["lr", "batch_size", "option.flip"]


@pytest.mark.parametrize(
    ("word", "key", "values"),
    [
        ("decay=0,1", "option.decay", [0.0, 1.0]),
        ("option.steps=1,2", "option.steps", [1, 2]),
        ('model="a,b",timm:c', "option.model", ["a,b", "timm:c"]),
        ("free=1,1.5,x,007", "option.free", [1, 1.5, "x", "007"]),
        ("ema=default,0.9", "ema", [None, 0.9]),
        ("num_workers=1,2:4", "num_workers", [1, "2:4"]),
    ],
)
def test_values_have_the_type_of_what_they_set(word, key, values):
    assert repr(space(word).dimensions[key].values) == repr(values)


def test_python_gives_any_sequence():
    dimensions = Space({"lr": np.array([0.1, 0.2]), "width": range(2, 4)}, OPTIONS).dimensions
    assert [each.values for each in dimensions.values()] == [[0.1, 0.2], [2, 3]]


def test_ranges_have_their_distributions():
    drawn = space("lr=1e-5:1e-1", "decay=0:1", "width=2:4", "ema=0.001:0.9:uniform").draw(1000, 0)
    rates, decays, widths, emas = zip(*(each.values() for each in drawn), strict=True)
    assert kstest([math.log10(each) for each in rates], "uniform", (-5, 4)).pvalue > 0.01
    assert kstest(decays, "uniform").pvalue > 0.01
    assert kstest(emas, "uniform", (0.001, 0.899)).pvalue > 0.01
    assert set(map(repr, widths)) == {"2", "3", "4"}


@pytest.mark.parametrize("word", ["lr=1e-4:1", "ema=0.999:0.9999", "lr=" + ",".join("123456789")])
def test_more_trials_only_add_to_the_earlier_ones(word):
    assert space(word).draw(8, 3)[:4] == space(word).draw(4, 3)
    assert len({tuple(each.values()) for each in space(word).draw(8, 3)}) == 8


def test_a_fork_changes_only_fractional_numbers_and_stays_in_the_space():
    searched, chance = space("lr=0.1:0.2", "decay=0,0.1,0.2,0.3", "width=2:9"), random.Random(0)
    for values in searched.draw(50, 0):
        forked = searched.perturb(values, chance)
        assert 0.1 <= forked["lr"] <= 0.2
        assert abs(forked["option.decay"] - values["option.decay"]) == pytest.approx(0.1)
        assert forked["option.width"] == values["option.width"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs --search"),
        (["lr"], "takes NAME=A,B,C"),
        (["lr=0.1,", "0.2"], "without spaces"),
        (["lr=0.1,,0.2"], "no empty one"),
        (["lr=0,001"], "--lr must be a number above 0"),
        (["lr=1:0.1"], "to a higher one"),
        (["decay=0:1:log"], "lies above 0"),
        (["lr=1:2:5"], "may end in :uniform"),
        (["lr=1", "lr=2"], "twice"),
        (["batch-size=1", "batch_size=2"], "twice"),
        (["widht=1,2"], "Did you mean --width"),
        (["name=a,b"], "cannot be searched"),
        (["model=https://me:hunter2secret@host/a,b"], "has a secret"),
        ([f"{n}={','.join(map(str, range(1, 12)))}" for n in ("lr", "seed", "width")], "1,331"),
    ],
)
def test_a_bad_search_is_refused_with_its_fix(words, message):
    with pytest.raises(InputError, match=message):
        space(*words).draw(None, 0)


def test_a_file_can_hold_the_search():
    Path("s.yaml").write_text("search:\n  lr: [1e-2, 1e-3]\n  decay: 0:1\ntrials: 4\nepochs: 2\n")
    given = parser_for_sweep().parse_settings(["--config", "s.yaml"])
    settings = SweepSettings.taken_from(given)
    assert len(Space(settings.search, OPTIONS).draw(settings.trials, 0)) == 4
    assert given == {"epochs": "2"}


def command_of(given, values, trained=None):
    record = Record({})
    (command,) = Plan(given, "runs/s").commands(record, record.add(values), trained)
    return command


def test_the_command_of_a_trial_has_the_settings_of_its_run():
    given = {"data": "my data; rm", "compile": "false", "num_workers": (2, 4), "width": "3"}
    values = {"lr": 0.1, "option.width": 5, "option.steps": 2, "option.decay": -0.5}
    parser = Parser("train", "")
    parser.add_settings()
    typed = Config.from_settings(parser.parse_settings(shlex.split(command_of(given, values))[3:]))
    own = Config.from_settings(Plan(given, "runs/s").settings(values))
    assert typed.options == {"width": "5", "steps": "2", "decay": "-0.5"}
    assert vars(typed) == vars(own) | {"options": typed.options}


def test_a_script_gets_what_is_no_setting_of_its_run_as_arguments():
    values = space("lr=0.1", "seed=3", "drop_out=true", "quiet=false", options=None).draw(1, 0)[0]
    command = command_of({"script": "t.py"}, values, Script(Path("t.py"), ["--epochs", "2"]))
    assert command.endswith("--script t.py --seed 3 -- --epochs 2 --lr 0.1 --drop_out")
