"""--use-gpu through Ray Train, on a cluster that was started without the driver's variables."""

import json
import os
import uuid
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from tests import ray_clusters, runs
from tests.gpu import machine
from tests.inference import rows, scored
from tests.processes import ROOT, Process

pytestmark = pytest.mark.gpu
WORKERS = min(machine.COUNT, 2)

HEAD = f"ray.init(num_cpus={WORKERS}, num_gpus={WORKERS}, include_dashboard=False)"
# Puts the stand-in into each process that trains, before anything asks for a GPU.
SITE = """
import importlib.abc, sys

class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, *rest):
        if name in ("ray_ddp.launch.worker", "ray_ddp.inference.workers"):
            sys.meta_path.remove(self)
            from tests.gpu import machine
            machine.plug_in()

sys.meta_path.insert(0, Finder())
"""
RECIPE = f"""
import dataclasses, json, os, torch
from ray_ddp.recipes.digits import recipe

if "RANK" in os.environ:
    seen = {{"device": str(torch.empty(1, device={machine.TYPE!r}).device)}}
    seen |= {{n: os.environ.get(n) for n in ("NCCL_DEBUG", "TORCH_NCCL_TRACE_BUFFER_SIZE")}}
    with open(f"rank-{{os.environ['RANK']}}.json", "w") as file:
        json.dump(seen, file)
"""
NOTING = """
import dataclasses
from tests.inference import scored

def forward(model, batch):
    with open("devices", "a") as file:
        print(batch[0].device, file=file)
    return model(batch[0]), batch[1]

recipe = dataclasses.replace(scored.recipe, forward=forward)
"""


@pytest.fixture
def address(tmp_path, monkeypatch):
    pytest.importorskip("ray", minversion="2.55", reason="needs Ray")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SITE)
    monkeypatch.setenv("RAY_AUTH_TOKEN", uuid.uuid4().hex)
    path = os.pathsep.join([str(tmp_path / "site"), str(ROOT), os.environ.get("PYTHONPATH", "")])
    with ray_clusters.head(HEAD, PYTHONPATH=path) as (address, _):
        yield address


def test_each_worker_has_its_gpu_and_the_drivers_variables_before_the_recipe_runs(address):
    Path("recipe.py").write_text(RECIPE)
    flags = ["--recipe", "recipe.py", "--use-gpu", "--max-steps", 12, "--deterministic"]
    variables = {"NCCL_DEBUG": "WARN", "TORCH_NCCL_TRACE_BUFFER_SIZE": "8"}
    on_ray = ["--address", address, "--num-workers", WORKERS, "--name", "ray"]
    machine.start("ray_ddp.train", *flags, *on_ray, **variables).wait()
    seen = [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(WORKERS)]
    assert {each.pop("device") for each in seen} == {f"{machine.TYPE}:{n}" for n in range(WORKERS)}
    assert seen == [variables] * WORKERS
    machine.run_ranks(WORKERS, "ray_ddp.train", *flags, "--name", "by-hand")
    torch.testing.assert_close(runs.weights("ray"), runs.weights("by-hand"))


def test_workers_score_and_predict_on_their_gpus(address):
    run = rows.fit("data")
    Path("noting.py").write_text(NOTING)
    flags = [run, "--recipe", "noting.py", "--use-gpu", "--address", address]
    flags += ["--num-workers", WORKERS, "--split", "train"]
    scored.assert_shown(Process("ray_ddp.evaluate", *flags).wait(), run, rows.table(64))
    Process("ray_ddp.predict", *flags, "--output", "out.parquet").wait()
    rows.assert_classified(pq.read_table("out.parquet"), rows.expected(run, rows.table(64)))
    assert set(Path("devices").read_text().split()) == {f"{machine.TYPE}:0"}
