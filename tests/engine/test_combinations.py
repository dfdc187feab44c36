"""Seeded draws of features, workers, micro-batches and stops, each against a float64 plain loop.

Each is trained as a recipe, and some as an own loop too.
COMBINATIONS=400 SEED=1 draws more of them, and others.
"""

import contextlib
import functools
import math
import os
import random
import traceback
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

import ray_ddp
from tests import runs
from tests.engine import coupled, parts
from tests.engine.plain import Plain
from tests.processes import run_ranks
from tests.script import plain as own

COUNT, SEED = int(os.environ.get("COMBINATIONS", 34)), int(os.environ.get("SEED", 0))
QUICK, OTHERS = range(min(COUNT, 8)), range(8, COUNT)
SHARDS = ("none", "optimizer", "full")
LOSSES = {
    "contrastive step": lambda: {"step": coupled.two_towers},
    **parts.LOSSES,
    "ppo": lambda: {"step": coupled.ppo},
    "adversarial": lambda: {"step": coupled.adversarial},
}
MODELS = parts.MODELS | {
    name: functools.partial(make, None)
    for name, make in {
        "batch norm": coupled.normed,
        "codebook": coupled.around(coupled.Codebook),
        "counter": coupled.around(coupled.Counter),
        "generator": coupled.around(coupled.Noise),
        "queue": lambda info: coupled.Queued(),
    }.items()
}


def draw(number):
    pick = random.Random(f"{SEED} {number}").choice
    case = {
        "loss": list(LOSSES)[number % len(LOSSES)],
        "collate": pick(["none", *parts.COLLATES]),
        "model": pick(list(MODELS)),
        "optimizer": pick(list(parts.OPTIMIZERS)),
        "scheduler": pick(list(parts.SCHEDULERS)),
        "ema": pick([None, 0.8]),
        "frozen": pick([None, (None, 3), (2, 6)]),
        "order": pick(["shuffled", "shuffled", "in order", "weighted"]),
        "drop_last": pick([False, False, True]),
        "length": pick([{}, {"steps": 10}, {"steps": 9, "eval_every": 2}]),
        "scores": pick([False, True]),
        "clip": pick([None, None, 0.5]),
        "micro": pick([None, 2, 3, 5, 8]),
        "sync": pick(["auto", "ddp"]),
        "workers": (pick([1, 2, 3]), pick([1, 2, 3])),
        "stop": pick(range(1, 6)),
        "shard": (pick(SHARDS), pick(SHARDS)),
        "own loop": pick([None, "backward", "run.backward"]),
    }
    # A plain loop has one batch for the statistics, and would average the frozen key encoder too.
    return case | {"batch norm": {"micro": None}, "queue": {"ema": None}}.get(case["model"], {})


def recipe_of(case):
    def model(info):
        built = MODELS[case["model"]]()
        parts.first_matrix(built).requires_grad_(case["frozen"] != (None, 3))
        return built

    fields = LOSSES[case["loss"]]() | case["length"]
    if case["scores"] and "step" not in fields:
        fields |= parts.whole_set_scores()
    if case["order"] == "weighted":
        fields["sample_weights"] = lambda train: parts.WEIGHTS.sqrt()[train.tensors[1]]
    return parts.recipe(
        model=model,
        collate=parts.COLLATES[case["collate"]],
        optimizer=parts.OPTIMIZERS[case["optimizer"]],
        scheduler=parts.SCHEDULERS[case["scheduler"]],
        # Averaging what such an optimizer has averaged has no agreed meaning.
        ema=None if case["optimizer"] == "schedule-free" else case["ema"],
        callbacks=[parts.Freeze(*case["frozen"])] if case["frozen"] else [],
        shuffle=case["order"] != "in order",
        drop_last=case["drop_last"],
        best="min:loss",
        **fields,
    )


