"""A recipe whose data is a Dataset of Ray Data."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from ray_ddp.launch.machine import usable_cores
from tests import runs
from tests.engine.streams import listed, plain_loop, recipe_of, samples
from tests.processes import train

pytestmark = pytest.mark.ray

RECIPE = """
import torch, ray_ddp
from torch import nn

def as_it_is(rows):
    return rows

def data(path):
    import ray.data
    rows = ray.data.read_parquet([f"{path}/{n}.parquet" for n in range(3)])
    return rows.map_batches(as_it_is), None

recipe = ray_ddp.Recipe(
    data,
    lambda info: nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double(),
    lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9, weight_decay=0.01),
    epochs=2,
    batch_size=8,
)
"""


@pytest.fixture
def flags():
    Path("rows.py").write_text(RECIPE)
    rows = [{"x": x.tolist(), "label": int(y)} for x, y in samples(43)]
    for number, part in enumerate((rows[:25], rows[25:28], rows[28:])):
        pq.write_table(pa.Table.from_pylist(part), f"{number}.parquet")
    return ["--recipe", "rows.py", "--data", Path.cwd(), "--name", "run"]


def test_it_trains_in_order_and_resumes_on_other_workers(flags, ray_address):
    train(*flags, "--launcher", "inline", "--max-steps", 3, RAY_ADDRESS=ray_address).wait()
    output = train(*flags, "--address", ray_address, "--num-workers", 2).wait()
    assert "half of the CPUs" in output
    assert "goes on exactly, by replay" in output
    expected = plain_loop(recipe_of(lambda: listed(43))).model.state_dict()
    torch.testing.assert_close(runs.weights("run"), expected, rtol=1e-7, atol=1e-8)


def test_workers_that_leave_it_no_cpu_are_refused(flags, ray_address):
    output = train(*flags, "--address", ray_address, "--cpus-per-worker", usable_cores()).wait(2)
    assert "Ray Data needs one that is free" in output


def test_another_launcher_starts_a_local_ray_for_it(flags):
    train(*flags, "--launcher", "inline", "--epochs", 1).wait()
    assert runs.summary("run")["steps"] == 6
