"""What a user's type checker and editor see."""

import inspect
import re
import subprocess
import sys

import pytest

import ray_ddp
from ray_ddp.config import SETTINGS
from tests.processes import ROOT

PROGRAM = """
import torch
from torch.utils.data import TensorDataset

import ray_ddp

points = TensorDataset(torch.zeros(4, 2), torch.zeros(4))
recipe = ray_ddp.Recipe(lambda path: (points, None), lambda info: torch.nn.Linear(2, 1))
result = ray_ddp.fit(recipe, num_workers=(1, 4), lr=0.1, launcher="inline", my_option=3)
steps: int = result.steps
model: torch.nn.Module = ray_ddp.load_model(result)
ray_ddp.Recipe(lambda path: (points, None), lambda info: "net")  # wrong
ray_ddp.Recipe(recipe.data, recipe.model, epochs="ten")  # wrong
ray_ddp.fit(recipe, epochs=2.5)  # wrong
ray_ddp.fit(recipe, precision="fp8")  # wrong
print(result.val_accuracy + 1)  # wrong
print(result.accuracy)  # wrong
ray_ddp.fitt(recipe)  # wrong
"""


@pytest.mark.slow
def test_mypy_finds_the_mistakes_and_nothing_else(tmp_path):
    """With the cache of `make lint`, which serves only if the whole package is named."""
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "ray_ddp", program]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    found = {int(line) for line in re.findall(r"/program\.py:(\d+): error", done.stdout, re.M)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, done.stdout


def test_fit_names_every_setting_and_every_public_name_loads():
    assert inspect.signature(ray_ddp.fit).parameters.keys() == {
        *SETTINGS,
        "config",
        "option",
        "settings",
        "report_to_tune",
    }
    assert [getattr(ray_ddp, name).__name__ for name in ray_ddp.__all__] == ray_ddp.__all__
