"""`sft` and `dpo` on GPUs, against a plain loop on the CPU."""

import pytest

from tests.gpu import machine

pytest.importorskip("peft")

from tests.language import tiny
from tests.language.test_recipes import RECIPES, fit, losses

pytestmark = pytest.mark.gpu


def train():
    for recipe in RECIPES:
        fit(recipe, recipe, use_gpu=True, lora_rank=2, precision="fp32")
    fit("sft", "mixed", use_gpu=True, lora_rank=2, dtype="bfloat16", activation_checkpointing=True)


def test_the_losses_are_a_plain_loops():
    tiny.save_model()
    for recipe, (_, make) in RECIPES.items():
        tiny.save_data(recipe, make)
    shown = machine.run_ranks(2, train)
    assert "stay padded" not in shown and "whole batch" not in shown
    for recipe, (loss, make) in RECIPES.items():
        assert losses(recipe) == pytest.approx(tiny.plain("base", loss, make, 2), rel=1e-3)
    assert losses("mixed") == pytest.approx(losses("sft"), rel=0.05)
