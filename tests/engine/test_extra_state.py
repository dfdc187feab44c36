"""What changes among a recipe's objects comes back in a new set of them."""

import collections
import copy
import dataclasses
import enum
import io
import logging
import random
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR

import ray_ddp
from ray_ddp import Callback, InputError
from ray_ddp.checkpoint import serialization
from ray_ddp.checkpoint.migrations import migrate_attributes
from ray_ddp.engine.extra_state import ExtraState
from ray_ddp.engine.tracking import encoding
from ray_ddp.utils.reachable import walk
from tests import runs
from tests.store import small

Transition = collections.namedtuple("Transition", "state reward")


class Phase(enum.Enum):
    WARM, HOT = 1, 2


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 0.0


class Holder(Callback):
    def __init__(self, **values):
        vars(self).update(values)


def tracked(holder, sets=(), **roots):
    model = nn.Linear(2, 2)
    roots = {"model": model, "holder": holder, **roots}
    return ExtraState(roots, sets, [model], torch.device("cpu"))


def stored(state):
    serialization.save(state.state_dict(), file := io.BytesIO())
    return file.getvalue()


def resumed(make, change, on_start=lambda holder: None):
    """Returns the holder that was changed, and another that has been given its state."""
    first, second = make(), make()
    with (state := tracked(first, change=change)).starting():
        on_start(first)
    change(first)
    saved = serialization.load(io.BytesIO(stored(state)))
    (other := tracked(second, change=change)).load_state_dict(saved)
    with other.starting():
        on_start(second)
    assert (state.lost, other.missing) == ({}, [])
    return first, second


def test_values_of_many_kinds_come_back():
    def make():
        config = types.SimpleNamespace(rate=1.0, gone=1)
        table = {"a": 1, "b": 2}
        return Holder(config=config, same=config, table=table, slots=Slotted(), phase=Phase.WARM)

    def change(holder):
        holder.config.rate, holder.phase, holder.slots.value = 0.5, Phase.HOT, 3.0
        del holder.config.gone
        holder.table["a"] = holder.table.pop("a")
        holder.replay = collections.deque([Transition([1, 2], np.float32(3))], maxlen=4)
        holder.counts = collections.defaultdict(list, {(1, "a"): [b"\xff", {2, 3}]})
        holder.long, holder.act, holder.dtype = list(range(500)), torch.tanh, torch.float16
        holder.loop = [holder.config]
        holder.loop.append(holder.loop)
        assert holder.replay and holder.counts and holder.long  # or else they are only records

    first, second = resumed(make, change)
    assert second.loop[0] is second.config is second.same and second.loop[1] is second.loop
    del first.loop, second.loop
    assert {k: repr(v) for k, v in vars(second).items()} == {
        k: repr(v) for k, v in vars(first).items()
    }


def test_arrays_and_generators_are_restored_in_place():
    def make():
        made = torch.Generator(), np.random.default_rng(0), np.random.RandomState(0)
        holder = Holder(tensor=torch.zeros(600, 600), array=np.zeros(3), draws=[*made])
        holder.view = holder.tensor[5]
        return holder

    def draw(holder):
        first, *others = holder.draws
        return [torch.rand(1, generator=first).item(), *(each.random() for each in others)]

    def change(holder):
        holder.tensor.data[5, 7], holder.array[1] = 1, 2
        holder.draws.append(random.Random(1))
        draw(holder)

    first, second = resumed(make, change)
    assert (second.view[7], second.array[1], draw(second)) == (1, 2, draw(first))


@pytest.mark.parametrize("when", ["on_start", "later"])
def test_a_teacher_and_its_optimizer_come_back(when):
    def build(holder):
        holder.teacher = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
        holder.optimizer = torch.optim.Adam(holder.teacher.parameters())
        holder.scheduler = StepLR(holder.optimizer, 1)
        if when == "on_start":
            holder.scheduler = LambdaLR(holder.optimizer, lambda step: 0.5**step)

    def train(holder):
        holder.optimizer.zero_grad()
        holder.teacher(torch.arange(8.0).view(4, 2)).pow(3).sum().backward()
        holder.optimizer.step()
        holder.scheduler.step()

    def change(holder):
        if when == "later":
            build(holder)
        train(holder)

    first, second = resumed(Holder, change, build if when == "on_start" else lambda _: None)
    train(first)
    train(second)
    torch.testing.assert_close(second.teacher.state_dict(), first.teacher.state_dict())


def test_on_start_keeps_what_is_the_launchs_own():
    launches = iter(range(2))

    def on_start(holder):
        holder.rank, holder.began = next(launches), time.time()
        holder.first_rate, holder.count = random.random(), 0

    first, second = resumed(Holder, lambda holder: setattr(holder, "count", 5), on_start)
    assert (second.rank, second.first_rate, second.count) == (1, first.first_rate, 5)
    assert second.began > first.began


class Lazy(torch.utils.data.Dataset):
    def __init__(self):
        self.read, self.scale = {}, 1

    def __getitem__(self, index):
        return self.read.setdefault(index, "a training sample")

    def harden(self):
        self.scale += 1


