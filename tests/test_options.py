"""A recipe's options never take a setting's flag, and `--option` sets one of any name."""

import dataclasses
from pathlib import Path

import pytest

from ray_ddp import InputError, bench
from ray_ddp.cli.flags import Parser
from ray_ddp.config import Config
from ray_ddp.recipes import digits
from ray_ddp.startup.settings import resolve_config
from ray_ddp.utils.redaction import redacted_command

RECIPE = dataclasses.replace(digits.recipe, options={"steps": 5, "lr": 0.5, "n_heads": 2})


def resolved(command, recipe=RECIPE):
    parser = Parser("train", None)
    parser.add_settings()
    settings = parser.parse_settings(f"--launcher inline --name a {command}".split())
    return resolve_config(Config.from_settings(settings), recipe)


def test_a_setting_and_an_option_of_one_name_are_set_apart():
    config = resolved("--steps 9 --option lr=2 --option=n-heads=4")
    assert (config.steps, config.lr) == (9, RECIPE.lr)
    assert config.options == {"steps": 5, "lr": 2.0, "n_heads": 4}


def test_flags_win_over_a_files_options_one_by_one():
    Path("run.yaml").write_text("steps: 3\noption:\n  steps: 6\n  lr: 1e-3\n  n_heads: 8\n")
    config = resolved("--config run.yaml --option steps=7 --n-heads 1")
    assert (config.steps, config.options) == (3, {"steps": 7, "lr": 1e-3, "n_heads": 1})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--option steps", "must be NAME=VALUE"),
        ("--option steps=many", "--option steps must be"),
        ("--option seed=1", "no option 'seed'. The setting is --seed"),
        ("--option n_head=1", "Did you mean --n-heads"),
    ],
)
def test_a_mistake_is_named(command, message):
    with pytest.raises(InputError, match=message):
        resolved(command)


def test_a_secret_option_is_left_out_of_the_command_that_resumes():
    words = ["--option", "hf_token=abc", "--option=api_key=abc", "--option", "steps=3"]
    assert " ".join(redacted_command(words)) == (
        "--option hf_token=*** --option=api_key=*** --option steps=3"
    )


def test_bench_times_only_strategies_that_go_with_the_settings():
    assert bench.strategies_for({"shard": "full"}) == ["auto"]
    assert bench.strategies_for({"reproducible": True}) == ["auto"]
    assert "none" not in bench.strategies_for({"shard": "optimizer"})
    on_gpus = bench.strategies_for({"use_gpu": True})
    assert "buckets" in on_gpus and "shared-memory" not in on_gpus
