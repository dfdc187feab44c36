"""Runs that release 8e2e648 left unfinished open, and end where that release ends them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ray_ddp
from tests import runs
from tests.processes import ROOT, Process, run_ranks
from tests.release import cases

FIXTURES = ROOT / "tests/fixtures/format-1-stopped"
TIMINGS = {"samples_per_second", "data_ms", "compute_ms", "sync_ms", "diagnosis"}
# Another processor rounds differently. A wrong seed, order or state is off by 1e-2 or more.
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=cases.CASES)
def stored(request):
    name = request.param
    shutil.copytree(FIXTURES / name, f"runs/{name}")
    cases.write_images()
    return name, torch.load(FIXTURES / f"{name}.end.pt", weights_only=True)


def assert_same_figures(now, released):
    assert now.keys() >= released.keys()
    for key in released.keys() - TIMINGS - {"parameters"}:
        value = released[key]
        assert now[key] == (pytest.approx(value, 1e-3) if isinstance(value, float) else value), key


def layout(document):
    """The keys of a stored document, at every depth."""
    if not isinstance(document, dict):
        return set()
    return {*document} | {f"{k}/{inner}" for k, v in document.items() for inner in layout(v)}


def last_manifest(name):
    return json.loads(max(Path("runs", name).glob("checkpoints/*/manifest.json")).read_text())


def test_it_resumes_to_the_releases_end(stored):
    name, end = stored
    stopped = ray_ddp.load_model(f"runs/{name}", "last", trust_code=True).state_dict()
    config = Path("runs", name, "config.json")
    documents = json.loads(config.read_text()), last_manifest(name)
    output = run_ranks(cases.CASES[name][1], name, target=cases.fit)
    assert f"Resuming at step {cases.STOP_STEP} " in output
    torch.testing.assert_close(runs.weights(name), stopped | end["changed"], **CLOSE)
    for row, expected in zip(runs.metrics(name), end["metrics"], strict=True):
        assert_same_figures(row, expected)
    assert_same_figures(runs.summary(name), end["summary"])
    assert layout(json.loads(config.read_text())) >= layout(documents[0])
    assert last_manifest(name)["position"].keys() >= documents[1]["position"].keys()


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
