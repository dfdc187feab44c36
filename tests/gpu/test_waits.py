"""Between logging steps the host never waits for the GPU, and meets no other host needlessly."""

import collections
import dataclasses
import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ray_ddp
from ray_ddp.engine import sum_wait
from ray_ddp.loop import sync_point
from ray_ddp.loop.trainer import Trainer
from ray_ddp.parallel.world import World
from ray_ddp.recipes import digits
from tests import runs, synthetic
from tests.engine.workloads import awkward, points, sentences, tied
from tests.gpu import machine

pytestmark = pytest.mark.gpu
STEPS, LOG_EVERY = 11, 8  # the steps that follow an epoch's last are among the quiet ones
QUIET = ["5", "6", "7", "9", "10"]  # after the warm-up, and the check before step 4


def cases():
    small = {"batch_size": 8}
    cifar = {"data": "../cifar10-jpeg", **small}
    plain = dataclasses.replace(
        awkward, data=lambda path: (list(points(48)), None), model=lambda info: nn.Linear(5, 3)
    )

    def next_token(model, batch):
        return F.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["tokens"].view(-1))

    def smoothed(outputs, labels):
        return F.cross_entropy(outputs, labels, label_smoothing=0.1)

    def squares(model, batch):
        return model(batch[0]).square().mean()

    return {
        "digits": ("digits", {}),
        "mnist-mlp": ("mnist-mlp", {"data": ".."}),
        "mnist-cnn": ("mnist-cnn", {"data": "..", **small}),
        "cifar10-vgg11": ("cifar10-vgg11", cifar),
        "images": ("images", cifar | {"image_size": 32, "model": "shufflenet_v2_x0_5"}),
        "streamed": ("mnist-cnn", {"data": "..", "gpu_data_fraction": 0, **small}),
        "accumulated": ("digits", {"micro_batch_size": 16, "clip_grad_norm": 1, "ema": 0.9}),
        "bf16": ("digits", {"precision": "bf16"}),
        "fp16": ("digits", {"precision": "fp16"}),
        "ordinary-dataset": (plain, small),
        "own-loss": (dataclasses.replace(digits.recipe, loss=smoothed, whole_batch_loss=False), {}),
        "own-loss-streamed": (
            dataclasses.replace(digits.recipe, loss=smoothed, whole_batch_loss=False),
            {"gpu_data_fraction": 0},
        ),
        "bare-step": (dataclasses.replace(plain, step=squares), small),
        "language-model": (
            dataclasses.replace(
                plain, data=lambda path: (sentences(48), None), model=tied, step=next_token
            ),
            small,
        ),
    }


def count_all():
    """Notes each wait and each collective of the hosts, by the step that was last begun."""
    begun, found, take = [0], {}, Trainer._take_step
    gather = World.all_gather_small
    sum_wait.FREE_SECONDS = -1  # so that NCCL's sums are awaited only in the first step
    sync_point.TARGET_SECONDS = 0  # so that each step is followed by a sync point

    def step(self, batches):
        if not found[name]["steps"]:
            machine.on_wait(lambda where: found[name]["waits"][begun[0]].append(where))
        begun[0] = self.run.step + 1
        found[name]["steps"] += 1
        World.all_gather_small = lambda *call: met.append(begun[0]) or gather(*call)
        take(self, batches)
        World.all_gather_small = gather

    Trainer._take_step = step
    for name, (recipe, settings) in cases().items():
        begun[0], met = 0, []
        found[name] = {"waits": collections.defaultdict(list), "steps": 0, "met": met}
        schedule = {"steps": STEPS, "log_every": LOG_EVERY, "eval_every": STEPS}
        ray_ddp.fit(recipe, name=name, use_gpu=True, **schedule, **settings)
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("waits")
    synthetic.write_mnist(path, 48, 10)
    synthetic.write_cifar10(path, 40, 10)
    return path


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "nccl"])
def counted(data, request):
    folder = data / f"on-{request.param}"
    folder.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        machine.run_ranks(request.param, count_all)
    return folder, [json.loads(file.read_text()) for file in folder.glob("rank-*.json")]


@pytest.mark.parametrize("name", cases())
def test_only_a_logging_step_waits(counted, name):
    folder, ranks = counted
    for rank in ranks:
        waits = rank[name]["waits"]
        assert {step: waits[step] for step in QUIET if step in waits} == {}
        assert waits[str(LOG_EVERY)]
        is_verified = name.startswith(("own-loss", "bare-step", "language-model"))
        assert len(ranks) == 1 or is_verified or set(rank[name]["met"]) <= {1}
    rows = runs.metrics(folder / "runs" / name)
    assert [row["step"] for row in rows] == [LOG_EVERY, STEPS]
    assert all(torch.tensor(row["train_loss"]).isfinite() for row in rows)