def loop_of(case):
    """Returns the case as a script would have it."""

    def loop(start):
        recipe = recipe_of(case)
        pieces, weights = Plain(recipe), recipe.sample_weights
        sampler = weights and WeightedRandomSampler(weights(pieces.train), len(pieces.train))
        loading = {"sampler": sampler} if sampler else {"shuffle": recipe.shuffle}
        loader = DataLoader(pieces.train, 16, collate_fn=recipe.collate, drop_last=True, **loading)
        model, optimizers, losses = pieces.model, pieces.optimizers.values(), []
        schedulers = [recipe.scheduler(each, 20) for each in optimizers if recipe.scheduler]
        others = (pieces.criterion,) * isinstance(pieces.criterion, torch.nn.Module)
        named = {f"part{n}": each for n, each in enumerate((*others, *optimizers, *schedulers))}
        run = start(model=model, **named)
        pieces.switch("train")
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                if len(losses) in (case["frozen"] or ()):
                    parts.first_matrix(model).requires_grad_(len(losses) == case["frozen"][1])

                def closure(batch=batch):
                    for parameter in pieces.parameters:
                        parameter.grad = None
                    if case["own loop"] == "run.backward":
                        loss = run.backward(pieces.loss, batch)
                    else:
                        (loss := pieces.loss(batch)).backward()
                    torch.nn.utils.clip_grad_norm_(pieces.parameters, case["clip"] or math.inf)
                    return loss.item()

                is_lbfgs = case["optimizer"] == "lbfgs"
                losses.append(0.0 if is_lbfgs else closure())
                for optimizer in optimizers:
                    optimizer.step(closure if is_lbfgs else None)
            for scheduler in schedulers:
                scheduler.step(*[losses[-1]] * (case["scheduler"] == "plateau"))
        return model.state_dict(), losses

    return loop


def train_all(numbers, launch, workers):
    for number in numbers:
        case = draw(number)
        if case["workers"][launch] != workers:
            continue
        shard = "none" if case["optimizer"] == "lbfgs" else case["shard"][launch]
        if case["own loop"]:
            stop, micro = None if launch else case["stop"], case["micro"]
            own.fit(
                loop_of(case), f"own-{number}", max_steps=stop, micro_batch_size=micro, shard=shard
            )
        try:
            ray_ddp.fit(
                recipe_of(case),
                name=str(number),
                max_steps=None if launch else case["stop"],
                micro_batch_size=case["micro"],
                clip_grad_norm=case["clip"],
                sync="auto" if shard == "full" else case["sync"],
                shard=shard,
                log_every=1,
            )
        except ray_ddp.RayDDPError:
            Path(f"failed-{number}").write_text(traceback.format_exc())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """One process group trains many runs, since starting it takes longer than a run."""

    @functools.cache
    def train(numbers):
        with contextlib.chdir(path := tmp_path_factory.mktemp("combinations")):
            for launch in (0, 1):
                for workers in {draw(number)["workers"][launch] for number in numbers}:
                    run_ranks(workers, numbers, launch, workers, target=train_all)
        return path

    return lambda number: train(QUICK if number in QUICK else OTHERS)


@pytest.mark.parametrize(
    "number", [*QUICK, *(pytest.param(number, marks=pytest.mark.slow) for number in OTHERS)]
)
def test_a_combination_gives_the_plain_loops_run(trained, number):
    folder = trained(number)
    case, run, failed = draw(number), folder / f"runs/{number}", folder / f"failed-{number}"
    print(case)
    assert not failed.exists(), failed.read_text()
    plain = Plain(recipe_of(case), case["clip"]).fit()
    last = ray_ddp.load_model(run, "last", recipe_of(case))
    torch.testing.assert_close(last.state_dict(), plain.model.state_dict(), rtol=1e-6, atol=1e-7)
    losses = [row.get("train_loss", math.nan) for row in runs.metrics(run)]
    assert losses == pytest.approx(plain.losses, rel=1e-6, nan_ok=True)
    assert {name: runs.summary(run)[name] for name in plain.scores} == pytest.approx(plain.scores)
    if case["own loop"]:
        own.assert_same(own.result(folder, f"own-{number}"), own.plainly(loop_of(case)))
