"""Steps that couple their samples or change state give a plain loop's run, with the work shared."""

import contextlib
import functools
import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ray_ddp
from tests import runs
from tests.engine import coupled, parts
from tests.engine.plain import Plain
from tests.processes import run_ranks

# Each way's launches, with their workers, last step and settings.
WAYS = {
    "default": [(2, None, {})],
    "accumulated": [(3, 3, {"micro_batch_size": 3}), (2, None, {"shard": "optimizer"})],
    "sharded": [(3, None, {"micro_batch_size": 4, "shard": "full"})],
    "reproducible": [(3, None, {"reproducible": True})],
}
QUICK = ("default",)


def fit(name, run, **settings):
    if name in coupled.NORMED:
        settings.pop("micro_batch_size", None)
    shown = io.StringIO()
    with contextlib.redirect_stdout(shown), contextlib.redirect_stderr(shown):
        try:
            ray_ddp.fit(coupled.ALL[name](), name=run, **settings)
        except ray_ddp.RayDDPError as error:
            print(error)
    with Path(f"{run}.log").open("a") as log:
        log.write(shown.getvalue())


def fit_all(last, settings):
    for name in coupled.ALL:
        fit(name, name, max_steps=last, **settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(way):
        with contextlib.chdir(folder := tmp_path_factory.mktemp(way)):
            for workers, last, settings in WAYS[way]:
                run_ranks(workers, last, settings, target=fit_all)
        return folder

    return train


@functools.cache
def plain(name):
    return Plain(coupled.ALL[name]()).fit().model.state_dict()


@pytest.mark.parametrize("name", coupled.ALL)
@pytest.mark.parametrize(
    "way", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in WAYS]
)
def test_it_gives_the_plain_loops_weights_and_buffers(trained, way, name):
    run, shown = trained(way) / "runs" / name, (trained(way) / f"{name}.log").read_text()
    assert (run / "model.pt").exists(), shown
    torch.testing.assert_close(runs.weights(run), plain(name), rtol=1e-7, atol=1e-8)
    if name in coupled.SHARED:
        assert "hold 100% of the weights" in shown
    if name in coupled.MEANS:
        assert "whole batch" not in shown


@pytest.mark.slow
@pytest.mark.parametrize("name", ["contrastive", "queue", "shared-input", "norm", "penalty"])
def test_one_worker_gives_the_bits_of_three(trained, name):
    fit(name, "one", launcher="inline", reproducible=True)
    runs.assert_same_run("one", trained("reproducible") / "runs" / name)


class Recording(nn.Linear):
    """Notes its rows in a file, since a list would be state that the step changes."""

    def forward(self, inputs):
        if self.training:
            with Path("rows").open("a") as file:
                print(len(inputs), file=file)
        return super().forward(inputs)


class Marks(ray_ddp.Callback):
    def after_step(self, run):
        Path(f"before-{run.step}").write_text(Path("rows").read_text())
        Path("rows").write_text("")


def recording():
    def model(info):
        return parts.mlp(Recording(5, 8))

    return parts.recipe(model=model, step=coupled.two_towers, callbacks=[Marks()])


def rows_before(step):
    return [int(each) for each in Path(f"before-{step}").read_text().split()]


def test_a_pass_keeps_to_the_micro_batch_size_and_a_resume_does_not_check_again(capsys):
    settings = {"launcher": "inline", "name": "run", "micro_batch_size": 4}
    ray_ddp.fit(recording(), max_steps=1, **settings)
    assert max(rows_before(1)) <= 2 * 4
    assert "Checking how" in capsys.readouterr().out
    ray_ddp.fit(recording(), max_steps=2, **settings)
    assert rows_before(2) == [4] * (2 * 4 + 2 * 3)  # all but each call's last are computed again
    assert "Checking how" not in capsys.readouterr().out


def test_the_first_rung_is_taken_if_inexact_is_allowed():
    settings = {"launcher": "inline", "name": "run", "micro_batch_size": 4, "max_steps": 2}
    result = ray_ddp.fit(recording(), allow_inexact=True, **settings)
    assert rows_before(2) == [4] * (2 * 4)
    assert result.summary["allow_inexact"]


def test_a_term_that_a_later_check_finds_is_exact_from_that_step_on(capsys):
    def given():
        def step(model, batch):
            return coupled.late_term(model, batch), len(batch[0]), {}

        return parts.recipe(step=step, callbacks=[coupled.Starts(3)])

    for last in (5, None):
        ray_ddp.fit(given(), launcher="inline", name="run", micro_batch_size=4, max_steps=last)
    assert "from step 4 on" in capsys.readouterr().out
    torch.testing.assert_close(runs.weights("run"), Plain(given()).fit().model.state_dict())


def test_nothing_is_checked_where_nothing_is_cut(capsys):
    ray_ddp.fit(recording(), launcher="inline", name="run", max_steps=1)
    assert rows_before(1) == [2, 2, 16, 16]  # the dry run's pass, and the step's
    assert "Checking how" not in capsys.readouterr().out


def test_samples_that_no_batch_can_join_are_accumulated():
    def data(path):
        pairs = zip(*parts.data(None)[0].tensors, strict=True)
        return [(x.repeat(1 + int(y), 1), y) for x, y in pairs][:48], None

    def forward(model, batch):
        return model(batch[0]).mean(1), batch[1]

    ray_ddp.fit(
        parts.recipe(data=data, forward=forward), launcher="inline", name="run", micro_batch_size=1
    )
    expected = Plain(parts.recipe(data=lambda path: ([(x[0], y) for x, y in data(None)[0]], None)))
    torch.testing.assert_close(runs.weights("run"), expected.fit().model.state_dict())


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
def test_a_mixup_in_few_batches_mixes_whole_ones(draw):
    def forward(model, batch):
        mixes = model.training and draw() < 0.1
        return model((batch[0] + batch[0].flip(0)) / 2 if mixes else batch[0]), batch[1]

    for size in (4, 8):
        given = parts.recipe(forward=forward, epochs=8)
        ray_ddp.fit(given, launcher="inline", name=str(size), micro_batch_size=size)
    torch.testing.assert_close(runs.weights("4"), runs.weights("8"))


def test_a_mean_over_few_samples_is_not_taken_for_a_sum():
    def loss(outputs, labels):
        return outputs[labels == 2].square().sum() / max(1, int((labels == 2).sum()))

    result = ray_ddp.fit(parts.recipe(loss=loss), launcher="inline", micro_batch_size=1)
    assert result.val_loss == pytest.approx(Plain(parts.recipe(loss=loss)).fit().scores["val_loss"])


def by_rank():
    def step(model, batch):
        if getattr(model, "has_started", False) and torch.distributed.get_rank():
            return model[2](batch[0].repeat(1, 2)[:, :8]).sum()
        return (model[2](model[0](batch[0])) @ batch[0][:3]).std()

    ray_ddp.fit(parts.recipe(step=step, callbacks=[coupled.Starts(1)]), name="run")


def test_workers_that_come_to_different_calls_get_an_error():
    output = run_ranks(2, target=by_rank, expected=1)
    assert "must not go by the rank" in output
