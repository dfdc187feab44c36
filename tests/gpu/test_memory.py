"""Out of memory, the micro-batch is halved and the run goes on as a plain loop does."""

import dataclasses
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import ray_ddp
from tests import runs
from tests.engine.plain import Plain
from tests.gpu import machine

pytestmark = [pytest.mark.gpu, machine.stand_in_only]
MODELS, ROOM = weakref.WeakSet(), {"samples": 99}


def data(path):
    inputs = torch.randn(64, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return TensorDataset(inputs, (inputs[:, 0] > 0).long()), TensorDataset(inputs, inputs.argmax(1))


class Hungry(nn.Module):
    """Asks the device for too much in a pass that has more samples than there is room for."""

    def forward(self, inputs):
        if len(inputs) > ROOM["samples"] and not inputs.is_cpu:
            machine.plug_in().largest_tensor = 1 << 24
            inputs.new_empty(1 << 24)
        return inputs.tanh()


def network(info, norm=nn.Identity):
    gc.collect()
    assert all(each[0].weight.is_cpu for each in MODELS), "the last launch's model is on the GPU"
    MODELS.add(model := nn.Sequential(nn.Linear(2, 8), Hungry(), norm(8), nn.Linear(8, 2)))
    return model.double()


class Shrinks(ray_ddp.Callback):
    def before_step(self, run):
        ROOM["samples"] = 5 if (run.rank, run.step) == (1, 2) else 99


recipe = ray_ddp.Recipe(data=data, model=network, epochs=3, batch_size=32, micro_batch_size=16)


def train(name, shard):
    settings = {"use_gpu": True, "name": name, "shard": shard, "gpu_data_fraction": 0}
    own = dataclasses.replace(recipe, callbacks=[Shrinks()]) if name == "later" else recipe
    if shard == "full":
        from tests.gpu.stand_in import allow_fsdp

        allow_fsdp()
    ROOM["samples"] = 99 if name == "later" else 8
    ray_ddp.fit(own, **settings, max_steps=4)
    ROOM["samples"] = 99
    ray_ddp.fit(own, **settings)


@pytest.mark.parametrize(
    ("name", "workers", "shard", "sizes"),
    [("at-once", 1, "none", [8]), ("later", 2, "none", [8, 4]), ("later", 2, "full", [8, 4])],
)
def test_the_run_goes_on_and_keeps_the_size_that_fitted(name, workers, shard, sizes):
    shown = machine.run_ranks(workers, train, name, shard)
    assert [
        int(line.split()[-1][:-1]) for line in shown.splitlines() if "goes on with" in line
    ] == sizes
    assert runs.summary(name)["micro_batch_size"] == sizes[-1]
    assert ("Resuming at step 2" in shown) == (name == "later") or shard == "full"
    plain = Plain(recipe).fit()
    last = ray_ddp.load_model(f"runs/{name}", "last", recipe)
    torch.testing.assert_close(last.state_dict(), plain.model.state_dict())


def with_batchnorm():
    ROOM["samples"] = 8
    own = dataclasses.replace(recipe, model=lambda info: network(info, nn.BatchNorm1d))
    with pytest.raises(ray_ddp.TrainingError, match="Add --micro-batch-size 8"):
        ray_ddp.fit(own, use_gpu=True)


def test_batchnorms_groups_are_not_changed_unasked():
    assert "goes on with" not in machine.run_ranks(1, with_batchnorm)


def mixed():
    for machine.plug_in().is_old in (False, True):
        ray_ddp.fit(dataclasses.replace(recipe, precision="mixed", epochs=1), use_gpu=True)


def test_mixed_precision_is_bf16_on_a_gpu_that_has_it():
    lines = [line for line in machine.run_ranks(1, mixed).splitlines() if line.startswith("Model")]
    assert ["computing in bf16" in line for line in lines] == [True, False]
