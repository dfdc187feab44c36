"""A variable that refers to a part of the model or the optimizer still does after a resume."""

import functools

import pytest
import torch

from tests.script import loops, plain


def halve(tensors):
    for tensor in tensors:
        tensor.mul_(0.5)


def decay(group):
    group["lr"] *= 0.9


# What the script holds, and what it does with that before each step.
HELD = {
    "group": (lambda _, optimizer: optimizer.param_groups[0], decay),
    "groups": (lambda _, optimizer: optimizer.param_groups, lambda held: decay(held[0])),
    "state": (lambda _, o: o.state, lambda held: halve(each["sum"] for each in held.values())),
    "sums": (lambda _, optimizer: [each["sum"] for each in optimizer.state.values()], halve),
    "weights": (lambda model, _: model.state_dict(), lambda held: halve(held.values())),
    "columns": (lambda model, _: [model[0].weight.data[1:, ::2]], halve),
}


def holding(what, when, start):
    model, _, loader = loops.basics()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)  # which has its state from the start
    take, use = HELD[what]
    held = take(model, optimizer) if when == "before the run" else None
    run = start(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for x, _ in run.batches(loader):
            held = held or take(model, optimizer)
            use(held)
            loops.update(optimizer, model(x).square().mean())
    return model.state_dict()


@pytest.mark.parametrize("when", ["before the run", "in the loop"])
@pytest.mark.parametrize("what", HELD)
def test_an_edit_through_it_still_counts(what, when):
    case = functools.partial(holding, what, when)
    for limit in (6, None):
        plain.fit(case, "run", launcher="inline", max_steps=limit)
    plain.assert_same(plain.result(".", "run"), plain.plainly(case))
