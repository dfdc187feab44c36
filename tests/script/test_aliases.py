"""A variable that refers to a part of the model or the optimizer still does after a resume."""

import functools

import pytest
import torch

from tests.script import loops, plain


def halve(tensors):
    for tensor in tensors:
        tensor *= 0.5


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
    "numpy": (lambda model, _: [model[0].weight.detach().numpy()[1:, ::2]], halve),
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


def assert_resumes(case):
    for limit in (6, None):
        plain.fit(case, "run", launcher="inline", max_steps=limit)
    plain.assert_same(plain.result(".", "run"), plain.plainly(case))


@pytest.mark.parametrize("when", ["before the run", "in the loop"])
@pytest.mark.parametrize("what", HELD)
def test_an_edit_through_it_still_counts(what, when):
    assert_resumes(functools.partial(holding, what, when))


def holding_gradients(start):
    model, optimizer, loader = loops.basics()
    run, held = start(model=model, optimizer=optimizer), None
    for _ in run.epochs(3):
        for x, _ in run.batches(loader):
            optimizer.zero_grad(set_to_none=False)
            model(x).square().mean().backward()
            halve(held := held or [each.grad for each in model.parameters()])
            optimizer.step()
    return model.state_dict()


def test_a_gradient_that_is_zeroed_in_place():
    assert_resumes(holding_gradients)


def holding_a_wrappers_group(start):
    from timm.optim import Lookahead

    model, inner, loader = loops.basics()
    optimizer = Lookahead(inner, k=2)
    run, group = start(model=model, optimizer=optimizer), optimizer.param_groups[0]
    for _ in run.epochs(3):
        for x, _ in run.batches(loader):
            decay(group)
            loops.update(optimizer, model(x).square().mean())
    return model.state_dict()


def test_a_group_of_an_optimizer_that_wraps_another():
    assert_resumes(holding_a_wrappers_group)


class Combined(torch.optim.Optimizer):
    """Has a list of its own, with the groups of the optimizers inside it."""

    def __init__(self, parts):
        self.parts = parts
        super().__init__([group for each in parts for group in each.param_groups], {})

    def step(self):
        for each in self.parts:
            each.step()

    def state_dict(self):
        return {"parts": [each.state_dict() for each in self.parts]}

    def load_state_dict(self, state):
        for each, own in zip(self.parts, state["parts"], strict=True):
            each.load_state_dict(own)
        self.param_groups = [group for each in self.parts for group in each.param_groups]


def combining(start):
    model, _, loader = loops.basics()
    optimizer = Combined([torch.optim.SGD([each], 0.1, 0.9) for each in model.parameters()])
    run = start(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for x, _ in run.batches(loader):
            decay(optimizer.param_groups[0])
            loops.update(optimizer, model(x).square().mean())
    return model.state_dict()


def test_the_groups_of_a_combined_optimizer_stay_those_of_its_parts():
    assert_resumes(combining)
