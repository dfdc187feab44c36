"""Precisions, resumes and several ranks, against a plain loop on the CPU."""

import dataclasses
import functools
import importlib.util
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import ray_ddp
from tests import runs, troubled
from tests.engine.plain import Plain
from tests.engine.test_exactness import assert_close, sparse, tokens
from tests.engine.workloads import Awkward, awkward, plain_loop, points
from tests.gpu import machine
from tests.gpu.machine import one_gpu, real_only

pytestmark = pytest.mark.gpu
TRAIN = "ray_ddp.train"


def fit_each(cases):
    for name, (recipe, settings) in cases().items():
        ray_ddp.fit(recipe, name=name, use_gpu=True, **settings)


def overflowing(**options):
    return dataclasses.replace(
        awkward,
        model=lambda info: nn.Linear(5, 3),
        optimizer=lambda params, lr: options.pop("kind")(params, lr, **options),
        loss=lambda *pair: 40 * nn.functional.cross_entropy(*pair),
        lr=0.001,
        epochs=4,
    )


def on_one_gpu():
    cases = {name: ("digits", {"precision": name}) for name in ("tf32", "bf16", "fp16")}
    cases["fp32"] = awkward, {"precision": "fp32", "micro_batch_size": 5}
    for fused in (False, True):
        sgd = overflowing(kind=torch.optim.SGD, momentum=0.9, fused=fused)
        cases[f"sgd-{fused}"] = sgd, {"precision": "fp16"}
        cases[f"adam-{fused}"] = (
            overflowing(kind=torch.optim.Adam, fused=fused),
            {"precision": "fp16"},
        )
    return cases


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("one")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path)
        machine.run_ranks(1, fit_each, on_one_gpu)
    return path / "runs"


def test_fp32_gives_the_plain_loops_weights(folder):
    assert_close(folder / "fp32", plain_loop(awkward))


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
def test_digits_are_learnt_and_the_peak_memory_is_logged(folder, precision):
    summary = runs.summary(folder / precision)
    assert summary["val_accuracy"] > 0.96
    logged = runs.events(folder / precision).Scalars("speed/peak_memory_gb")
    assert logged[-1].value == pytest.approx(summary["peak_memory_gb"])
    assert summary["peak_memory_gb"] * 1e9 > 64 * 16 * 8 * 8 * 2  # the first layer's output


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_a_fused_optimizer_skips_the_same_overflows_as_a_plain_one(folder, name):
    fused, plain = (folder / f"{name}-{each}" for each in (True, False))
    torch.testing.assert_close(runs.weights(fused), runs.weights(plain), rtol=0, atol=2e-4)
    saved = torch.load(fused / "checkpoints/step-00000016/optimizer.pt", map_location="cpu")
    assert saved["scaler"]["scale"] < 2**16


@real_only
def test_a_compiled_model_learns():
    machine.start(TRAIN, "--launcher", "inline", "--use-gpu", "--compile", "--name", "run").wait()
    assert runs.summary("run")["val_accuracy"] > 0.96


@pytest.mark.parametrize("exact", ["--deterministic", "--reproducible"])
def test_an_exact_run_resumes_bit_for_bit(exact):
    flags = ["--launcher", "inline", "--use-gpu", exact]
    machine.start(TRAIN, *troubled.flags("whole", *flags)).wait()
    troubled.order("bug-0-13")
    assert "step, 13, is saved" in machine.start(TRAIN, *troubled.flags("parts", *flags)).wait(1)
    machine.start(TRAIN, *troubled.flags("parts", *flags, "--loader-workers", 1)).wait()
    runs.assert_same_run("whole", "parts")


