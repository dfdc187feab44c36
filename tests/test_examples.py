import math
import shutil
import subprocess
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch

from tests import runs
from tests.processes import ROOT, Process, run_ranks, train

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


def test_the_ported_recipe_gives_the_scripts_weights(ray_address):
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([*torchrun, EXAMPLES / "port/ddp_script.py", "script.pt"], check=True)
    flags = ["--num-workers", 2, "--address", ray_address, "--name", "run"]
    train("--recipe", EXAMPLES / "port/recipe.py", *flags).wait()
    torch.testing.assert_close(runs.weights("run"), torch.load("script.pt"), rtol=0, atol=1e-5)


def test_the_language_model_learns():
    flags = ["--epochs", 1, "--width", 32, "--context", 24, "--name", "run"]
    run_ranks(2, "--recipe", EXAMPLES / "char_lm.py", *flags)
    assert runs.summary("run")["val_loss"] < 0.6 * math.log(256)


def test_from_images_to_a_deployed_model(ray_address):
    Process(EXAMPLES / "fine_tune_images.py", RAY_ADDRESS=ray_address).wait()
    assert runs.summary("shapes")["val_accuracy"] > 0.8
    Process("ray_ddp.export", "runs/shapes", "--output", "shapes.onnx").wait()
    arguments = ["runs/shapes", "shapes.onnx", "data/shapes/line/0.png"]
    assert "PyTorch: line\nONNX: line" in Process(EXAMPLES / "use_result.py", *arguments).wait()


def test_the_notebook_fits_twice():
    notebook = nbformat.read(shutil.copy(EXAMPLES / "notebook.ipynb", "."), 4)
    nbclient.execute(notebook, timeout=240)
    shown = "".join(
        out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", [])
    )
    assert "Resuming at step 46" in shown
    assert runs.summary("notebook")["val_accuracy"] > 0.9


def test_the_sweeps_trials_compare_in_tensorboard():
    assert "Best: lr 0.003" in Process(EXAMPLES / "tune_sweep.py").wait()
    trials = [path.name for path in Path("runs").iterdir()]
    assert len(trials) == 2
    assert all(runs.events(trial).PluginTagToContent("hparams") for trial in trials)
