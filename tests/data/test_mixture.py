"""`mix`: the proportions, each set's passes, and one order on any workers."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import ray_ddp
from ray_ddp.data.loader import Loader
from ray_ddp.data.sampler import Batching, StepSampler
from ray_ddp.data.shards import layout, reader
from ray_ddp.utils.device import CPU


def named(sizes):
    return {
        name: [(name, n) for n in range(size)] for name, size in zip("abcd", sizes, strict=False)
    }


def steps_of(mixture, epochs, workers=1, first_step=0, seed=0):
    parts, steps = mixture.parts, collections.defaultdict(dict)
    batching = Batching(len(parts), 20, 4)
    for rank in range(workers):
        sampler, step = StepSampler(batching, rank, workers, seed, dataset=parts), first_step
        while step < epochs * batching.steps_per_epoch:
            sampler.start_at(step)
            for micro, batch in Loader(parts, sampler, 0, CPU, list):
                steps[micro.step][micro.slot] = batch
            step = sampler.steps().stop
    return [[s for _, part in sorted(steps[n].items()) for s in part] for n in sorted(steps)]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 60), st.floats(0.01, 10)), min_size=1, max_size=4))
def test_each_batch_has_the_proportions_and_no_set_repeats_early(sets):
    sizes, weights = zip(*sets, strict=True)
    mixture = ray_ddp.mix(named(sizes), weights)
    steps = steps_of(mixture, 3)
    assert steps_of(mixture, 3, workers=3, first_step=1) == steps[1:]
    for name, size, weight in zip("abcd", sizes, weights, strict=False):
        for step in steps:
            assert (
                abs(sum(each == name for each, _ in step) - len(step) * weight / sum(weights)) < 4
            )
        own = [n for step in steps for each, n in step if each == name]
        assert abs(len(own) - 3 * sum(sizes) * weight / sum(weights)) < 2
        passes = [own[start : start + size] for start in range(0, len(own), size)]
        assert all(len(set(each)) == len(each) for each in passes)


def test_the_order_goes_by_the_seed_and_is_part_of_the_format():
    mixture = ray_ddp.mix(named([4, 4]), {"b": 1, "a": 3})
    assert "".join(f"{name}{n}" for name, n in steps_of(mixture, 1)[0]) == "a3a1b0a0a2a1b3a0"
    assert steps_of(mixture, 1, seed=1) != steps_of(mixture, 1)


def test_a_data_loader_gets_the_proportions_too():
    loader = DataLoader(ray_ddp.mix(named([90, 10]), [0.3, 0.7]), None, shuffle=True)
    counts = collections.Counter(map(tuple, loader))
    assert sorted(counts.values()) == [1] * 30 + [7] * 10


def test_shards_that_do_not_fit_in_memory_are_read_block_by_block(monkeypatch):
    for name, size in {"a": 3000, "b": 1000}.items():
        rows = (json.dumps({"set": name, "n": n, "text": "x" * 100}) for n in range(size))
        Path(f"{name}.jsonl").write_text("\n".join(rows))
    monkeypatch.setattr(layout.Layout, "fits_in_memory", False)
    monkeypatch.setattr(reader, "SPARE_BYTES", 0)
    sets = {n: ray_ddp.read_shards(f"{n}.jsonl", lambda row: (row["set"], row["n"])) for n in "ab"}
    loads, load = [], reader.BlockReader._load
    monkeypatch.setattr(
        reader.BlockReader, "_load", lambda *a, **k: loads.append(a) or load(*a, **k)
    )
    steps = steps_of(ray_ddp.mix(sets | {"c": named([0, 0, 1000])["c"]}, [3, 1, 1]), 1)
    expected = [
        (name, n) for name, size in zip("abc", (3000, 1000, 1000), strict=True) for n in range(size)
    ]
    assert sorted(sample for step in steps for sample in step) == expected
    assert len(loads) <= 1.5 * sum(len(each.reader.layout) for each in sets.values())


@pytest.mark.parametrize(
    ("sets", "weights", "words"),
    [
        (named([2, 2]), [1], "a weight for each of 'a', 'b'"),
        (named([2, 2]), {"a": 1, "b": 1, "c": 1}, "a weight for each"),
        (named([2, 2]), [1, 0], "Leave out a set"),
        (named([2, 2]), [1, np.nan], "a weight for each"),
        (named([2, 0]), [1, 1], "'b' of the mix is empty"),
        ({"a": iter([1])}, [1], "map-style"),
        ([[1], [2]], [1, 1], "by name"),
    ],
)
def test_mistakes_are_refused(sets, weights, words):
    with pytest.raises(ray_ddp.InputError, match=words):
        ray_ddp.mix(sets, weights)
