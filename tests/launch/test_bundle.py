import io
import shutil
import zipfile
from pathlib import Path

import torch

import ray_ddp
from tests import runs
from tests.processes import train

RECIPE = """
import ray_ddp

def model(info):
    from parts.network import build
    return build()

normalize = ray_ddp.Normalize([0.3], [0.4])
recipe = ray_ddp.Recipe(lambda path: ray_ddp.read_digits(normalize, normalize), model, epochs=1)
"""


def project(name, width):
    Path(name, "parts").mkdir(parents=True)
    Path(name, "train.py").write_text(RECIPE)
    Path(name, "unrelated.py").write_text("PASSWORD = 1")
    Path(name, "parts/__init__.py").touch()
    Path(name, "parts/network.py").write_text(
        "from torch import nn\n"
        f"def build(): return nn.Sequential(nn.Flatten(), nn.Linear(64, {width}))"
    )
    return f"{name}/train.py"


def test_runs_open_after_their_code_is_gone_and_keep_only_what_it_imports():
    for name, width in (("one", 10), ("two", 11)):
        train("--recipe", project(name, width), "--name", name, "--launcher", "inline").wait()
        shutil.rmtree(name)
    for name in ("one", "two"):
        model = ray_ddp.load_model(f"runs/{name}")
        torch.testing.assert_close(model.state_dict(), runs.weights(name))
    stored = zipfile.ZipFile(io.BytesIO(Path("runs/one/recipe.zip").read_bytes())).namelist()
    assert stored == [
        "code/parts/__init__.py",
        "code/parts/network.py",
        "code/train.py",
        "index.json",
    ]
