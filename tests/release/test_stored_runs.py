"""Runs that release 8e2e648 left unfinished open with all their state, and finish."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_flatten_with_path

import ray_ddp
from ray_ddp.checkpoint.formats import v1
from ray_ddp.checkpoint.migrations import migrate_states
from ray_ddp.engine.state import TrainState
from tests import runs
from tests.processes import ROOT, Process, run_ranks
from tests.release import cases

FIXTURES = ROOT / "tests/fixtures/format-1-stopped"
# Another processor rounds differently. A wrong seed, order or state is off by 1e-2 or more.
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=cases.CASES)
def stored(request):
    name = request.param
    shutil.copytree(FIXTURES / name, f"runs/{name}")
    cases.write_images()
    return name, torch.load(FIXTURES / f"{name}.end.pt", weights_only=True)


def last_checkpoint(name):
    """Returns the step's files and its manifest, read without the package."""
    manifest = max(Path("runs", name).glob("checkpoints/*/manifest.json"))
    files = {file.name: torch.load(file) for file in manifest.parent.glob("*.pt")}
    return files, json.loads(manifest.read_text())


def fit_and_keep_the_restored_state(name):
    restore = TrainState.restore

    def keep(state, *given):
        restore(state, *given)
        if restored := state.snapshot():
            torch.save(v1.encode(restored), "restored.pt")

    TrainState.restore = keep
    cases.fit(name)


def tensors(state):
    return {path: leaf for path, leaf in tree_flatten_with_path(state)[0] if torch.is_tensor(leaf)}


def test_it_resumes_with_all_its_state_and_finishes(stored):
    name, end = stored
    files, manifest = last_checkpoint(name)
    output = run_ranks(cases.CASES[name][1], name, target=fit_and_keep_the_restored_state)
    assert f"Resuming at step {cases.STOP_STEP} " in output
    restored, position = torch.load("restored.pt")
    assert json.loads(json.dumps(position)).items() >= manifest["position"].items()
    for file, state in files.items():
        torch.testing.assert_close(tensors(restored[file]), tensors(state), rtol=0, atol=0)

    summary = runs.summary(name)
    for key in ("status", "steps", "val_samples"):
        assert summary[key] == end["summary"][key]
    assert [row["step"] for row in runs.metrics(name)] == [row["step"] for row in end["metrics"]]
    config = json.loads(Path("runs", name, "config.json").read_text())
    assert config["format_version"] == last_checkpoint(name)[1]["format_version"] == 4


def test_it_keeps_the_options_that_took_a_settings_flag():
    shutil.copytree(FIXTURES / "future-names", "runs/run")
    fit = functools.partial(ray_ddp.fit, cases.future_names, name="run", launcher="inline")
    with pytest.raises(ray_ddp.InputError, match="--steps set the recipe's option"):
        fit(steps=7)
    for last in (7, 8):
        assert fit(max_steps=last).steps == last
    assert runs.weights("run")["0.weight"].shape == (7, 6)


def test_a_losss_own_weights_join_the_stored_optimizer():
    model, scale = torch.nn.Linear(2, 1), torch.nn.Parameter(torch.ones(()))
    before = torch.optim.Adam([{"params": [model.weight]}, {"params": [model.bias]}])
    model(torch.ones(2)).backward()
    before.step()
    now = torch.optim.Adam([{"params": [model.weight, scale]}, {"params": [model.bias]}])
    states = {"optimizer": before.state_dict()}
    migrate_states(states, now, set(model.parameters()))
    now.load_state_dict(states["optimizer"])
    assert scale not in now.state
    for parameter in model.parameters():
        torch.testing.assert_close(now.state[parameter], before.state[parameter])


def test_it_evaluates_as_in_the_release(stored):
    name, end = stored
    given = ["--trust-code"]
    if name == "captured":
        refusal = Process("ray_ddp.evaluate", f"runs/{name}", *given).wait(2)
        assert "held its data in memory" in refusal
        given = ["--recipe", f"{cases.__file__}:captured"]
    output = Process("ray_ddp.evaluate", f"runs/{name}", *given).wait()
    assert ("best checkpoint of" in output) == (name == "images")  # which its fixture leaves out
    line = output.partition("Weights: ")[2].splitlines()[1]
    words, expected = line.split(), end["evaluated"].split()
    assert float(words.pop(3)) == pytest.approx(float(expected.pop(3)), abs=2e-4)
    assert words == expected


def test_it_loads_and_exports(stored):
    name, end = stored
    run = ray_ddp.load_run(f"runs/{name}", "last", trust_code=True)
    inputs = cases.example_inputs(run)
    torch.testing.assert_close(run.model(inputs), end["outputs"], **CLOSE)
    flags = ["--format", "pt2", "--weights", "last", "--trust-code"]
    Process("ray_ddp.export", f"runs/{name}", *flags).wait()
    exported = torch.export.load(f"runs/{name}/model.pt2").module()
    if run.normalize:
        pixels = (127 * (inputs + 1)).to(torch.uint8)
        torch.testing.assert_close(exported(pixels), run.model(run.normalize(pixels)), **CLOSE)
    else:
        torch.testing.assert_close(exported(inputs), end["outputs"], **CLOSE)
