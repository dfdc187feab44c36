"""What an own loop is refused for."""

import copy
import itertools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

import ray_ddp
from ray_ddp import InputError
from tests.processes import run_ranks
from tests.script import plain
from tests.script.loops import basics, mlp, rows, update


def fit(loop, **settings):
    return ray_ddp.fit(loop, **{"launcher": "inline", "name": "run"} | settings)


def training(wrap=lambda items: items, epochs=2, lr=0.1, size=13, count=45):
    def loop():
        model, loader = mlp(), DataLoader(rows(count), size, True)
        run = ray_ddp.start(model=model, optimizer=(optimizer := SGD(model.parameters(), lr)))
        for _ in run.epochs(epochs):
            for x, _ in wrap(run.batches(loader)):
                update(optimizer, model(x).square().mean())

    return loop


@pytest.mark.parametrize("name", ["head", "optimizer", "scheduler"])
def test_what_is_not_registered_is_named(name):
    def loop():
        (model, optimizer, loader), head = basics(), nn.Linear(3, 1)
        scheduler, criterion = lr_scheduler.StepLR(optimizer, 1), nn.MSELoss()
        named = {"model": model, "head": head, "optimizer": optimizer, "scheduler": scheduler}
        del named[name]
        run = ray_ddp.start(**named)
        for x, _ in run.batches(loader):
            update(optimizer, criterion(head(model(x)), x[:, :1]))
            scheduler.step()

    with pytest.raises(InputError, match=rf"uses \S*\.{name} .* {name}={name}\)"):
        fit(loop)


def test_a_copy_of_the_model_is_saved_and_a_later_optimizer_is_refused():
    def loop():
        model, optimizer, loader = basics()
        run, best = ray_ddp.start(model=model, optimizer=optimizer), None
        for _ in run.epochs(2):
            for x, _ in run.batches(loader):
                update(optimizer, model(x).square().mean())
            best = best or copy.deepcopy(model)
        torch.save(best, "best.pt")
        second = SGD(model.parameters(), 0.1)
        for x, _ in run.batches(loader):
            update(second, model(x).square().mean())

    fit(loop, max_steps=4, name="other")
    fit(loop, max_steps=6)
    with pytest.raises(InputError, match=r"uses \S*second \(SGD\)"):
        fit(loop)
    assert b"ray_ddp" not in Path("best.pt").read_bytes()
    expected = torch.load("runs/other/model.pt")
    plain.assert_same(torch.load("best.pt", weights_only=False).state_dict(), expected)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda items: itertools.islice(items, 3), r"run.batches\(islice"),
        (lambda items: zip(range(3), items, strict=False), "zip around"),
    ],
)
def test_an_iterator_that_a_resume_would_rewind_is_refused(wrap, message):
    def loop():
        model, optimizer, loader = basics()
        run = ray_ddp.start(model=model, optimizer=optimizer)
        for _ in wrap(run.batches(loader)):
            update(optimizer, model(torch.ones(2, 6)).sum())

    with pytest.raises(InputError, match=message):
        fit(loop)


@pytest.mark.parametrize("is_ours", [False, True])
def test_batches_from_next_are_refused(is_ours):
    def loop():
        model, optimizer, loader = basics()
        run = ray_ddp.start(model=model, optimizer=optimizer)
        batches = iter(run.batches(loader) if is_ours else loader)
        for _ in range(3) if is_ours else run.steps(3):
            update(optimizer, model(next(batches)[0]).sum())

    with pytest.raises(InputError, match=r"next\(\)"):
        fit(loop)


@pytest.mark.parametrize("in_step", [False, True])
def test_a_hook_that_a_resume_would_lose_is_refused(in_step):
    def loop():
        model, optimizer, loader = basics()
        run = ray_ddp.start(model=model, optimizer=optimizer)
        for epoch in run.epochs(2):
            if not (epoch or in_step):
                model[0].weight.register_hook(torch.zeros_like)
            for x, _ in run.batches(loader):
                if in_step:
                    model[0].register_forward_hook(lambda *call: None)
                update(optimizer, model(x).square().mean())

    with pytest.raises(InputError, match="added or removed a hook"):
        fit(loop)


def with_sampler():
    model, data = mlp(), rows()
    run = ray_ddp.start(model=model)
    list(run.batches(DataLoader(data, 4, sampler=DistributedSampler(data, 2, 0))))


