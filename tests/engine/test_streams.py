"""IterableDatasets against a plain loop, on other workers, and resumed."""

import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, StepLR
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.data import DataLoader

import ray_ddp
from ray_ddp import Callback, InputError, TrainingError, evaluate
from ray_ddp.data.streams import materialized
from tests import runs
from tests.engine import streams
from tests.engine.groups import STOP, Trained, _train_all
from tests.engine.streams import BATCH, Made, Stateful, listed, plain_loop, recipe_of, samples
from tests.processes import run_ranks, start_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Length of IterableDataset")


class Gathering(nn.Sequential):
    """Its forward pass has a collective, so the ranks must take theirs in step."""

    def forward(self, inputs):
        if dist.is_initialized():
            dist.all_reduce(torch.zeros(1))
        return super().forward(inputs)


def contrastive(outputs, targets):
    return nn.functional.cross_entropy(outputs - outputs.mean(0), targets)


RECIPES = {
    "short last batch": recipe_of(lambda: streams.shuffled_by(lambda stream: stream.epoch, 26)),
    "lone last sample": recipe_of(lambda: listed(25)),
    "drop_last": recipe_of(lambda: listed(31), drop_last=True, eval_every=4),
    "begun again": recipe_of(lambda: listed(16), steps=7),
    "counts its passes": recipe_of(lambda: streams.shuffled_by(lambda s: s.passes, 7), epochs=5),
    "endless": recipe_of(lambda: Made(streams.endless), steps=12),
    "split by rank": recipe_of(lambda: Made(streams.split_by_rank)),
    "split in data": recipe_of(streams.split_in_data),
    "stateful": recipe_of(lambda: Stateful(40)),
    "forgetful": recipe_of(lambda: Stateful(40, forgets=True)),
    "in step": recipe_of(lambda: listed(26), model=lambda info: Gathering(*streams.network())),
    "by length": recipe_of(
        None,
        data=lambda path: (listed(27), listed(BATCH, 1)),
        length=lambda sample: 1 + 90 * int(sample[1]),
        loss=contrastive,
    ),
}


