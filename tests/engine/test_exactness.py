"""The engine against plain PyTorch, and against itself on other workers."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import ray_ddp
from ray_ddp import Callback
from tests import runs, troubled
from tests.engine import workloads
from tests.engine.workloads import awkward, plain_loop, points
from tests.processes import run_ranks

EXACT = ["buckets", "ddp", "all-reduce", "gather-scatter", "shared-memory"]


def assert_close(run, model):
    torch.testing.assert_close(runs.weights(run), model.state_dict(), rtol=0, atol=1e-5)


def fit_each(recipe_name, cases):
    for name, settings in cases.items():
        ray_ddp.fit(globals()[recipe_name], name=name, **settings)


tokens = workloads.tokens


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("recipe", ["awkward", "tokens"])
def test_each_strategy_matches_a_plain_loop(recipe, workers):
    cases = {
        f"{sync}-{micro}": {"sync": sync, "micro_batch_size": micro}
        for sync in (EXACT if workers > 1 else ["ddp"])  # one worker sums nothing
        for micro in (None, 3)
    }
    run_ranks(workers, recipe, cases, target=fit_each)
    expected = plain_loop(globals()[recipe])
    for name, settings in cases.items():
        assert_close(name, expected)
        assert runs.summary(name)["sync"] == (settings["sync"] if workers > 1 else "none")


wide = dataclasses.replace(
    awkward,
    model=lambda info: nn.Sequential(nn.Linear(5, 9000), nn.Tanh(), nn.Linear(9000, 3)),
    lr=0.0005,
)
sparse = dataclasses.replace(
    tokens,
    model=lambda info: nn.Sequential(nn.Embedding(7, 4, sparse=True), nn.Linear(4, 7)),
    optimizer=lambda params, lr: torch.optim.SGD(params, lr),
    data=lambda path: ([s for s in workloads.sentences(80) if s["next"][0] >= 0][:48], None),
)


@pytest.mark.parametrize(("recipe", "chosen"), [("wide", "shared-memory"), ("sparse", "ddp")])
def test_auto_is_exact_for_large_and_for_sparse_gradients(recipe, chosen):
    run_ranks(3, recipe, {"run": {}}, target=fit_each)
    assert_close("run", plain_loop(globals()[recipe]))
    assert runs.summary("run")["sync"] == chosen


def test_a_rank_without_samples_takes_part_in_a_sparse_sum():
    run_ranks(3, "sparse", {"run": {"batch_size": 46}}, target=fit_each)
    assert_close("run", plain_loop(dataclasses.replace(sparse, batch_size=46)))


def test_clipping_and_schedule_match_torchs():
    settings = {"clip_grad_norm": 0.2, "schedule": "cosine", "warmup_steps": 3}
    run_ranks(2, "awkward", {"run": settings}, target=fit_each)

    def schedule(optimizer):
        kinds = torch.optim.lr_scheduler
        parts = [kinds.LinearLR(optimizer, 1 / 3, 1, 2), kinds.CosineAnnealingLR(optimizer, 5)]
        return kinds.SequentialLR(optimizer, parts, [3])

    assert_close("run", plain_loop(awkward, clip=0.2, schedule=schedule))


def test_dropout_and_augmentation_do_not_depend_on_the_workers():
    for workers in (1, 2, 3):
        flags = ["--recipe", f"{troubled.FILE}:precise", "--micro-batch-size", 3]
        run_ranks(workers, *flags, "--name", workers)
    for workers in "23":
        torch.testing.assert_close(runs.weights(workers), runs.weights("1"), rtol=0, atol=1e-7)


normed = dataclasses.replace(
    awkward, model=lambda info: nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
)
normed_larger = dataclasses.replace(normed, data=lambda path: (points(49), points(37, seed=1)))


@pytest.mark.parametrize("recipe", ["normed", "normed_larger"])
def test_the_logged_score_is_that_of_the_saved_weights(recipe):
    run_ranks(3, recipe, {sync: {"sync": sync} for sync in EXACT}, target=fit_each)
    inputs, labels = globals()[recipe].data(None)[1].tensors
    for sync in EXACT:
        model, summary = normed.model(None).eval(), runs.summary(sync)
        model.load_state_dict(runs.weights(sync))
        assert summary["val_samples"] == len(labels)
        assert summary["val_loss"] == pytest.approx(
            cross_entropy(model(inputs), labels).item(), 1e-5
        )
        assert summary["val_accuracy"] == pytest.approx(
            (model(inputs).argmax(1) == labels).double().mean()
        )
        bias = {"shape": [8], "mean": pytest.approx(model[0].bias.mean().item(), abs=1e-6)}
        assert summary["parameters"]["0.bias"] == bias


def drift(_info):
    model = nn.Linear(5, 3)

    def nudge(*_):
        model.bias.data += troubled.rank()

    model.register_forward_pre_hook(nudge)
    return model


class Drifts(Callback):
    def after_step(self, run):
        run.model.output.bias.data += run.rank


drifting = dataclasses.replace(awkward, callbacks=[Drifts()])
drifting_in_forward = dataclasses.replace(awkward, model=drift)


def test_replicas_that_drift_apart_stop_the_run():
    for name in ("drifting", "drifting_in_forward"):
        output = run_ranks(2, "--recipe", f"{__name__}:{name}", expected=1)
        assert "at step 4 the weights of rank 1 differ" in output


def unseeded(_info):
    torch.seed()
    return nn.Linear(5, 3)


born_different = dataclasses.replace(awkward, model=unseeded)


def test_replicas_start_equal_even_if_built_differently():
    assert "Finished" in run_ranks(2, "--recipe", f"{__name__}:born_different")


def without_shared_memory():
    from ray_ddp.parallel.reducers import shared_memory

    shared_memory.DIRECTORY = "/nonexistent"
    ray_ddp.fit(awkward, name="run")


def test_too_little_shared_memory_falls_back_to_gloo():
    assert "so gradients go through gloo" in run_ranks(2, target=without_shared_memory)
    assert runs.summary("run")["sync"] == "all-reduce"
    assert_close("run", plain_loop(awkward))


def test_each_row_has_the_rate_and_the_gradient_norm_of_its_own_step():
    asked, norms = [], {}

    def schedule(step, total):
        asked.append(step)
        return 1 / (1 + step)

    def optimizer(parameters, lr):
        def measure(inner, *_):
            gradients = [p.grad.flatten() for p in inner.param_groups[0]["params"]]
            norms[asked[-1] + 1] = torch.cat(gradients).norm().item()

        inner = workloads.sgd(parameters, lr)
        inner.register_step_pre_hook(measure)
        return inner

    recipe = dataclasses.replace(tokens, schedule=schedule, optimizer=optimizer)
    ray_ddp.fit(recipe, launcher="inline", name="run", epochs=1, batch_size=2, log_every=1)
    rows = runs.metrics("run")
    assert 0 < len(norms) < 25  # a step without any target makes no update
    logged = {row["step"]: row["grad_norm"] for row in rows if "grad_norm" in row}
    assert logged == pytest.approx(norms)
    assert [row["lr"] for row in rows] == pytest.approx([0.1 / step for step in range(1, 26)])
    assert asked == list(range(25))
