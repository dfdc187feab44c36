"""Own loops that use their optimizer's state, which --shard splits."""

import collections
import copy

import torch

from tests.script import loops


def going_back(start):
    model, optimizer, loader = loops.basics()
    run = start(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        for x, _ in run.batches(loader):
            loops.update(optimizer, model(x).square().mean())
        if epoch == 0:
            kept = copy.deepcopy(optimizer.state_dict())
            torch.save(model.state_dict(), "first.pt")
        if epoch == 1:
            optimizer.load_state_dict(kept)
            model.load_state_dict(torch.load("first.pt"))
    return model.state_dict(), len(kept["state"])


def touching_state(start):
    model, optimizer, loader = loops.basics()
    optimizer, seen = torch.optim.Adam(model.parameters(), 0.01), []
    run = start(model=model, optimizer=optimizer)

    def loss_of(batch):
        return model(batch[0]).square().mean() * optimizer.param_groups[0]["lr"]

    for epoch in run.epochs(4):
        for batch in run.batches(loader):
            optimizer.zero_grad()
            run.backward(loss_of, batch)
            optimizer.step()
        seen.append([state["exp_avg"].norm() for state in optimizer.state.values()])
        if epoch == 0:
            for parameter in model.parameters():
                optimizer.state[parameter]["exp_avg"].mul_(0.5)
        if epoch == 1:
            optimizer.state = collections.defaultdict(dict)
    copied = copy.deepcopy(optimizer).state.values()
    return model.state_dict(), seen, [(int(each["step"]), each["exp_avg"]) for each in copied]


def without_a_schedule(start):
    """The library's own methods read the state of every parameter."""
    import schedulefree

    model, _, loader = loops.basics()
    optimizer, seen = schedulefree.AdamWScheduleFree(model.parameters(), 0.01), []
    run = start(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        optimizer.train()
        for x, _ in run.batches(loader):
            loops.update(optimizer, model(x).square().mean())
        optimizer.eval()
        seen.append([parameter.detach().norm() for parameter in model.parameters()])
    return model.state_dict(), seen


class Counting(torch.optim.Optimizer):
    """Counts a group's steps only if that has gradients."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.1, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            trained = [each for each in group["params"] if each.grad is not None]
            group["steps"] += bool(trained)
            for parameter in trained:
                parameter -= parameter.grad * group["lr"] / group["steps"]


def counting_in_groups(start):
    model, _, loader = loops.basics()
    optimizer = Counting([{"params": [each]} for each in model.parameters()])
    run = start(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for x, _ in run.batches(loader):
            loops.update(optimizer, model(x).square().mean())
    return model.state_dict(), [group["steps"] for group in optimizer.param_groups]


def keeping_tensors(start):
    model, optimizer, loader = loops.basics()
    run, seen = start(model=model, optimizer=optimizer), []
    for epoch in run.epochs(3):
        for x, _ in run.batches(loader):
            loops.update(optimizer, model(x).square().mean())
        if epoch == 0:
            kept = [optimizer.state[each]["momentum_buffer"] for each in model.parameters()]
        seen.append([each.norm() for each in kept])
    return seen


CASES = going_back, touching_state, without_a_schedule, counting_in_groups, keeping_tensors
