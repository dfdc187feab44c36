"""Fused kernels and the flat clip give a plain loop's step."""

import dataclasses
import functools

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW

import ray_ddp
from ray_ddp.engine import fused
from ray_ddp.parallel.strategy import _clip_flat
from tests import runs
from tests.engine.workloads import awkward, plain_loop, points


class Odd(nn.Module):
    """Has a transposed weight, and a gradient that is sparse although no layer says so."""

    def __init__(self, sparse):
        super().__init__()
        self.weight, self.sparse = nn.Parameter(torch.randn(3, 5).T), sparse
        self.table = nn.Parameter(torch.randn(2, 3))

    def forward(self, inputs):
        rows = (inputs[:, 0] > 0).long()
        return inputs @ self.weight + nn.functional.embedding(rows, self.table, sparse=self.sparse)


def kernels_of(recipe):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = ray_ddp.fit(recipe, launcher="inline")
    torch.testing.assert_close(
        runs.weights(result.path), plain_loop(recipe).state_dict(), rtol=1e-4, atol=1e-5
    )
    return {event.name for event in profile.events() if "_fused_" in event.name}


@pytest.mark.parametrize(
    ("optimizer", "kernel"),
    [
        (functools.partial(SGD, momentum=0.9, dampening=0.2, weight_decay=0.1), "sgd"),
        (functools.partial(SGD, momentum=0.5, nesterov=True), "sgd"),
        (functools.partial(Adam, amsgrad=True, weight_decay=0.1), "adam"),
        (AdamW, "adamw"),
        (functools.partial(Adagrad, lr_decay=0.1), "adagrad"),
        (functools.partial(AdamW, fused=False), None),
        (functools.partial(AdamW, foreach=True), None),
    ],
)
def test_an_optimizer_is_fused_unless_it_has_chosen(optimizer, kernel):
    recipe = dataclasses.replace(
        awkward,
        data=lambda path: (points(52), None),
        optimizer=lambda params, lr: optimizer(params, lr),
        batch_size=4,  # so that one layer gets its first gradient late
        epochs=1,
        lr=0.02,
    )
    assert kernels_of(recipe) == ({f"aten::_fused_{kernel}_"} if kernel else set())


def test_the_choice_of_kernel_follows_each_change_of_a_layout(monkeypatch):
    looks, look = [], fused._look
    monkeypatch.setattr(fused, "_look", lambda *given: looks.append(1) or look(*given))
    ours, theirs = (nn.Parameter(torch.arange(6.0).view(2, 3)) for _ in range(2))
    optimizer, plain = Adam([ours], 0.1), Adam([theirs], 0.1)

    def step(gradient):
        ours.grad, theirs.grad = gradient, gradient.clone()
        with fused.fusing(optimizer):
            is_fused = bool(optimizer.param_groups[0]["fused"])
            optimizer.step()
        plain.step()
        torch.testing.assert_close(ours, theirs)
        return is_fused

    assert all(step(torch.randn(2, 3)) for _ in range(5)) and len(looks) == 2
    assert not step(torch.randn(3, 2).T) and step(torch.randn(2, 3))
    state = optimizer.state[ours]
    state["exp_avg"] = state["exp_avg"].T.contiguous().T
    assert not step(torch.randn(2, 3))


@pytest.mark.parametrize("sparse", [False, True])
def test_other_layouts_take_the_plain_kernel(sparse):
    recipe = dataclasses.replace(
        awkward, model=lambda info: Odd(sparse), optimizer=lambda params, lr: SGD(params, lr)
    )
    assert kernels_of(recipe) == set()


@pytest.mark.parametrize("optimizer", [SGD, AdamW])
def test_a_fused_step_raises_the_weights_version(optimizer):
    versions = []

    class Watching(ray_ddp.Callback):
        def after_step(self, run):
            versions.append(run.model.output.weight._version)

    recipe = dataclasses.replace(
        awkward, optimizer=lambda params, lr: optimizer(params, lr), callbacks=[Watching()]
    )
    ray_ddp.fit(recipe, launcher="inline")
    assert len(set(versions)) == len(versions) == 8


@pytest.mark.parametrize("count", [5, 4096, 5_000_001])
def test_the_flat_clip_keeps_its_digits(count):
    gradients = torch.rand(count, generator=torch.Generator().manual_seed(0)) + 1
    exact = gradients.double()
    assert _clip_flat(gradients, 0.5).item() == pytest.approx(exact.norm().item(), rel=1e-6)
    torch.testing.assert_close(gradients, (exact * 0.5 / exact.norm()).float())