class Wide(Awkward):
    """Its gradients fill several buckets, of which one is never used and one only by some."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 700), nn.Linear(700, 3)
        self.middle, self.idle, self.seldom = (nn.Linear(700, 700) for _ in range(3))

    def forward(self, inputs):
        features = self.middle(self.first(inputs).tanh())
        if (chosen := inputs[:, 1] > 1.2).any():
            features = features + chosen[:, None] * self.seldom(features)
        return super().forward(inputs) + self.last(features.tanh())


wide = dataclasses.replace(awkward, model=lambda info: Wide(), lr=0.01)


def sums():
    syncs = ["all-reduce", "gather-scatter"]
    syncs += ["ddp"] if machine.IS_REAL else []  # it needs an allocator of pinned memory
    cases = {sync: (awkward, {"sync": sync}) for sync in syncs}
    cases |= {"small": (awkward, {}), "tokens": (tokens, {"micro_batch_size": 3})}
    cases |= {"wide": (wide, {}), "accumulated": (wide, {"micro_batch_size": 3})}
    return {name: (recipe, more | {"precision": "fp32"}) for name, (recipe, more) in cases.items()}


def fit_sums(backend):
    from ray_ddp.parallel.reducers import buckets

    buckets.BUCKET_BYTES = 1 << 20
    fit_each(lambda: {n: (r, more | {"backend": backend}) for n, (r, more) in sums().items()})


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_each_way_to_sum_gives_the_plain_loops_weights(backend):
    shares = backend == "gloo" or machine.COUNT == 1
    shown = machine.run_ranks(2, fit_sums, backend, **(one_gpu() if shares else {}))
    assert ("2 workers share 1 GPU" in shown) == shares
    assert f"{machine.TYPE}:1" in shown or shares
    for name, (recipe, settings) in sums().items():
        assert_close(name, plain_loop(recipe))
        assert runs.summary(name)["sync"] == settings.get("sync", "buckets")


def fit_sparse():
    ray_ddp.fit(sparse, use_gpu=True, precision="fp32", name="run")


@real_only
def test_sparse_gradients_are_summed_by_gloo_in_place_of_nccl():
    assert "this run uses gloo" in machine.run_ranks(2, fit_sparse)
    assert_close("run", plain_loop(sparse))


def with_norms(_info):
    from timm.layers import BatchNormAct2d

    from ray_ddp.recipes.images import keep_statistics

    kept = nn.BatchNorm1d(8)
    kept.register_forward_pre_hook(keep_statistics)
    activating = nn.Unflatten(1, (8, 1, 1)), BatchNormAct2d(8), nn.Flatten()
    return nn.Sequential(nn.Linear(5, 8), *activating, kept, nn.Linear(8, 3))


def normed(model):
    data = points(51, dtype=torch.float64), None
    return dataclasses.replace(
        awkward, data=lambda path: data, model=lambda info: model(info).double()
    )


def plainly_normed(_info):
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


class Wakes(ray_ddp.Callback):
    def before_step(self, run):
        for layer in run.model.modules():
            if isinstance(layer, nn.BatchNorm1d):
                layer.train(run.step >= 2)


def normed_cases(backend):
    inputs, labels = points(51, dtype=torch.float64).tensors
    half_ignored = TensorDataset(inputs, labels.where(torch.arange(51) % 16 < 8, -100))

    def masked_mean(outputs, labels):
        each = nn.functional.cross_entropy(outputs, labels, reduction="none")
        return each.sum() / (labels >= 0).sum()

    def asleep(info):
        model = plainly_normed(info)
        model[1].eval()
        return model

    plain = normed(plainly_normed)
    ignoring = dataclasses.replace(plain, data=lambda path: (half_ignored, None), shuffle=False)
    cases = {
        "plain": plain,
        "ignored": ignoring,
        "masked": dataclasses.replace(ignoring, loss=masked_mean),
    }
    cases["woken"] = dataclasses.replace(normed(asleep), callbacks=[Wakes()])
    if importlib.util.find_spec("timm"):
        cases["timm"] = normed(with_norms)
    return {
        name: (each, {"sync_batchnorm": True, "backend": backend}) for name, each in cases.items()
    }


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=real_only)])
def test_sync_batchnorm_gives_the_whole_batchs_run_also_where_a_rank_counts_nothing(backend):
    cases = functools.partial(normed_cases, backend)
    machine.run_ranks(2, fit_each, cases, **(one_gpu() if backend == "gloo" else {}))
    for name, (recipe, _) in cases().items():
        assert_close(name, Plain(recipe).fit().model)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_ranks_that_share_a_gpu_die_change_in_number_and_end_in_the_same_bits(precision):
    more = ["--recipe", f"{troubled.FILE}:exposed", "--reproducible", "--clip-grad-norm", 1]
    more += ["--precision", precision, "--log-every", 3, "--use-gpu", "--backend", "gloo"]
    machine.run_ranks(1, TRAIN, *troubled.flags("whole", *more), **one_gpu())
    for workers, place, dead, step in [(3, "forward", 0, 7), (4, "backward", 2, 14)]:
        troubled.order(f"{place}-{dead}-{step}")
        ranks = machine.start_ranks(workers, TRAIN, *troubled.flags("run", *more), **one_gpu())
        ranks.pop(dead).wait(-signal.SIGKILL)
        assert f"step, {step}, is saved" in "".join(rank.wait(1) for rank in ranks)
    machine.run_ranks(2, TRAIN, *troubled.flags("run", *more), **one_gpu())
    runs.assert_same_run("run", "whole")
