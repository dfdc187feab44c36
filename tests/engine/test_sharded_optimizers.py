"""An optimizer's real steps are watched for what a rank's share cannot give."""

from types import SimpleNamespace

import pytest
import torch
from schedulefree import AdamWScheduleFree
from timm.optim import Lamb, Lars, Lion

from ray_ddp import InputError
from ray_ddp.parallel.sharding.separable import watching

TWO_RANKS = SimpleNamespace(size=2, all_gather_small=lambda own: [[], own])


def scaled_by(factor):
    class Late(torch.optim.SGD):
        """Is SGD until its third step."""

        steps = 0

        @torch.no_grad()
        def step(self):
            self.steps += 1
            gradients = [parameter.grad for parameter in self.param_groups[0]["params"]]
            for parameter in self.param_groups[0]["params"]:
                scale = factor(parameter.data, gradients) if self.steps > 2 else 1
                parameter -= 0.1 * scale * parameter.grad

    return Late


def through_a_buffer(_, gradients):
    norms = torch.zeros(len(gradients))
    for number, gradient in enumerate(gradients):
        norms[number] = gradient.norm()
    return norms.sum()


class Derived(torch.optim.AdamW):
    pass


# name -> (optimizer, whether it can be split by parameters, and by rows)
CASES = {
    "lion": (Lion, True, True),
    "schedule-free": (AdamWScheduleFree, True, True),
    "derived": (Derived, True, True),
    "derived, on lists": (lambda p: Derived(p, foreach=True), True, True),
    "derived, fused": (lambda p: Derived(p, fused=True), True, True),
    "lars": (lambda p: Lars(p, weight_decay=0.1), True, False),
    "own norm": (scaled_by(lambda own, _: own.norm()), True, False),
    "size": (scaled_by(lambda own, _: 1 / len(own)), True, False),
    "shape": (scaled_by(lambda own, _: 1 / own.shape[0]), True, False),
    "lamb, which clips": (Lamb, False, False),
    "all norms": (scaled_by(lambda _, all: sum(torch._foreach_norm(all))), False, False),
    "as numbers": (scaled_by(lambda _, all: sum(g.norm().item() for g in all)), False, False),
    "in numpy": (scaled_by(lambda _, all: float(all[0].numpy().sum())), False, False),
    "in a buffer": (scaled_by(through_a_buffer), False, False),
    "noise": (scaled_by(lambda *_: torch.rand(())), False, False),
}


def train(build, by_rows, allow_inexact=False):
    model = torch.nn.Linear(3, 2)
    optimizer = build(list(model.parameters()))
    getattr(optimizer, "train", list)()
    for _ in range(3):
        model(torch.ones(3)).sum().backward()
        with watching([optimizer], set(model.parameters()), by_rows, TWO_RANKS, allow_inexact):
            optimizer.step()
    assert "step" not in vars(optimizer)


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_only_a_step_that_crosses_shares_is_refused(name, by_rows):
    build, *works = CASES[name]
    if not works[by_rows]:
        with pytest.raises(InputError, match=r"--shard cannot split .* --allow-inexact"):
            train(build, by_rows)
    train(build, by_rows, allow_inexact=not works[by_rows])
