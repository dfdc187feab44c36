"""Each rank of a sharded run reads its own part of a checkpoint."""

import json
import os
from pathlib import Path

import pytest
import torch

import ray_ddp
from ray_ddp.checkpoint.manifest import Checkpoints
from tests import runs
from tests.engine.plain import Plain
from tests.gpu.test_sharding import large
from tests.processes import run_ranks

pytestmark = pytest.mark.slow


def fit(mode, last):
    opened, open_file = [], Checkpoints.open
    Checkpoints.open = lambda self, *given: opened.append(given[1]) or open_file(self, *given)
    ray_ddp.fit(large, name="run", shard=mode, max_steps=last)
    own = [int(name.split("-")[1]) for name in opened if name.startswith("rank-")]
    Path(f"opened-{os.environ['RANK']}.json").write_text(json.dumps(own))


@pytest.mark.parametrize("mode", ["optimizer", "full"])
def test_a_rank_reads_only_its_file_and_a_damaged_one_costs_only_its_checkpoint(mode):
    for last in (2, 4):
        run_ranks(3, mode, last, target=fit)
    assert [json.loads(Path(f"opened-{n}.json").read_text()) for n in range(3)] == [[0], [1], [2]]
    step = Path("runs/run/checkpoints/step-00000004")
    shares = sorted(step.glob("rank-*.pt"))
    rows = [{tuple(each["path"]): each["value"] for each in torch.load(file)} for file in shares]
    assert [len(each["model", "1.weight"]) for each in rows] == [134, 134, 133]
    assert (step / "model.pt").stat().st_size < 100_000
    run_ranks(2, mode, 6, target=fit)
    share = max(Path("runs/run/checkpoints/step-00000006").glob("rank-1-*.pt"))
    share.write_bytes(share.read_bytes()[:-1])
    assert f"{share.name} fails its checksum" in run_ranks(4, mode, None, target=fit)
    torch.testing.assert_close(runs.weights("run"), Plain(large).fit().model.state_dict())
