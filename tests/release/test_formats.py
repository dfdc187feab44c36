"""Runs from before and since secrets were left out and half precision was widened."""

import shutil
from pathlib import Path

import pytest
import torch

import ray_ddp
from tests import runs
from tests.processes import ROOT
from tests.release.half_with_secrets import recipe
from tests.release.with_captured_values import make_recipe

FIXTURES = ROOT / "tests/fixtures"


def plain_second_half(model, given):
    optimizer = given.optimizer(model.parameters(), given.lr)
    stored = torch.load("runs/run/checkpoints/step-00000006/optimizer.pt")["optimizer"]
    optimizer.load_state_dict(stored)
    for step in range(6, 12):
        inputs, labels = given.data(None)[0][step % 4 * 8 : step % 4 * 8 + 8]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


def test_a_run_in_half_precision_opens_as_it_was_and_goes_on_in_float32():
    shutil.copytree(FIXTURES / "format-3-half", "runs/run")
    with pytest.raises(ray_ddp.InputError, match="--trust-code"):
        ray_ddp.load_model("runs/run")
    run = ray_ddp.load_run("runs/run", trust_code=True)
    torch.testing.assert_close(run.model.state_dict(), runs.weights("run"), rtol=0, atol=0)
    assert run.settings["options"] == {"hf_token": "***"}

    model = plain_second_half(run.model.float(), recipe)
    ray_ddp.fit(recipe, launcher="inline", name="run", hf_token="rotated")
    torch.testing.assert_close(runs.weights("run"), model.state_dict())
    assert "made-up-token" not in Path("runs/run/config.json").read_text()


def test_a_run_without_its_samples_and_token_opens_and_goes_on(monkeypatch):
    shutil.copytree(FIXTURES / "format-4", "runs/run")
    monkeypatch.setenv("SERVICE_TOKEN", "rotated-made-up-token")
    model = ray_ddp.load_model("runs/run", trust_code=True)
    torch.testing.assert_close(model.state_dict(), runs.weights("run"), rtol=0, atol=0)
    assert model.token == "rotated-made-up-token"

    plain_second_half(model, given := make_recipe(model.token))
    ray_ddp.fit(given, launcher="inline", name="run")
    torch.testing.assert_close(runs.weights("run"), model.state_dict())
