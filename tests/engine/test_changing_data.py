"""Data that callbacks change gives the steps of a plain loop over a DataLoader."""

import collections
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import ray_ddp
from ray_ddp import Callback, InputError
from ray_ddp.loop.epochs import EvenEpochs
from ray_ddp.utils.sharing import can_change
from tests import runs
from tests.engine.plain import Plain
from tests.engine.streams import BATCH, network, samples
from tests.engine.workloads import sgd
from tests.processes import run_ranks

ROWS = samples(64)


def fit(recipe, name="run", **settings):
    return ray_ddp.fit(recipe, name=name, launcher="inline", cpus_per_worker=1, **settings)


def recipe_of(train, callback, **fields):
    fields = {"batch_size": BATCH, "epochs": 3, "callbacks": [callback]} | fields
    return ray_ddp.Recipe(lambda path: (train, None), network, sgd, **fields)


def assert_gives(plain):
    torch.testing.assert_close(runs.weights("run"), plain.model.state_dict())
    assert runs.summary("run")["steps"] == len(plain.losses)


class Curriculum(Dataset):
    def __init__(self):
        self.size = 16

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return ROWS[index]


class Resizes(Callback):
    """The change at step 3 falls within an epoch, and that at step 6 just before one."""

    def __init__(self, train):
        self.train = train

    def before_step(self, run):
        self.train.size = {1: 30, 3: 50, 6: 44, 11: 64}.get(run.step, self.train.size)


def growing(**fields):
    train = Curriculum()
    return recipe_of(train, Resizes(train), **fields)


def plain_epochs(recipe):
    plain, (callback,) = Plain(recipe), recipe.callbacks
    for epoch in range(recipe.epochs):
        callback.before_step(types.SimpleNamespace(step=len(plain.losses)))
        sampler = DistributedSampler(plain.train, 1, 0)
        sampler.set_epoch(epoch)
        for batch in list(DataLoader(plain.train, BATCH, sampler=sampler)):
            callback.before_step(types.SimpleNamespace(step=len(plain.losses)))
            plain.step(batch)
    return plain


def grow(max_steps):
    ray_ddp.fit(growing(), name="run", max_steps=max_steps)


def test_each_epoch_has_the_length_that_the_set_has_when_it_begins():
    run_ranks(2, 4, target=grow)
    fit(growing(), max_steps=6)
    fit(growing())
    assert_gives(plain_epochs(growing()))
    assert [(row["epoch"], row["step"]) for row in runs.metrics("run")][-3:] == [
        (2, 6),
        (3, 10),
        (3, 12),
    ]
    assert fit(growing()).steps == 12


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"schedule": "cosine"}, "--steps"), ({"sample_weights": lambda _: [1] * 16}, "weights")],
)
def test_what_needs_a_fixed_length_is_refused(fields, message):
    with pytest.raises(InputError, match=f"from 16 to 30 samples.*{message}"):
        fit(growing(**fields))
    assert runs.checkpoints("run") == [2]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=6))
def test_resized_epochs_end_at_the_sums_of_their_lengths(lengths):
    ends = [sum(lengths[:number]) for number in range(len(lengths) + 1)]
    changes = [n for n in range(1, len(lengths)) if lengths[n] != lengths[n - 1]]
    epochs = EvenEpochs(lengths[0], [[ends[n], 0, lengths[n]] for n in changes])
    assert list(map(epochs.end_of, range(len(ends)))) == ends
    for step in range(ends[-1] + 1):
        assert epochs.ended_by(step) == sum(end <= step for end in ends[1:])


class Rollouts(IterableDataset):
    def __init__(self, buffer, way):
        self.buffer, self.way = buffer, way

    def __iter__(self):
        while self.way == "pops":
            yield ROWS[self.buffer.popleft() % 64]
            if not self.buffer:
                return
        for number in range(24):
            yield ROWS[self.buffer[number] % 64]


class Collects(Callback):
    def __init__(self, buffer):
        self.buffer, self.calls = buffer, 0

    def before_step(self, run):
        self.calls += 1
        if run.step % 2 == 0:
            self.buffer.clear()
            self.buffer.extend(range(7 * self.calls, 7 * self.calls + 24))

    def state_dict(self):
        return {"buffer": list(self.buffer), "calls": self.calls}

    def load_state_dict(self, state):
        self.buffer.clear()
        self.buffer.extend(state["buffer"])
        self.calls = state["calls"]


def fed(way="reads"):
    buffer = collections.deque([0] * 24)
    return recipe_of(Rollouts(buffer, way), Collects(buffer), steps=10)


def plain_steps(recipe):
    plain, batches = Plain(recipe), iter(())
    for step in range(recipe.steps):
        recipe.callbacks[0].before_step(types.SimpleNamespace(step=step))
        if (batch := next(batches, None)) is None:
            batch = next(batches := iter(DataLoader(plain.train, BATCH)))
        plain.step(batch)
    return plain


def feed(way, max_steps):
    ray_ddp.fit(fed(way), name="run", max_steps=max_steps)


@pytest.mark.parametrize("way", ["reads", "pops"])
def test_a_fed_stream_is_read_after_before_step(way):
    run_ranks(2, way, 4, target=feed)
    for max_steps in (5, 6, None):
        fit(fed(way), max_steps=max_steps)
    assert_gives(plain_steps(fed(way)))


def test_a_fed_stream_is_evaluated_at_its_ends_and_prepares_each_step_once():
    fit(fed(), steps=7, keep_checkpoints=9)
    assert [(row["epoch"], row["step"]) for row in runs.metrics("run")] == [(1, 3), (2, 6), (3, 7)]
    (runs.folder("run") / "checkpoints/step-00000007/manifest.json").unlink()
    (runs.folder("run") / "summary.json").unlink()
    fit(fed())
    assert_gives(plain_steps(fed()))


def test_loader_processes_are_not_used_for_a_set_that_a_callback_can_change():
    fit(growing(), loader_workers=1)
    assert_gives(plain_epochs(growing()))


def test_a_fed_stream_needs_no_state_dict_and_resumes_with_the_same_objects():
    class Unsaved(Collects):
        state_dict, load_state_dict = Callback.state_dict, Callback.load_state_dict

    recipe = recipe_of(Rollouts(buffer := [0] * 24, "reads"), Unsaved(buffer), steps=10)
    for max_steps in (3, 5, None):
        fit(recipe, max_steps=max_steps)
    assert_gives(plain_steps(fed()))


LEVEL = 0


def test_code_shares_only_what_can_change():
    def raises():
        global LEVEL
        LEVEL += 1

    def sets():
        settings.size = 2

    held, settings = [], types.SimpleNamespace(size=1)
    assert can_change([sets], lambda: settings.size)
    assert not can_change([lambda: settings.size], lambda: settings.size)
    assert can_change([raises], lambda: LEVEL)
    assert can_change([lambda: held.append(1)], Rollouts(held, "reads"))
    assert not can_change([lambda: (LEVEL, BATCH, torch, network)], lambda: (LEVEL, torch, network))