@pytest.mark.parametrize("loop", [with_sampler, lambda: dist.init_process_group("gloo")])
def test_a_ddp_script_is_told_what_to_take_out(loop):
    with pytest.raises(InputError, match="Take out init_process_group, DistributedDataParallel"):
        fit(loop)


@pytest.mark.parametrize(
    ("loop", "settings", "message"),
    [
        (training(), {"lr": 0.1}, "-- --lr"),
        (training(), {"num_worker": 2}, "Did you mean --num-workers"),
        (training(), {"reproducible": True}, "for recipes"),
        (lambda config: None, {}, "needs no arguments"),
        (lambda: None, {}, "without a run"),
        (lambda: ray_ddp.start(model=mlp(), epochs=3), {}, "epochs is a int"),
        (lambda: [ray_ddp.start(model=mlp()) for _ in "ab"], {}, "twice"),
        (lambda: ray_ddp.start(model=mlp()).batches(3), {}, "use run.steps"),
    ],
)
def test_a_mistake_is_named_with_its_fix(loop, settings, message):
    with pytest.raises(InputError, match=message):
        fit(loop, **settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"lr": 0.2}, "lr: was 0.1"), ({"size": 5}, "other data"), ({"count": 46}, "other data")],
)
def test_another_run_is_not_resumed(change, message):
    fit(training(), max_steps=2)
    with pytest.raises(InputError, match=message):
        fit(training(**change))
    assert fit(training()).steps == 8


def test_a_finished_run_goes_on_only_if_it_is_longer():
    assert [fit(training(epochs=n)).steps for n in (2, 2, 3)] == [8, 8, 12]
    with pytest.raises(InputError, match="finished result of a different run"):
        fit(training(epochs=1))
    with pytest.raises(InputError, match="was a script, now a recipe"):
        fit("digits")
    with pytest.raises(InputError, match="load_state_dict"):
        ray_ddp.load_model("runs/run")


def test_a_script_that_is_given_as_a_recipe_is_told_so():
    Path("train.py").write_text("import ray_ddp, torch\nray_ddp.start(model=torch.nn.Linear(1, 1))")
    with pytest.raises(InputError, match="Give the file as --script"):
        fit("train.py")
    assert fit(None, script="train.py").status == "finished"


def test_a_parameter_that_has_left_its_optimizer_is_named():
    def loop():
        model, optimizer, loader = basics()
        run = ray_ddp.start(model=model, optimizer=optimizer)
        for x, _ in run.batches(loader):
            update(optimizer, model(x).square().mean())
            optimizer.param_groups[0]["params"] = list(model[0].parameters())

    with pytest.raises(InputError, match="taken out of its groups"):
        fit(loop)


def test_weights_that_are_not_finite_are_not_saved():
    with pytest.raises(ray_ddp.Diverged):
        fit(training(lr=1e30))


def parting(where):
    def loop(start):
        model, optimizer, loader = basics()
        run, outside = start(model=model, optimizer=optimizer), torch.ones(3, requires_grad=True)
        for _ in run.epochs(2):
            for x, _ in run.batches(loader):
                x = x + (run.rank if where == "values" else 0)
                if where == "call" and run.rank == 0:
                    model(x)
                if where == "closure":
                    ray_ddp.per_sample(lambda rows: model(rows) * outside)(x)
                if where == "mean":
                    ray_ddp.per_sample(lambda rows: model(rows).mean())(x)
                loss = model(x).sum()
                if not (where == "backward" and run.rank):
                    update(optimizer, loss)
                if where == "weights":
                    model[0].bias.data += run.rank
                if where == "break" and run.rank:
                    break

    return loop


PARTINGS = {
    "call": r"rank 0 is at test_mistakes.py:\d+, and rank 1 at test_mistakes.py:\d+",
    "backward": r"rank 0 is at loops.py:\d+, and rank 1 at test_mistakes.py:\d+",
    "break": "parted ways",
    "values": r"at test_mistakes.py:\d+ rank 1 has other values",
    "weights": "weights of rank 1 differ",
    "closure": "Pass it as an argument",
    "mean": "Take sums and means outside",
}


def part_ways(where):
    plain.fit(parting(where), where)


@pytest.mark.parametrize("where", PARTINGS)
def test_workers_that_part_ways_get_an_error(where):
    run_ranks(2, where, target=part_ways)
    with pytest.raises(AssertionError, match=PARTINGS[where]):
        plain.result(".", where)
