"""Runs that release 6d664d9 left unfinished open, and end where a plain loop does."""

import shutil

import pytest
import torch

import ray_ddp
from tests import runs
from tests.processes import ROOT, run_ranks
from tests.release import unfinished

CLOSE = {"rtol": 0, "atol": 1e-9}


@pytest.fixture(params=unfinished.CASES)
def name(request):
    shutil.copytree(ROOT / "tests/fixtures/unfinished" / request.param, f"runs/{request.param}")
    return request.param


def test_its_stored_recipe_gives_the_model_as_it_was(name):
    model = ray_ddp.load_model(f"runs/{name}", "last", trust_code=True)
    plain = unfinished.plain_loop(name, unfinished.STOP_STEP)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), **CLOSE)


def test_it_resumes_to_the_plain_loops_end(name):
    output = run_ranks(unfinished.CASES[name][0], name, target=unfinished.fit)
    assert f"Resuming at step {unfinished.STOP_STEP} " in output
    plain = unfinished.plain_loop(name, unfinished.LAST_STEP)
    torch.testing.assert_close(runs.weights(name), plain.state_dict(), **CLOSE)
    assert runs.summary(name)["status"] == "finished"
    runs.assert_one_value_a_step(name, range(1, unfinished.LAST_STEP + 1))
