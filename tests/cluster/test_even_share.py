"""The CPUs that a worker gets on a cluster that grows. No Ray runs."""

import json
from pathlib import Path

import pytest

from ray_ddp.config import Config

ONE_GPU, FOUR_GPUS, NO_GPU = {"CPU": 4, "GPU": 1}, {"CPU": 48, "GPU": 4}, {"CPU": 16}


@pytest.mark.parametrize(
    ("kinds", "running", "workers", "use_gpu", "share"),
    [
        ([ONE_GPU], [], 4, True, 4),
        ([ONE_GPU], [ONE_GPU] * 2, 4, True, 4),
        ([ONE_GPU], [ONE_GPU] * 4, 4, True, 4),
        ([ONE_GPU], [], "2:8", True, 4),
        ([FOUR_GPUS], [], 4, True, 12),  # not 48, which would rent four machines
        ([FOUR_GPUS], [FOUR_GPUS], 4, True, 12),
        ([FOUR_GPUS], [], 2, True, 24),
        ([NO_GPU, FOUR_GPUS], [], 4, True, 12),
        ([FOUR_GPUS, ONE_GPU], [], 4, True, 4),
        ([NO_GPU], [], 4, False, 4),
        ([ONE_GPU], [], 4, False, 1),
        ([{}], [], 2, False, 1),  # machines behind SSH, of which Ray knows nothing
        ([{}], [NO_GPU] * 2, 2, False, 16),
    ],
)
def test_machines_yet_to_start_count(monkeypatch, kinds, running, workers, use_gpu, share):
    from ray_ddp.launch.ray import cluster

    types = {f"kind{number}": {"resources": kind} for number, kind in enumerate(kinds)}
    types["head"] = {"resources": {"CPU": 1, "GPU": 1}}
    types["unused"] = {"resources": {"CPU": 1, "GPU": 1}, "max_workers": 0}
    launcher = {"head_node_type": "head", "available_node_types": types}
    Path("ray_bootstrap_config.yaml").write_text(json.dumps(launcher))
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setattr(cluster._compat, "is_driver", lambda: True)
    monkeypatch.setattr(cluster, "free_resources", lambda: [{}, *running])
    config = Config.from_settings({"num_workers": workers, "use_gpu": use_gpu})
    assert cluster.even_share(config) == share