def test_records_caches_tools_and_secrets_are_left_out(tmp_path):
    seen, train = [], Lazy()

    def change(holder):
        seen.append(["a training sample", object()])
        holder.train.harden()
        holder.token_cache = {"a training sample": lambda: None}
        holder.log, holder.lock = logging.getLogger("a"), threading.Lock()
        holder.file, holder.is_open = (tmp_path / "log").open("w"), True
        holder.settings = {"password": "a secret word", "url": "s3://me:a-secret@host"}
        assert holder.token_cache and holder.settings

    state = tracked(holder := Holder(train=train), [train], change=change)
    change(holder)
    holder.file.close()
    assert train[0]
    content = stored(state)
    assert state.lost == {} and b"scale" in content
    assert not any(text in content for text in (b"training sample", b"secret", b"is_open"))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda holder: setattr(holder, "value", lambda: 0), "a function"),
        (lambda holder: next(holder.value), "an iterator"),
        (lambda holder: setattr(holder, "value", holder.value and torch.zeros(300)), "beyond the"),
    ],
)
def test_what_cannot_be_saved_is_named(change, why, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_BYTES", 1000)
    state = tracked(holder := Holder(value=iter([1, 2])), change=change)
    change(holder)
    state.state_dict()
    assert list(state.lost) == ["holder.value"] and why in state.lost["holder.value"]


def test_a_checkpoint_makes_no_object_that_the_recipe_does_not_name():
    objects = [{"class": "subprocess:Popen", "keys": [], "values": []}]
    changes = [{"path": ["holder"], "key": "made", "value": ("new", 0)}]
    (state := tracked(holder := Holder())).load_state_dict(
        {"changes": changes, "objects": objects, "lost": []}
    )
    with state.starting():
        pass
    assert (vars(holder), state.missing) == ({}, ["holder.made"])


def test_a_view_of_a_weight_is_left_to_the_weight():
    layer = nn.Linear(2, 2)
    layer.turned, layer.array = layer.weight.data.t(), layer.bias.detach().numpy()
    state = ExtraState({"model": layer}, [], [layer], torch.device("cpu"))
    layer.weight.data.add_(1)
    layer.bias.data.add_(1)
    assert state.state_dict() == {}


def test_nested_data_is_not_walked():
    dialogues = [[{"role": "user", "turn": n} for n in range(200)] for _ in range(100)]
    assert len(list(walk([{"dialogues": dialogues}], True))) == 2
    assert len(tracked(Holder(dialogues=dialogues)).watch.own) < 20


def test_an_earlier_releases_attributes_are_restored():
    model = nn.Sequential(nn.Linear(2, 2))
    shared = model[0].shared = {"scale": 1.0}
    values = {"shared[:]": {"scale": 0.5}, "pair": (1, [2]), "kept": torch.ones(1)}
    migrate_attributes(states := {"attributes": [{"model.0": values}]})
    state = ExtraState({"model": model}, [], [model], torch.device("cpu"))
    state.load_state_dict(states["extra_state"])
    assert (shared, model[0].pair, model[0].kept) == ({"scale": 0.5}, (1, [2]), 1)


def test_a_change_that_cannot_be_saved_stops_the_run_with_its_step_saved():
    swaps = small.At(1, lambda run: setattr(run.model, "activation", lambda x: x))
    with pytest.raises(InputError, match=r"model\.activation has changed.*state_dict"):
        small.fit(callbacks=[swaps])
    assert runs.checkpoints("run") == [1]
    with pytest.raises(InputError, match=r"model\.activation had changed by step 1"):
        small.fit(callbacks=[swaps])
    assert small.fit(callbacks=[swaps], allow_inexact=True).steps == 12


class Distils(Callback):
    """Its `on_start` would take back the rate, the freezing and the teacher."""

    def on_start(self, run):
        self.teacher = copy.deepcopy(run.model)
        self.scheduler = LambdaLR(run.optimizer, lambda step: 0.8**step)
        run.model.bias.requires_grad_(False)

    def after_step(self, run):
        self.scheduler.step()
        run.model.bias.requires_grad_(run.step > 2)
        run.model.weight.data.lerp_(self.teacher.weight.data, 0.1)


def test_a_resume_goes_on_as_if_on_start_were_not_called_again():
    small.fit("whole", callbacks=[Distils()])
    for max_steps in (5, 7, None):
        small.fit(callbacks=[Distils()], max_steps=max_steps)
    runs.assert_same_bits("run", "whole")


def test_an_on_start_that_changes_restored_weights_is_refused():
    class Halves(Callback):
        def on_start(self, run):
            run.model.weight.data.mul_(0.5)

    small.fit(callbacks=[Halves()], max_steps=2)
    with pytest.raises(InputError, match=r"only if run\.step == 0"):
        small.fit(callbacks=[Halves()])


def test_a_renamed_parameter_stops_the_run_at_once():
    from torch.nn.utils import prune

    prunes = small.At(2, lambda run: prune.l1_unstructured(run.model, "weight", 0.5))
    with pytest.raises(InputError, match=r"makes no weight_orig.*prune\.identity"):
        small.fit(callbacks=[prunes])
    assert runs.checkpoints("run") == []


def test_fit_again_with_the_same_objects_goes_on_from_the_checkpoint():
    def make():
        train = torch.utils.data.Subset(small.samples(64), range(16))

        def grow(run):
            train.indices = range(len(train) + 16)

        callbacks = [small.At(2, grow), small.At(6, grow)]
        return dataclasses.replace(small.recipe, data=lambda _: (train, None), callbacks=callbacks)

    for name, stops in (("whole", [None]), ("run", [3, 7, None, None])):
        torch.manual_seed(0)
        recipe = make()
        assert [small.fit(name, recipe, max_steps=n).steps for n in stops][-1] == 12
        assert len(recipe.data(None)[0]) == 48
    runs.assert_same_bits("run", "whole")


def test_an_extra_evaluation_that_cannot_be_undone_is_not_saved(monkeypatch):
    class Decays(Callback):
        def after_evaluation(self, run):
            run.model.weight.data.mul_(0.5)

    monkeypatch.setattr(ray_ddp.loop.rollback, "MAX_BYTES", 0)
    small.fit("whole", callbacks=[Decays()])
    for max_steps in (6, None):
        small.fit(callbacks=[Decays()], max_steps=max_steps)
    runs.assert_same_bits("run", "whole")