def cases():
    return {name: (recipe, {"micro_batch_size": 2}) for name, recipe in RECIPES.items()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Each recipe is begun on 2 workers, and resumed on 3."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("streams")):
        run_ranks(2, cases, "-resumed", STOP, target=_train_all)
        run_ranks(3, cases, "-resumed", None, target=_train_all)
    return Trained(folder)


@pytest.fixture
def fit(capfd):
    def fit(recipe, name="run", **settings):
        ray_ddp.fit(recipe, name=name, launcher="inline", cpus_per_worker=1, **settings)
        return "".join(capfd.readouterr())

    return fit


def assert_gives(run, plain):
    torch.testing.assert_close(runs.weights(run), plain.model.state_dict(), rtol=1e-7, atol=1e-8)
    assert runs.summary(run)["steps"] == len(plain.losses)
    if plain.scores:
        assert runs.summary(run)["val_loss"] == pytest.approx(plain.scores["val_loss"])


def evaluated(run):
    return [(row["epoch"], row["step"]) for row in runs.metrics(run) if "val_loss" in row]


@pytest.mark.parametrize("name", RECIPES)
def test_a_stream_resumed_on_other_workers_takes_a_plain_loops_steps(trained, name):
    run = trained.resumed(name)
    assert_gives(run, plain_loop(RECIPES[name]))
    way = "state" if name == "stateful" else "replay"
    assert runs.summary(run)["stream_resume"] == way
    assert ("exactly, by replay" in trained.output(name)) == (way == "replay")
    assert "Warning" not in trained.output(name)


def test_epochs_end_where_the_stream_does(fit):
    recipe = recipe_of(lambda: listed(27))
    output = fit(recipe)
    assert "a stream for training, 11 validation" in output
    assert "2 epochs to the stream's end" in output
    assert "A resume is by replay" in output
    assert "epoch 2/2 |" in output
    assert evaluated("run") == [(1, 4), (2, 8)]
    assert runs.summary("run")["stopped_early"] is False
    assert "Already finished" in fit(recipe) + fit(recipe, steps=8)
    fit(recipe, epochs=3)
    assert "epoch 4, step 16 |" in fit(recipe, steps=18)
    assert evaluated("run") == [(1, 4), (2, 8), (3, 12), (4, 16), (5, 18)]
    assert_gives("run", plain_loop(dataclasses.replace(recipe, steps=18)))


def test_reading_ahead_leaves_a_batch_as_it_was_read(fit):
    fit(recipe_of(lambda: Made(streams.refilled)))
    assert_gives("run", plain_loop(recipe_of(lambda: listed(27))))


def test_eval_every_counts_across_the_ends(fit):
    fit(recipe_of(lambda: listed(27)), eval_every=3)
    assert evaluated("run") == [(1, 3), (2, 6), (2, 8)]


def test_an_iterator_that_serves_once_is_made_again(fit):
    fit(recipe_of(streams.one_shot))
    assert_gives("run", plain_loop(recipe_of(lambda: listed(27))))
    used_up = streams.one_shot()
    with pytest.raises(InputError, match=r"no batch for epoch 2.*--epochs 1"):
        fit(recipe_of(lambda: used_up), "once")
    assert runs.checkpoints("once") == [4]


class Noisy(Stateful):
    def __iter__(self):
        return ((x + torch.randn(5) + random.random(), y) for x, y in super().__iter__())


@pytest.mark.parametrize("make", [Noisy, lambda: Made(lambda _: Noisy())])
def test_draws_from_global_generators_resume_with_the_same_bits(fit, make):
    recipe = recipe_of(make, model=lambda info: nn.Sequential(streams.network(), nn.Dropout()))
    fit(recipe, "whole", steps=24)
    fit(recipe, steps=24, max_steps=15)
    Path("reads").unlink()
    fit(recipe, steps=24, max_steps=16)
    skipped = set(range(150)) - set(map(int, Path("reads").read_text().split()))
    assert skipped >= set(range(64, 14 * BATCH)) if make is Noisy else min(skipped) == 17 * BATCH
    fit(recipe, steps=24)
    runs.assert_same_bits("run", "whole")


def test_a_shuffle_without_a_seed_repeats(fit):
    def shuffled(_):
        rows = random.Random().sample(samples(27), 27)
        return (rows[number] for number in np.random.default_rng().permutation(27))

    fit(recipe_of(lambda: Made(shuffled)), "whole")
    for max_steps in (6, None):
        fit(recipe_of(lambda: Made(shuffled)), max_steps=max_steps)
    runs.assert_same_bits("run", "whole")
    assert random.Random().random() != random.Random().random()


def test_a_state_with_objects_is_not_loaded(fit):
    class Holding(Stateful):
        def state_dict(self):
            return {"next": self.next, "generator": random.Random(0)}

    recipe = recipe_of(lambda: Holding(27))
    assert "A resume is by replay" in fit(recipe, max_steps=3)
    assert "exactly, by replay" in fit(recipe)
    assert_gives("run", plain_loop(recipe))


def numbered(numbers):
    return ((torch.full((5,), n / 100, dtype=torch.float64), n % 3) for n in numbers)


def noting_step(model, batch):
    if torch.is_grad_enabled() and not is_in_torch_dispatch_mode():  # as in a trial
        with Path("trained").open("a") as file:
            file.write("".join(f"{round(100 * n)}\n" for n in batch[0][:, 0].tolist()))
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def taken_from_a_queue():
    for number in range(203):
        with contextlib.suppress(FileExistsError):
            Path(f"taken-{number}").touch(exist_ok=False)
            yield number


queued = recipe_of(lambda: Made(lambda _: numbered(taken_from_a_queue())), step=noting_step)


def read_a_queue(max_steps):
    ray_ddp.fit(queued, name="run", epochs=1, max_steps=max_steps, allow_inexact=True)


def test_a_queue_gives_each_sample_to_one_rank_and_loses_only_what_was_read_ahead():
    run_ranks(2, 10, target=read_a_queue)
    output = run_ranks(1, None, target=read_a_queue)
    trained = sorted(map(int, Path("trained").read_text().split()))
    assert trained == [*range(10 * BATCH), *range(11 * BATCH, 203)]
    assert "would begin afresh" in output
    assert runs.summary("run")["stream_resume"] == "afresh"


def test_a_change_in_what_was_consumed_is_refused_or_remembered(fit):
    rows = samples(150)
    recipe = recipe_of(lambda: Made(lambda _: rows), epochs=1)
    fit(recipe, max_steps=14)
    rows[70], rows[71] = rows[71], rows[70]
    with pytest.raises(InputError, match=r"gave other samples than before.*state_dict"):
        fit(recipe)
    assert "gave other samples than before" in fit(recipe, max_steps=15, allow_inexact=True)
    assert "goes on exactly" in fit(recipe)
    assert (runs.summary("run")["steps"], runs.summary("run")["inexact_resumes"]) == (19, 1)


def test_a_stream_from_another_path_is_another_run(fit):
    recipe = recipe_of(None, data=lambda path: (listed(9, len(path.name)), None))
    fit(recipe, data="a")
    assert "Already finished" in fit(recipe, data="b")
    with pytest.raises(InputError, match="training data: was a stream"):
        fit(recipe, data="other")


@pytest.mark.parametrize("loader_workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_an_error_in_the_stream_loses_no_finished_step(fit, loader_workers):
    recipe = recipe_of(streams.failing)
    with pytest.raises(TrainingError, match="a bad row"):
        fit(recipe, loader_workers=loader_workers)
    Path("mended").touch()
    output = fit(recipe, loader_workers=loader_workers)
    assert "Resuming at step 11" in output
    assert "goes on exactly" in output
    assert multiprocessing.active_children() == []
    assert_gives("run", plain_loop(recipe))


class KillsTheReader(Callback):
    def before_step(self, run):
        if (run.rank, run.step) == (0, 4):  # the last of the epoch, whose end is known by now
            os.kill(os.getpid(), signal.SIGKILL)


def lose_the_reader():
    recipe = dataclasses.replace(RECIPES["stateful"], callbacks=[KillsTheReader()])
    ray_ddp.fit(recipe, name="run")


def test_a_survivor_saves_where_the_lost_reader_was(fit):
    reader, other = start_ranks(2, target=lose_the_reader)
    reader.wait(-signal.SIGKILL)
    other.wait(1)
    assert runs.checkpoints("run") == [4]
    assert "exactly, from its state_dict" in fit(RECIPES["stateful"])
    assert_gives("run", plain_loop(RECIPES["stateful"]))


def keep_the_rank():
    stream = listed(27)
    stream.shard, stream.shards = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with pytest.raises(InputError, match="keeps each worker's rank, in shard"):
        ray_ddp.fit(recipe_of(lambda: stream))
    names = [f"{number}.txt" for number in range(27)][stream.shard :: stream.shards]
    part = Made(lambda _: numbered(int(name[:-4]) for name in names))
    with pytest.raises(InputError, match="names differs between the workers"):
        ray_ddp.fit(recipe_of(lambda: part))


def test_a_stream_that_was_split_before_data_is_refused():
    run_ranks(2, target=keep_the_rank)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": lambda path: (listed(0), None)}, "stream is empty"),
        ({"data": lambda path: (listed(3), None), "drop_last": True}, "leaves nothing of 3"),
        ({"data": lambda path: (samples(9), Made(streams.endless))}, r"more than 100 .*\.take"),
        ({"data": lambda path: (Made(lambda _: [(n for n in ())]), None)}, "cannot be"),
        ({"data": lambda path: (Made(lambda _: DataLoader(samples(40), 4)), None)}, "batches of 4"),
        ({"schedule": "cosine"}, "cosine schedule needs the run's length.*--steps"),
        ({"schedule": lambda step, total: 1 - step / total}, "--steps"),
        ({"scheduler": lambda optimizer, total: OneCycleLR(optimizer, 1, total)}, "--steps"),
        ({"sample_weights": lambda train: [1]}, "sample_weights"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(fit, monkeypatch, change, message):
    monkeypatch.setattr(materialized, "MAX_SAMPLES", 100)
    with pytest.raises(InputError, match=message):
        fit(recipe_of(lambda: listed(27), **change))


def test_a_scheduler_that_ignores_the_total_needs_no_steps(fit):
    by_step = {"scheduler": lambda made, _: StepLR(made, 5, 0.5), "scheduler_interval": "step"}
    fit(recipe_of(lambda: listed(27), **by_step))
    assert [row["lr"] for row in runs.metrics("run")] == [0.01, 0.005]


def test_streams_are_evaluated_and_predicted(fit, capfd):
    recipe = recipe_of(None, data=lambda path: (Made(streams.endless), None, listed(70, 2)))
    fit(recipe, steps=2)
    saved = ray_ddp.load_run("runs/run")
    inputs, labels = map(torch.stack, zip(*samples(70, 2), strict=True))
    outputs = saved.predict(Made(lambda _: itertools.chain(inputs)))
    torch.testing.assert_close(outputs, saved.model(inputs))
    evaluate.main(["runs/run", "--split", "test"])
    loss = nn.functional.cross_entropy(outputs, labels)
    assert f"70 samples: loss {loss:.4f}" in capfd.readouterr().out
