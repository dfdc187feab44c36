"""`predict` as a job, on hosts that have neither the run, nor its recipe, nor the data."""

import os
import shutil

import pyarrow.parquet as pq
import pytest

from tests import thrift
from tests.hosts import HOME, Lab
from tests.inference import rows
from tests.processes import ROOT, wait_for

pytestmark = pytest.mark.cluster

START = "ray start --disable-usage-stats --object-store-memory 200000000"
# Ray would take a minute to give up on a silent host.
QUICK = {"RAY_health_check_timeout_ms": "2000", "RAY_health_check_period_ms": "1000"}
RECIPE = """
import dataclasses, pathlib, time
import rows

def forward(model, batch):
    if (batch[0][:, 0] == rows.DEADLY).any() and pathlib.Path("{folder}/trap").exists():
        pathlib.Path("{folder}/trap").unlink()
        pathlib.Path("{home}/trapped").touch()
        time.sleep(600)
    return model(batch[0]), batch[1]

recipe = dataclasses.replace(rows.recipe, forward=forward)
"""


def test_each_row_is_written_once_although_a_host_is_lost():
    if os.geteuid() != 0:
        pytest.exit("make test-cluster needs root, to make namespaces. Run it with sudo.", 2)
    own = {"PYTHONPATH": f"{thrift.SITE}:{ROOT}", "RAY_AUTH_TOKEN": "token-of-this-test"}
    with Lab(**thrift.VARIABLES | QUICK | own, RAY_AUTH_MODE="token") as lab:
        head, *nodes = (lab.add(name) for name in ("head", "one", "two"))
        head.run(f"{START} --head --num-cpus 0 --node-ip-address {head.address}")
        for node in nodes:
            at = f"--node-ip-address {node.address} --address {head.address}:6379"
            node.run(f"{START} --num-cpus 1 {at}")
        run = rows.fit("data")
        for folder in (run, "data"):
            shutil.copytree(folder, head.home / os.path.basename(folder))
        shutil.copy(rows.__file__, head.home)
        (head.home / "own.py").write_text(RECIPE.format(folder=lab.folder, home=HOME))
        new = rows.with_trap(rows.table(20_000, 5), 15_000, "")
        shutil.move("trap", lab.folder)
        rows.write(new.drop_columns("label"), head.home / "new.parquet")
        command = "python -m ray_ddp.predict ~/run ~/new.parquet --data ~/data --recipe ~/own.py"
        command += " --num-workers 2 --output ~/out --format parquet"
        log = lab.folder / "job.log"
        job = head.start(f"ray job submit --address http://127.0.0.1:8265 -- {command}", log)

        def trapped():
            assert job.poll() is None, log.read_text()
            return [node for node in nodes if (node.home / "trapped").exists()]

        wait_for(trapped)[0].crash()
        assert job.wait(300) == 0, log.read_text()
        print(log.read_text())
        assert "does not have the data" in log.read_text()
        found = pq.read_table(head.home / "out")
        assert found["id"].to_pylist() == new["id"].to_pylist()
        rows.assert_classified(found, rows.expected(run, new))
