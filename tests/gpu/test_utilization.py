"""The share of a GPU's peak rate, against operations that are counted by hand."""

import pytest
from torch import nn

import ray_ddp
from ray_ddp.utils.device import peak_rates_of
from tests import runs
from tests.engine.workloads import points
from tests.gpu import machine

pytestmark = pytest.mark.gpu

recipe = ray_ddp.Recipe(
    data=lambda path: (points(64), None),
    model=lambda info: nn.Sequential(
        nn.Linear(5, 16), nn.Linear(16, 32).requires_grad_(False), nn.Linear(32, 3)
    ),
    batch_size=8,
    epochs=1,
)
# The first layer's input needs no gradient, and neither does the second's weight.
OPERATIONS = 2 * (2 * 5 * 16 + 2 * 16 * 32 + 3 * 32 * 3)
RATES = {"fp32": 1e9, "bf16": 4e9}


def train():
    for precision in RATES:
        ray_ddp.fit(recipe, name=precision, use_gpu=True, precision=precision)


@machine.stand_in_only
def test_the_share_goes_by_the_models_products_their_type_and_the_gpus():
    assert "of the GPUs' peak rate" in machine.run_ranks(2, train)
    for precision, rate in RATES.items():
        for row in runs.summary(precision), runs.metrics(precision)[-1]:
            assert row["mfu"] == pytest.approx(row["samples_per_second"] * OPERATIONS / (2 * rate))
        assert runs.events(precision).Scalars("speed/mfu")


@pytest.mark.parametrize(
    ("name", "half"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-40GB", 312e12),
        ("NVIDIA L4", 121e12),
        ("NVIDIA L40", None),
        ("NVIDIA A10G", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_rate_is_known_only_for_the_very_model(name, half):
    rates = peak_rates_of(name)
    assert (rates and rates.half) == half
